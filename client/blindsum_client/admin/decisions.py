"""An administrator's decisions on requests. Each is in the audit log before it takes effect."""

from blindsum_client.policy.approvals import ApprovalRequest, Approvals
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.errors import InputError

MAX_REASON = 200


def approve(approvals: Approvals, ledger: Ledger, text: str) -> str:
    """Approve a job or a hash, and return the hash. A decline is undone only by its job's id."""
    wanted, named = approvals.hash_of(text), text.strip().lower()
    requests = [it for it in approvals.requests() if it.hash == wanted]
    if not approvals.is_approved(wanted):
        jobs = [it.job_id for it in requests if it.job_id == named or not _declined(approvals, it)]
        covers = requests[0].covers if requests else None
        ledger.record("approval", hash=wanted, covers=covers, jobs=jobs)
        approvals.approve(wanted)
    if any(it.job_id == named and _declined(approvals, it) for it in requests):
        undo_decline(approvals, ledger, named)
    return wanted


def decline(approvals: Approvals, ledger: Ledger, text: str, reason: str) -> list[ApprovalRequest]:
    """Decline the job with this id, or all that have asked for this hash, and return them."""
    reason = " ".join(reason.split())
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise InputError(f"Give --reason as plain text of up to {MAX_REASON} characters.")
    _require_not_accepted(ledger, text.strip().lower())
    requests = approvals.find(text)
    for request in requests:
        _require_not_accepted(ledger, request.job_id)
    for request in requests:
        if approvals.why_declined(request.job_id) != reason:
            facts = request.model_dump(include={"submitter", "hash"})
            ledger.record(
                "decline", job=request.job_id, name=request.job_name, reason=reason, **facts
            )
            approvals.decline(request.job_id, reason)
    return requests


def undo_decline(approvals: Approvals, ledger: Ledger, text: str) -> list[ApprovalRequest]:
    """Undo the decline of a job that has not ended, or of all with a hash, and return them."""
    requests = [it for it in approvals.find(text) if _declined(approvals, it)]
    if not requests:
        raise InputError(
            f"{text!r} is not declined. `blindsum client approve DIR` shows which are."
        )
    for request in requests:
        ledger.record("decline undone", job=request.job_id)
        approvals.undo_decline(request.job_id)
    return requests


def _declined(approvals: Approvals, request: ApprovalRequest) -> bool:
    return approvals.state(request) == "declined"


def _require_not_accepted(ledger: Ledger, job_id: str) -> None:
    if ledger.account(job_id):
        raise InputError(
            f"This site has already accepted {job_id}. To leave it, run "
            f"`blindsum client withdraw DIR {job_id}`."
        )
