"""What `client approve` and `client decline` do and print."""

import contextlib
import json as jsonlib

from blindsum.site.request_screen import code_lines, request_lines
from blindsum.terminal import say, table
from blindsum_client.admin import decisions
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import ApprovalRequest, Approvals
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.tabular.reading.cells import shorten


def list_requests(site: MemberFolder, *, json: bool) -> None:
    """Print every request with its state."""
    approvals = Approvals(site.approvals)
    requests = approvals.requests()
    if json:
        print(jsonlib.dumps([_facts(approvals, it) for it in requests], indent=2))
        return
    rows = [
        [it.hash, approvals.state(it), it.covers, it.job_id, shorten(it.submitter)]
        for it in requests
    ]
    table(["hash", "state", "covers", "job", "analyst"], rows, "Nothing is waiting.")
    if any(approvals.state(it) == "waiting" for it in requests):
        say(f"Read one with `blindsum client approve {site.path} JOB --show`.")


def show(site: MemberFolder, which: str, *, json: bool) -> None:
    """Print a job's request, or those of all the jobs that have asked for a hash."""
    approvals = Approvals(site.approvals)
    requests = approvals.find(which)
    files = approvals.files(requests[0])
    if json:
        texts = {name: data.decode(errors="backslashreplace") for name, data in files.items()}
        wholes = [
            _facts(approvals, it)
            | {"job": jsonlib.loads(it.job), "manifest": jsonlib.loads(it.manifest or "null")}
            | {"files": texts}
            for it in requests
        ]
        print(jsonlib.dumps(wholes, indent=2))
        return
    # The code comes first, so that however long it is, the summary stays on the screen.
    lines = code_lines(files)
    with contextlib.closing(Ledger(site.ledger)) as ledger:
        for request in requests:
            lines += [*request_lines(site, ledger, request), ""]
    for line in lines:
        say(line)
    is_declined = all(approvals.state(it) == "declined" for it in requests)
    name = requests[0].job_id if is_declined else requests[0].hash
    say(f"To approve: blindsum client approve {site.path} {name}")
    for request in requests:
        if approvals.state(request) == "waiting":
            say(f"To decline: blindsum client decline {site.path} {request.job_id}")
    say("--json prints the whole job.")


def approve(site: MemberFolder, which: str) -> None:
    approvals = Approvals(site.approvals)
    with contextlib.closing(Ledger(site.ledger)) as ledger:
        wanted = decisions.approve(approvals, ledger, which)
    say(f"Approved {wanted}.")
    requests = [it for it in approvals.requests() if it.hash == wanted]
    for request in requests:
        if approvals.state(request) == "declined":
            say(f"{request.job_id} stays declined, unless you approve it by that id.")
        else:
            say(f"{request.job_id} may now start.")
    if all(it.covers == "code" for it in requests):
        say("An approval of code also covers every later job with the same code and options.")


def decline(site: MemberFolder, which: str, reason: str) -> None:
    approvals = Approvals(site.approvals)
    with contextlib.closing(Ledger(site.ledger)) as ledger:
        declined = decisions.decline(approvals, ledger, which, reason)
    for request in declined:
        say(f"Declined {request.job_id}. It costs nothing, and the daemon tells the study lead.")
    wanted = declined[0].hash
    for request in approvals.requests():
        if request.hash == wanted and approvals.state(request) == "waiting":
            say(f"{request.job_id} has the same code, and still waits.")
    if declined[0].covers == "code" and approvals.is_approved(wanted):
        say("The code stays approved for other jobs.")
    say(f"Until the job ends, `blindsum client decline {site.path} {which} --undo` undoes this.")


def undo_decline(site: MemberFolder, which: str) -> None:
    approvals = Approvals(site.approvals)
    with contextlib.closing(Ledger(site.ledger)) as ledger:
        requests = decisions.undo_decline(approvals, ledger, which)
    for request in requests:
        if approvals.is_approved(request.hash):
            say(f"{request.job_id} may now start, since its hash is approved.")
        else:
            say(f"{request.job_id} waits for approval again.")


def _facts(approvals: Approvals, request: ApprovalRequest) -> dict[str, object]:
    facts = request.model_dump(exclude={"version", "job", "manifest"})
    return facts | {"state": approvals.state(request)}
