"""Examining a file for `client add` and `client update`, on the administrator's machine."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from blindsum_client.datasets.fingerprints import (
    DatasetFingerprint,
    fingerprint_of_bytes,
    fingerprint_of_source,
)
from blindsum_client.datasets.identifiers import (
    looks_like_repeating_persons,
    names_a_person,
    reason_to_keep_back,
)
from blindsum_client.datasets.recalling import settle_again
from blindsum_client.datasets.registration import CHOSEN, Registration
from blindsum_client.datasets.survey import Survey, survey
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.cells import cell_key, shorten
from blindsum_common.tabular.reading.form import (
    NO_OPTIONS,
    STATISTICS_FORMATS,
    FormOptions,
    NotATableError,
)
from blindsum_common.tabular.reading.formats import format_of, reading
from blindsum_common.tabular.reading.header import locate, quoted
from blindsum_common.tabular.reading.table import Table, span
from blindsum_common.tabular.reading.typed.queries import is_query_file
from blindsum_common.text import count_of, listing, nearest

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".xlsx", ".parquet"}
_PERSON = "says whose each row is"
_OWN_CODE = "If only a Python task's own code reads it, give --not-a-table."
_USED_TWICE = "the name is used more than once"


@dataclass(frozen=True)
class Choices:
    """What the administrator said on the command line."""

    form: FormOptions = NO_OPTIONS
    person: str | None = None
    one_row_each: bool = False
    loose_ids: bool | None = None
    offer: Sequence[str] = ()
    keep_back: Sequence[str] = ()
    not_a_table: bool | None = None


@dataclass(frozen=True)
class Examined:
    """What examining a file found: its registration, its fingerprint, and warnings to show."""

    registration: Registration
    fingerprint: DatasetFingerprint
    rows: int = 0
    notes: list[str] = field(default_factory=list)
    # Why the record may be the wrong unit of privacy, if it may.
    repeating_persons: str = ""
    persons: int | None = None
    alike_ids: str = ""  # A warning about two IDs that count as two people, and may be one.
    accented: str = ""  # A non-ASCII cell or name, by which to judge whether the encoding is right.


def examine(path: Path, choices: Choices, before: Registration | None, key: bytes) -> Examined:
    """Read a dataset's file, and work out its form, the columns to keep back and a fingerprint.

    `before` is the dataset's earlier registration, whose choices carry over. `key` is the secret
    for the fingerprint. Raises InputError for a table that is damaged or ambiguous.
    """
    before = before or Registration()
    with reading(path):
        path.stat()
        is_query = is_query_file(path) or choices.form.query is not None
    if is_query and choices.not_a_table:
        raise InputError("A query's result is a table. Leave --not-a-table out.")

    def file_fingerprint() -> DatasetFingerprint:
        """This reads the whole file, so a table that is past the limits is refused first."""
        with reading(path):
            return fingerprint_of_bytes(path, key)

    has_table_options = (
        is_query or choices.form != NO_OPTIONS or bool(choices.offer or choices.keep_back)
    )
    if choices.not_a_table or (
        choices.not_a_table is None and before.not_a_table and not has_table_options
    ):
        return _no_table(before, file_fingerprint(), "It was added with --not-a-table.", said=True)
    # A file that replaces a registered table must be a table too.
    required = has_table_options or choices.not_a_table is False or before.form is not None
    try:
        table, options = _table(path, choices, before, required)
    except NotATableError as error:
        return _no_table(before, file_fingerprint(), str(error), said=False)
    if before.problem and path.is_dir() and not required:
        why = f"{path} is registered as a folder. To read its parts as one table, give --table."
        return _no_table(before, file_fingerprint(), why, said=False)
    _require_columns(path, table, choices)
    found = survey(table, choices.person, key)
    loose_ids = before.loose_ids if choices.loose_ids is None else choices.loose_ids
    persons = None
    alike = ""
    if choices.person is not None:
        ids = found.values[locate(path, table, [choices.person])[0]]
        if found.rows and not ids:
            raise InputError(
                f"{quoted(choices.person)} is empty in every row of {path}. Check --person."
            )
        persons = len({*map(cell_key, ids)} if loose_ids else ids)
        alike = _alike_ids(choices.person, ids) if loose_ids is None else ""
    repeating = {} if choices.person is not None else _repeating_persons(table, found)
    not_persons = {*before.not_persons, *(repeating if choices.one_row_each else ())}
    kept_back, offered = _kept_back(table, found, choices, before)
    registration = Registration(
        form=table.form,
        options=options,
        kept_back=kept_back,
        offered_anyway=offered,
        loose_ids=loose_ids,
        one_row_each=choices.person is None and (choices.one_row_each or before.one_row_each),
        not_persons=sorted(not_persons) if choices.person is None else [],
        max_columns=min(limits.most_columns(found.rows), Registration().max_columns),
    )
    labels = (it.values() for it in table.form.labels.values())
    texts = chain(table.header, *labels, *found.values)
    with reading(path):
        source = fingerprint_of_source(path, table.form, key)
    return Examined(
        registration,
        found.fingerprint.joined(source),
        found.rows,
        table.notes,
        repeating_persons=next((why for it, why in repeating.items() if it not in not_persons), ""),
        persons=persons,
        alike_ids=alike,
        accented=next((shorten(text) for text in texts if not text.isascii()), ""),
    )


def _no_table(
    before: Registration, file_fingerprint: DatasetFingerprint, why: str, *, said: bool
) -> Examined:
    update = {"form": None, "problem": why, "not_a_table": said}
    return Examined(before.model_copy(update=update), file_fingerprint)


def _table(
    path: Path, choices: Choices, before: Registration, required: bool
) -> tuple[Table, FormOptions]:
    """Settle the file's form, and return the table with the options that were used.

    Raises NotATableError for a file that may be meant for a Python task's own code instead, and
    InputError for a damaged one that is `required` to be a table or is named like one.
    """
    by_name = not _TABLE_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes[-2:])
    kind = None
    with contextlib.suppress(NotATableError):
        kind = format_of(path)
    by_name = by_name or kind in STATISTICS_FORMATS
    given = choices.form
    required = required or (by_name and choices.person is not None)
    try:
        table, options = settle_again(path, given, before)
    except InputError as error:
        if required or (by_name and not isinstance(error, NotATableError)):
            raise InputError(
                f"{error} {_OWN_CODE}" if given == NO_OPTIONS and kind != "database" else str(error)
            ) from None
        raise NotATableError(str(error)) from None
    if not (required or by_name):
        if span(table.header) < 2:
            raise NotATableError(f"{path} has only one column.")
        if table.form.separator == " " and table.form.ragged:
            raise NotATableError(f"{path} reads like text. If it is a table, give --table.")
    return table, options


def _require_columns(path: Path, table: Table, choices: Choices) -> None:
    names = [name.strip() for name in table.header if cell_key(name)]
    keys = {*map(cell_key, names)}
    person = [] if choices.person is None else [choices.person]
    named = {"--person": person, "--offer": choices.offer, "--keep-back": choices.keep_back}
    for option, columns in named.items():
        for name in (name for name in columns if cell_key(name) not in keys):
            guess = nearest(name, names)
            hint = f"It has {listing([*map(quoted, names)], 10)}."
            raise InputError(
                f"{option} names {quoted(name)}, and {path} has no such column. "
                + (f"Is it {quoted(guess)}?" if guess else hint)
            )
    locate(path, table, [*person, *choices.offer])


def _alike_ids(column: str, ids: Counter[str]) -> str:
    """Return a warning if two IDs differ only in case, spaces or zeros, and otherwise "".

    Whether they are one person matters: a wrong guess either way lets one person move a sum twice
    as far.
    """
    spellings: dict[str, str] = {}
    for text in ids:
        if (other := spellings.setdefault(cell_key(text), text)) != text:
            return (
                f"{quoted(column)} has {quoted(shorten(other))} and {quoted(shorten(text))}, which "
                "differ only in case, spaces or zeros, and count as two people. If such IDs are "
                "one person, run `client update` with --ids loose; if not, with --ids exact."
            )
    return ""


def _kept_back(
    table: Table, found: Survey, choices: Choices, before: Registration
) -> tuple[dict[str, str], list[str]]:
    """Return the reason for each column that is kept back, and the columns offered by choice."""
    withheld = {*map(cell_key, choices.keep_back)}
    offered = {*map(cell_key, [*before.offered_anyway, *choices.offer])} - withheld
    for name in choices.offer:
        if cell_key(name) in (*withheld, cell_key(choices.person or "")):
            raise InputError(f"--offer names {quoted(name)}, as does --keep-back or --person.")
    earlier = {
        cell_key(name): why
        for name, why in before.kept_back.items()
        if why not in (_PERSON, _USED_TWICE)
    }
    uses = Counter(map(cell_key, table.header))
    kept_back = {}
    first = next(filter(cell_key, table.header))
    for name, values in zip(table.header, found.values, strict=True):
        key = cell_key(name)
        why = None
        if choices.person is not None and key == cell_key(choices.person):
            why = _PERSON
        elif key in withheld:
            why = CHOSEN
        elif uses[key] > 1:
            why = _USED_TWICE
        elif key not in offered:
            why = earlier.get(key) or reason_to_keep_back(name, values, is_first=name == first)
        if key and why:
            kept_back[name] = why
    # A column that the administrator kept back stays so, even while the file lacks it.
    gone = {
        n: why for n, why in before.kept_back.items() if why == CHOSEN and not uses[cell_key(n)]
    }
    return kept_back | gone, sorted(offered)


def _repeating_persons(table: Table, found: Survey) -> dict[str, str]:
    """Return a warning for each column that looks like a person's ID with repeats, by its key.

    Columns whose names say that they identify a person come first.
    """
    columns = sorted(
        zip(table.header, found.values, strict=True), key=lambda it: not names_a_person(it[0])
    )
    return {
        cell_key(name): (
            f"{quoted(name)} looks like a person's ID, with "
            f"{count_of(len({*map(cell_key, values)}), 'value')} in "
            f"{count_of(values.total(), 'row')}. A guarantee for each row would protect those "
            "people less than it says."
        )
        for name, values in columns
        if looks_like_repeating_persons(name, values)
    }
