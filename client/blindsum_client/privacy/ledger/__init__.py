"""A site's record of what each dataset has spent of its lifetime privacy budget."""

from blindsum_client.privacy.ledger.budget import Budget, BudgetError
from blindsum_client.privacy.ledger.entries import Account, Cost, Dataset, Gap, Spent, now
from blindsum_client.privacy.ledger.store import Ledger, OnHoldError

__all__ = [
    "Account",
    "Budget",
    "BudgetError",
    "Cost",
    "Dataset",
    "Gap",
    "Ledger",
    "OnHoldError",
    "Spent",
    "now",
]
