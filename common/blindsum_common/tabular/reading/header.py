"""Finding a job's columns in a table's header."""

from collections.abc import Sequence
from pathlib import Path

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import cell_key, shorten
from blindsum_common.tabular.reading.table import Table
from blindsum_common.text import listing, nearest, printable

_SHOWN = 10


def locate(path: Path, table: Table, names: Sequence[str]) -> list[int]:
    """Return each name's position in the header. Raises InputError if it is absent or repeated."""
    positions: dict[str, list[int]] = {}
    for position, cell in enumerate(table.header):
        positions.setdefault(cell_key(cell), []).append(position)
    positions.pop("", None)
    absent = [name for name in dict.fromkeys(names) if cell_key(name) not in positions]
    if absent:
        raise InputError(_explain(path, table.header, names, absent, not table.form.header_lines))
    for name in names:
        first, *others = positions[cell_key(name)]
        if others:
            raise InputError(
                f"{path} has more than one column named {quoted(name)} (columns {first + 1} and "
                f"{others[0] + 1}; case and spaces do not count). Rename or remove one."
            )
    return [positions[cell_key(name)][0] for name in names]


def _explain(
    path: Path, header: Sequence[str], names: Sequence[str], absent: list[str], named_by_user: bool
) -> str:
    taken = set(map(cell_key, names))
    found = [shorten(cell) for cell in header if cell.strip()]
    spare = [cell.strip() for cell in header if cell.strip() and cell_key(cell) not in taken]
    shown = []
    for name in absent[:_SHOWN]:
        guess = nearest(name, spare)
        shown.append(quoted(name) + (f" (is it {quoted(guess)}?)" if guess else ""))
    noun = "columns" if len(absent) > 1 else "column"
    problem = f"has no {noun} {listing(shown + absent[_SHOWN:], _SHOWN)}."
    if named_by_user:
        return f"{path}, as --columns names it, {problem} Correct --columns or the job."
    return (
        f"{path} {problem} Its header reads "
        f"{listing([*map(quoted, found)], _SHOWN)}. Make the names agree. "
        "If the real header is on another line, give --header-line; if there is none, "
        "name the columns with --columns A,B,..."
    )


def quoted(text: str) -> str:
    return f"'{printable(text)}'"
