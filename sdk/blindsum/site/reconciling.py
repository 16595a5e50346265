"""`client reconcile`: accounting for what a site's ledger may have forgotten."""

import contextlib
from collections.abc import Sequence

from blindsum.jobs.remote import CoordinatorClient
from blindsum.terminal import say, table, warn
from blindsum_client.admin.withdrawal import withdraw
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger import Ledger, Spent
from blindsum_client.privacy.ledger.echo import RemoteLedgerCopy
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.job.study import JOB_ID
from blindsum_common.text import listing


def reconcile(site: MemberFolder, spent: Spent, left: Sequence[str], *, confirm: bool) -> bool:
    """Show the gaps in a site's ledger, and close them if given `spent` or `confirm`.

    `spent` is the cost of forgotten jobs, and `left` names forgotten jobs to withdraw from. Returns
    whether the ledger is then free of gaps, so that the site may release again.
    """
    ledger = Ledger(site.ledger)
    try:
        RemoteLedgerCopy(site, ledger).check(CoordinatorClient(site.path).ledger_copy())
    except BlindsumError as error:
        warn(f"The coordinator's copy of the ledger cannot be checked now. {error}")
    gaps = ledger.gaps()
    if not (gaps or spent):
        say("The ledger has no gap.")
        return True
    for gap in gaps:
        line = f"{gap.found[:10]}: {gap.cause}."
        if gap.recovered:
            line += f" Counted from the evidence: {listing(gap.recovered, 20)}."
        say(line)
    fingerprints = ledger.fingerprints()
    for budget in ledger.budgets():
        if (dataset := budget.dataset).path is None and dataset.name not in fingerprints:
            warn(
                f'The ledger does not know the rows of "{dataset.name}". To offer them, add their '
                f'file again as "{dataset.name}": under another name their spending would be lost.'
            )
    for job_id in left:
        withdraw(site, ledger, job_id)
    if spent or confirm:
        ledger.reconcile(spent, left)
        say("The gap is accounted for. `blindsum client budget` shows what is left.")
        return True
    accounts = [account for budget in ledger.budgets() for account in budget.own_accounts]
    rows = [[it.job_id, it.dataset, it.opened[:10], f"{it.epsilon:.4g}"] for it in accounts]
    table(["job", "dataset", "accepted", "epsilon"], rows, "The ledger has no jobs.")
    say("Compare this with the jobs that the daemon's log says it accepted. The coordinator can")
    say("withhold its evidence. If none is missing, run this again with --confirm. Otherwise give")
    say("--spent DATASET=E,D and --leave ID for each one that is. Until then nothing leaves.")
    return False


def parse_spending(spent: Sequence[str], left: Sequence[str]) -> Spent:
    """Parse the values of `--spent`, and check that those of `--leave` are job ids."""
    for job_id in left:
        if not JOB_ID.fullmatch(job_id):
            raise InputError(f"--leave {job_id!r} is not a job's id. The site's log has them.")
    return [*map(_spending, spent)]


def _spending(item: str) -> tuple[str, tuple[float, float] | None]:
    dataset, _, cost = item.partition("=")
    if cost == "none":
        return dataset, None
    with contextlib.suppress(ValueError):
        epsilon, delta = map(float, cost.split(","))
        if 0 < epsilon <= 1e9 and 0 < delta < 1:
            return dataset, (epsilon, delta)
    raise InputError(f"--spent {item!r} should be like stroke=3,1e-5, or stroke=none without DP.")
