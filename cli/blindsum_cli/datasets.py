"""What a site's administrator should know on offering a file."""

import filecmp
from pathlib import Path

from blindsum.errors import InputError
from blindsum.text import listing
from blindsum_cli.terminal import say, warn
from blindsum_client.ledger import Budget, Dataset, Ledger
from blindsum_client.tables.formats import open_table
from blindsum_client.tables.header import is_data, quoted

_SHOWN = 8


def review(dataset: Dataset, ledger: Ledger) -> None:
    path = Path(dataset.path or "")
    _show_headers(path, dataset.header)
    for other in (budget.dataset for budget in ledger.budgets()):
        if other.name != dataset.name and other.path and _same(path, Path(other.path)):
            warn(f'"{other.name}" is the same file, so its people are exposed to both budgets.')


def registered(ledger: Ledger, name: str) -> Budget:
    if budget := ledger.budget(name):
        return budget
    known = ", ".join(budget.dataset.name for budget in ledger.budgets()) or "none"
    raise InputError(f"This site has no dataset {name!r}. It has: {known}.")


def _same(one: Path, other: Path) -> bool:
    """Also by a link, or as a copy."""
    try:
        return one.samefile(other) or filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def _show_headers(path: Path, columns: list[str] | None) -> None:
    """A job is told which of its column names are missing, so the names are not private."""
    try:
        headers = open_table(path, [], columns).headers
    except InputError:
        return  # Not a table, so for Python tasks alone.
    if not all(cell.isprintable() for cells in headers for text in cells for cell in text.split()):
        return
    if columns is None and all(map(is_data, headers)):
        warn("The table seems to have no header. Add it again with --columns A,B,...")
        return
    say("Jobs can learn whether these are its column names:")
    for cells in headers:
        names = [quoted(cell.strip()) for cell in cells if cell.strip()]
        say(f"  {listing(names, _SHOWN)}")
    say("If that shows a row of data, add it again with the real names in --columns A,B,...")
