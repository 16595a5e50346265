"""What a site's administrator should know on offering a file."""

from pathlib import Path

from blindsum.errors import InputError
from blindsum_cli.terminal import say, warn
from blindsum_client.ledger import Dataset, Ledger
from blindsum_client.tables.formats import open_table
from blindsum_client.tables.header import is_data, listing, quoted

_SHOWN = 8


def review(dataset: Dataset, ledger: Ledger) -> None:
    path = Path(dataset.path or "")
    _show_headers(path, dataset.header)
    for other in (budget.dataset for budget in ledger.budgets()):
        known = other.name != dataset.name and other.path and Path(other.path).exists()
        if known and path.samefile(other.path or ""):
            warn(f'"{other.name}" is the same file, so its people are exposed to both budgets.')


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
        say(f"  {listing(names[:_SHOWN], len(names))}")
    say("If that shows a row of data, add it again with the real names in --columns A,B,...")
