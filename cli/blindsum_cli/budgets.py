"""A dataset's ledger, as its owner sees it."""

from typing import Any

from blindsum_cli.terminal import say, table
from blindsum_client.ledger import Account, Budget
from blindsum_client.vertical.labels import LabelTerms


def budget_facts(budget: Budget, labels: LabelTerms | None) -> dict[str, Any]:
    dataset = budget.dataset
    return {
        "dataset": dataset.name,
        "path": dataset.path,
        "unit": dataset.unit,
        "guaranteed": budget.guaranteed,
        "epsilon": dataset.epsilon,
        "epsilon_spent": sum(account.epsilon for account in budget.accounts),
        "epsilon_left": budget.epsilon_left,
        "delta": dataset.delta,
        "delta_left": budget.delta_left,
        "label_epsilon": labels and labels.epsilon,
        "jobs": [
            {
                "id": account.job_id,
                "name": account.job_name,
                "accepted": account.opened,
                "state": _state(account),
                "guaranteed": account.protects,
                "epsilon": account.epsilon,
                "delta": account.delta,
            }
            for account in budget.accounts
        ],
    }


def show_budget(budget: Budget, labels: LabelTerms | None) -> None:
    dataset, facts = budget.dataset, budget_facts(budget, labels)
    say(
        f'Dataset "{dataset.name}" ({dataset.path or "no longer offered"}), for each {dataset.unit}'
    )
    say(
        f"epsilon {facts['epsilon_spent']:.4g} spent of {dataset.epsilon:g}, "
        f"{budget.epsilon_left:.4g} left; delta {budget.delta_left:.3g} left of {dataset.delta:g}"
    )
    if not budget.guaranteed:
        say(f"no guarantee: it was used without differential privacy for each {dataset.unit}")
    if labels:
        say(f"label epsilon {labels.epsilon:g} for {labels.target!r}, in jobs that ask for it")
    rows = [
        [
            *(account.job_id, account.opened[:10], _state(account)),
            f"{account.epsilon:.4g}" if account.protects else "no guarantee",
        ]
        for account in budget.accounts
    ]
    table(["job", "accepted", "state", "epsilon"], rows, "No job has used it.")
    say()


def _state(account: Account) -> str:
    return "spent" if account.closed else "in use" if account.released else "reserved"
