"""A dataset's ledger, as its owner sees it."""

from typing import Any

from blindsum.terminal import say, table
from blindsum_client.privacy.ledger import Account, Budget
from blindsum_client.privacy.ledger.budget import job_epsilon
from blindsum_client.vertical.labels import LabelTerms
from blindsum_common.job.capacity import jobs_text


def budget_facts(budget: Budget, labels: LabelTerms | None, epsilon: float) -> dict[str, Any]:
    """Return a dataset's budget and jobs, for printing as JSON.

    `jobs_left` counts how many more jobs of this `epsilon` would fit.
    """
    dataset, left = budget.dataset, budget.capacity
    return {
        "dataset": dataset.name,
        "path": dataset.path,
        "unit": dataset.unit,
        "guaranteed": budget.guaranteed,
        "on_hold": budget.on_hold,
        "shared_with": [twin.name for twin in budget.twins],
        "epsilon": budget.epsilon,
        "epsilon_spent": budget.epsilon_spent,
        "epsilon_left": left.epsilon,
        "jobs_left": left.jobs_that_fit(epsilon),
        "jobs_left_epsilon": epsilon,
        "delta": budget.delta,
        "delta_left": budget.delta_left,
        "renyi_order": budget.order,
        "divergence_spent": budget.committed,
        "divergence_left": left.divergence,
        "label_epsilon": labels.epsilon if labels else None,
        "jobs": [
            {
                "id": account.job_id,
                "name": account.job_name,
                "accepted": account.opened,
                "state": _state(account),
                "guaranteed": account.protects,
                "epsilon": job_epsilon(account),
                "delta": account.delta,
                "divergence": account.committed if account.ledger_order else None,
            }
            for account in budget.accounts
        ],
    }


def show_budget(budget: Budget, labels: LabelTerms | None, epsilon: float) -> None:
    """Print a dataset's budget and jobs, and how many more jobs of this `epsilon` would fit."""
    dataset, left = budget.dataset, budget.capacity
    say(
        f'Dataset "{dataset.name}" ({dataset.path or "no longer offered"}), for each {dataset.unit}'
    )
    say(
        f"epsilon {budget.epsilon_spent:.4g} spent of {budget.epsilon:g}, at delta {budget.delta:g}"
    )
    if budget.on_hold:
        say("on hold: the ledger may have forgotten a release. Run `blindsum client reconcile`.")
    else:
        room = jobs_text(left.jobs_that_fit(epsilon), epsilon)
        each = f", at delta {left.stricter_delta:g} each" if left.stricter_delta else ""
        say(f"room for {room}, or for one of about {left.epsilon:.3g}{each}")
    if budget.twins:
        say(f"shared with {', '.join(twin.name for twin in budget.twins)}, for having its rows")
    if not budget.guaranteed:
        say(f"no guarantee: it was used without differential privacy for each {dataset.unit}")
    if labels:
        say(f"label epsilon {labels.epsilon:g} for {labels.target!r}, in jobs that ask for it")
    rows = [
        [
            account.job_id,
            account.opened[:10],
            _state(account),
            f"{job_epsilon(account):.4g}" if account.protects else "no guarantee",
        ]
        for account in budget.accounts
    ]
    table(["job", "accepted", "state", "epsilon"], rows, "No job has used it.")
    say()


def _state(account: Account) -> str:
    if account.closed:
        return "spent"
    return "in use" if account.released else "reserved"
