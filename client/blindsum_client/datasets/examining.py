"""Examining a file for `client add` and `client update`, on the administrator's machine."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from blindsum.errors import InputError
from blindsum.text import count_of
from blindsum_client.datasets.fingerprints import Fingerprint, fingerprint_of_bytes
from blindsum_client.datasets.identifiers import looks_like_repeating_persons, reason_to_keep_back
from blindsum_client.datasets.registration import Registration
from blindsum_client.datasets.survey import Survey, survey
from blindsum_client.tables import limits
from blindsum_client.tables.cells import cell_key
from blindsum_client.tables.column import shorten
from blindsum_client.tables.form import NO_OPTIONS, FormOptions, NotATableError
from blindsum_client.tables.formats import reading
from blindsum_client.tables.header import locate, quoted
from blindsum_client.tables.settling import settle
from blindsum_client.tables.table import Table, span

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".xlsx", ".parquet"}
_PERSON, _CHOSEN = "says whose each row is", "your choice"


@dataclass(frozen=True)
class Choices:
    """What the administrator said on the command line."""

    form: FormOptions = NO_OPTIONS
    person: str | None = None
    one_row_each: bool = False
    loose_ids: bool | None = None
    offer: Sequence[str] = ()
    keep_back: Sequence[str] = ()
    not_a_table: bool = False


@dataclass(frozen=True)
class Examined:
    registration: Registration
    fingerprint: Fingerprint
    rows: int = 0
    notes: list[str] = field(default_factory=list)
    # Why the record may be the wrong unit of privacy, if it may.
    repeating_persons: str = ""


def examine(path: Path, choices: Choices, before: Registration | None, key: bytes) -> Examined:
    """Raises InputError for a table that is damaged or ambiguous. `before` has earlier choices."""
    before = before or Registration()
    with reading(path):
        of_bytes = fingerprint_of_bytes(path, key)
    try:
        table = _table(path, choices)
    except NotATableError as error:
        if choices.offer or choices.keep_back:
            raise
        return Examined(before.model_copy(update={"form": None, "problem": str(error)}), of_bytes)
    named = [*filter(None, [choices.person]), *choices.offer, *choices.keep_back]
    locate(path, table, named)
    found = survey(table, choices.person, key)
    loose_ids = before.loose_ids if choices.loose_ids is None else choices.loose_ids
    if choices.person is not None:
        (position,) = locate(path, table, [choices.person])
        _check_persons(path, choices.person, found.values[position], found.rows, loose_ids)
    kept_back, offered = _kept_back(table, found, choices, before)
    registration = Registration(
        form=table.form,
        kept_back=kept_back,
        offered_anyway=offered,
        loose_ids=loose_ids,
        one_row_each=choices.person is None and (choices.one_row_each or before.one_row_each),
        max_columns=min(limits.most_columns(found.rows), Registration().max_columns),
    )
    settled = choices.person is not None or registration.one_row_each
    doubt = "" if settled else _repeating_persons(table, found)
    return Examined(
        registration, found.fingerprint.joined(of_bytes), found.rows, table.notes, doubt
    )


def _table(path: Path, choices: Choices) -> Table:
    """A file whose name and options do not say that it is a table may be for a Python task."""
    if choices.not_a_table:
        raise NotATableError("It was added with --not-a-table.")
    told = choices.form != NO_OPTIONS
    by_name = not _TABLE_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes[-2:])
    try:
        table = settle(path, choices.form)
    except NotATableError as error:
        raise (InputError(str(error)) if told else error) from None
    except InputError as error:
        if told:
            raise
        if by_name:
            raise InputError(
                f"{error} If only a Python task's own code reads it, give --not-a-table."
            ) from None
        raise NotATableError(str(error)) from None
    if span(table.header) < 2 and not (told or by_name):
        raise NotATableError(f"{path} has only one column.")
    return table


def _check_persons(
    path: Path, column: str, ids: Counter[str], rows: int, loose: bool | None
) -> None:
    """Merging two people, or parting one, would each let one person move a sum twice as far."""
    if rows and not ids:
        raise InputError(f"{quoted(column)} is empty in every row of {path}. Check --person.")
    spellings: dict[str, str] = {}
    for text in ids if loose is None else ():
        if (other := spellings.setdefault(cell_key(text), text)) != text:
            raise InputError(
                f"{quoted(column)} in {path} has {quoted(shorten(other))} and "
                f"{quoted(shorten(text))}, which differ only in case, spaces or zeros. Give "
                "--ids exact if such IDs are different people, or --ids loose if they are one."
            )


def _kept_back(
    table: Table, found: Survey, choices: Choices, before: Registration
) -> tuple[dict[str, str], list[str]]:
    """Why each column is kept back, and those that the administrator has chosen to offer."""
    withheld = {*map(cell_key, choices.keep_back)}
    offered = {*map(cell_key, [*before.offered_anyway, *choices.offer])} - withheld
    for name in choices.offer:
        if cell_key(name) in (*withheld, cell_key(choices.person or "")):
            raise InputError(f"--offer names {quoted(name)}, as does --keep-back or --person.")
    earlier = {cell_key(name): why for name, why in before.kept_back.items() if why != _PERSON}
    uses = Counter(map(cell_key, table.header))
    kept_back = {}
    for name, values in zip(table.header, found.values, strict=True):
        key, why = cell_key(name), None
        if choices.person is not None and key == cell_key(choices.person):
            why = _PERSON
        elif key in withheld:
            why = _CHOSEN
        elif uses[key] > 1:
            why = "the name is used more than once"
        elif key not in offered:
            why = earlier.get(key) or reason_to_keep_back(name, values)
        if key and why:
            kept_back[name] = why
    # A choice outlasts a version of the file that lacks the column.
    gone = {
        n: why for n, why in before.kept_back.items() if why == _CHOSEN and not uses[cell_key(n)]
    }
    return kept_back | gone, sorted(offered)


def _repeating_persons(table: Table, found: Survey) -> str:
    for name, values in zip(table.header, found.values, strict=True):
        if looks_like_repeating_persons(name, values):
            return (
                f"{quoted(name)} looks like a person's ID, with {count_of(len(values), 'value')} "
                f"in {count_of(values.total(), 'row')}. A guarantee for each row would protect "
                "those people less than it says."
            )
    return ""
