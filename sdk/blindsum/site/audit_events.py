"""A sentence for each event of an audit log, except for releases and rounds, which come in runs."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from blindsum_common.results.summary import epsilon_text
from blindsum_common.text import count_of

Entry: TypeAlias = Mapping[str, Any]


def sentence(entry: Entry) -> str:
    """Say what an entry records. Raises KeyError for an event or a form that is not known."""
    form = SENTENCES[entry["event"]]
    return form.format_map(entry) if isinstance(form, str) else form(entry)


def epsilon_so_far(entry: Entry) -> str:
    """State the epsilon in one of the coordinator's entries, which is already that of the job."""
    if entry["epsilon"] is None:
        return "No guarantee of differential privacy."
    return f"The job's epsilon so far is {epsilon_text(entry['epsilon'])}, as sites reported it."


def _quote(text: object) -> str:
    return json.dumps(text, ensure_ascii=False)


def _code_and_purpose(entry: Entry) -> str:
    code = f" Its code has the hash {entry['code']}." if entry.get("code") else ""
    return code + (f" Purpose: {_quote(entry['purpose'])}" if entry.get("purpose") else "")


def _submission(entry: Entry) -> str:
    privacy = f"differential privacy for each {entry['unit']}"
    if entry.get("label_epsilon"):
        privacy = f"label epsilon {epsilon_text(entry['label_epsilon'])} and no other guarantee"
    elif entry["unit"] == "none":
        privacy = "no differential privacy"
    elif "delta" in entry:
        privacy += f" at delta {entry['delta']:g}"
    dataset = f" on {_quote(entry['dataset'])}" if "dataset" in entry else ""
    return (
        f"{entry['submitter']} submitted {_quote(entry['name'])}{dataset}, with {privacy}, and "
        f"the protocol {entry['protocol']}.{_code_and_purpose(entry)}"
    )


def _end(entry: Entry) -> str:
    state = "was cancelled" if entry["state"] == "cancelled" else entry["state"]
    detail = f" ({_quote(entry['detail'])})" if entry["detail"] else ""
    rounds = count_of(entry["rounds"], "round")
    return f"The job {state} after {rounds}{detail}. {epsilon_so_far(entry)}"


def _revocation(entry: Entry) -> str:
    source = f", as learnt again from {entry['learnt_from']}" if "learnt_from" in entry else ""
    return f"{entry['member']} was revoked{source}."


def _acceptance(entry: Entry) -> str:
    cost = "It has no guarantee for the dataset's unit"
    if entry["protects"]:
        cost = f"It reserved epsilon {epsilon_text(entry['epsilon'])} at delta {entry['delta']:g}"
    return (
        f"Accepted {_quote(entry['name'])} from {_quote(entry['submitter'])}, on "
        f"{_quote(entry['dataset'])}. {cost}.{_code_and_purpose(entry)}"
    )


def _approval(entry: Entry) -> str:
    what = {"code": "the code with ", "job": "the job with "}.get(entry["covers"], "")
    jobs = f", for which {', '.join(entry['jobs'])} waited" if entry["jobs"] else ""
    return f"The administrator approved {what}the hash {entry['hash']}{jobs}."


def _decline(entry: Entry) -> str:
    reason = f" Reason: {_quote(entry['reason'])}" if entry["reason"] else ""
    job = f"{_quote(entry['name'])} from {_quote(entry['submitter'])}"
    return f"The administrator declined {job}.{reason}"


def _gap(entry: Entry) -> str:
    jobs = (
        f" These jobs count as spent in full: {', '.join(entry['jobs'])}." if entry["jobs"] else ""
    )
    return f"{entry['cause']}, so the ledger was put on hold.{jobs}"


def _reconciliation(entry: Entry) -> str:
    costs = [
        f"epsilon {epsilon_text(cost[0])} at delta {cost[1]:g} on {_quote(dataset)}"
        if cost
        else f"a job without differential privacy on {_quote(dataset)}"
        for dataset, cost in entry["spent"]
    ]
    entered = f"entered {'; '.join(costs)}" if costs else "found no job missing"
    jobs = f" The site left {', '.join(entry['jobs'])}." if entry["jobs"] else ""
    return f"The administrator reconciled the ledger, and {entered}.{jobs}"


SENTENCES: dict[str, str | Callable[[Entry], str]] = {
    # At the coordinator.
    "invite": "{member} was invited, in the role of {role}.",
    "enrolment": "{member} enrolled in the role of {role}, with the fingerprint {fingerprint}.",
    "renewal": "{member} renewed its certificate.",
    "revocation": _revocation,
    "members confirmed": "The list of members was confirmed after a restore, by {by}.",
    "restore": "The coordinator was restored from a backup whose log ended at #{backup_head}.",
    "job": _submission,
    "rewind": "The job went back to its checkpoint of round {rounds}. What it spent stays spent.",
    "end": _end,
    "download": "{member} fetched the results as of round {rounds}.",
    "download resumed": "{member} resumed fetching the results as of round {rounds}.",
    "deletion": lambda entry: f"The job was deleted by {entry.get('member') or entry['by']}.",
    # At a site.
    "acceptance": _acceptance,
    "approval": _approval,
    "decline": _decline,
    "decline undone": "The administrator undid the decline.",
    "gap": _gap,
    "reconcile": _reconciliation,
}
