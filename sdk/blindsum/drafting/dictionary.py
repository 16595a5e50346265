"""Drafting from a data dictionary: a table with one row for each column of the data."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from blindsum.drafting.codes import parse_codes, parse_range
from blindsum.drafting.columns.classes import positive_last
from blindsum.drafting.columns.sentinels import means_no_answer
from blindsum.drafting.entries import Code, ColumnDescription, Draft, ExcludedColumn, distinct
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import MAX_COLUMNS, match_key
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.numerals import read_number
from blindsum_common.tabular.settling.settle import settle
from blindsum_common.text import nearest

# The headings that each field may have, the most telling first. Underscores may stand for spaces.
_SYNONYMS = {
    "name": "variable / field name|variable name|field name|column name|variable|column|field"
    "|varname|name|feature|attribute",
    "type": "field type|data type|variable type|column type|datatype|dtype|type|kind",
    "validation": "text validation type or show slider number|validation",
    "min": "text validation min|min|minimum|min value|minimum value|lower|lower bound|low",
    "max": "text validation max|max|maximum|max value|maximum value|upper|upper bound|high",
    "range": "range|valid range|allowed range",
    "codes": "choices, calculations, or slider labels|select choices or calculations|categories"
    "|codes|choices|levels|allowed values|permitted values|possible values|valid values"
    "|value labels|values|coding|options|categories/codes|codes/categories",
    "missing": "missing codes|missing code|missing value codes|missing values|missing value"
    "|missing|na values",
    "identifier": "identifier?|identifier",
}
_HEADINGS = {
    field: [form for name in names.split("|") for form in (name, name.replace(" ", "_"))]
    for field, names in _SYNONYMS.items()
}
_NUMERIC = re.compile(
    r"num|u?int(?!erval)|float|double|real|decimal|contin|quant|count|slider|calc"
)
_CATEGORICAL = re.compile(r"cat|factor|nominal|ordinal|enum|code|choice|radio|dropdown")
_YES_NO: dict[str, list[Code]] = {"no": [0, "no", "n"], "yes": [1, "yes", "y"]}
_MAX_ROWS = 25 * MAX_COLUMNS
_MAX_NOTE = 200

_REMARK = (
    "Drafted from a data dictionary. A job file is public: the coordinator and every site see it, "
    "so the dictionary must be fit to publish. Check every line before you submit."
)


@dataclass(frozen=True)
class _Row:
    """The cells of one row of a dictionary, and whether commas separate the file's cells."""

    comma_separated: bool
    name: str
    type: str = ""
    validation: str = ""
    min: str = ""
    max: str = ""
    range: str = ""
    codes: str = ""
    missing: str = ""
    identifier: str = ""


@dataclass(frozen=True)
class Dictionary:
    """What a data dictionary says of a job's outcomes and of its other columns."""

    outcomes: list[ColumnDescription | ExcludedColumn]
    labels: list[dict[Code, str]]  # Of each outcome's codes.
    features: list[ColumnDescription | ExcludedColumn]
    remarks: list[str]


def draft_from_dictionary(
    path: Path,
    target: str,
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> Draft:
    """Describe a job's target and features from the data dictionary at `path`."""
    found = read_dictionary(path, [target], person, features, options)
    outcome = as_target(path, found.outcomes[0], found.labels[0])
    return Draft(outcome, found.features, found.remarks)


def read_dictionary(
    path: Path,
    targets: Sequence[str],
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> Dictionary:
    """Describe the `targets`, and the `features` or else all other columns."""
    rows, notes = _read(path, options)
    chosen = {cell_key(name) for name in [*targets, *(features or [])]}
    entries = [entry for row in rows for entry in _entries(row, cell_key(row.name) in chosen)]
    names = [entry.name for entry in entries]
    _check_names(path, names, [*targets, *([] if person is None else [person]), *(features or [])])
    by_key = {cell_key(entry.name): entry for entry in entries}
    outcomes = [by_key.pop(cell_key(name)) for name in targets]
    written = {cell_key(row.name): row.codes for row in rows}
    labels = [dict(parse_codes(written.get(cell_key(name), ""))) for name in targets]
    if person is not None:
        del by_key[cell_key(person)]
    keys = by_key if features is None else map(cell_key, features)
    return Dictionary(outcomes, labels, [by_key[key] for key in keys], [_REMARK, *notes])


def as_target(
    path: Path,
    entry: ColumnDescription | ExcludedColumn,
    labels: dict[Code, str],
    role: str = "target",
) -> ColumnDescription:
    """Adapt a column to be the target, or raise InputError if it cannot be.

    Codes that mean no answer become missing values, and of two classes the event comes second.
    """
    if isinstance(entry, ExcludedColumn) or len(entry.categories) == 1:
        reason = entry.reason if isinstance(entry, ExcludedColumn) else "only one code"
        raise InputError(
            f"{path} does not describe the {role} {quoted(entry.name)} ({reason}). "
            "Give it two codes or more, or a min and a max."
        )
    codes = list(entry.categories)
    missing = entry.missing
    which = ""
    answers = [code for code in codes if not means_no_answer(labels.get(code) or code)]
    if len(answers) >= 2:
        missing = [*missing, *(code for code in codes if code not in answers)]
        codes = answers
    if len(codes) == 2:
        codes, which = positive_last(codes, [labels.get(code, "") for code in codes])
    return dataclasses.replace(
        entry,
        categories=entry.categories if isinstance(entry.categories, dict) else codes,
        missing=missing,
        note=". ".join(filter(None, [entry.note, which])),
    )


def _read(path: Path, options: FormOptions) -> tuple[list[_Row], list[str]]:
    table = settle(path, options, list(_HEADINGS.values()), used=[])
    keys = [cell_key(heading) for heading in table.header]
    positions = {}
    for field, headings in _HEADINGS.items():
        if heading := next((heading for heading in headings if heading in keys), None):
            positions[field] = keys.index(heading)
    if "name" not in positions or not positions.keys() & {"type", "min", "max", "range", "codes"}:
        raise InputError(
            f"{path} does not look like a data dictionary. It needs one row for each column of "
            "the data, under the headings name, type, min, max, categories and missing. "
            "For a sample of rows, leave out --dictionary."
        )
    rows: list[_Row] = []
    for cells in table.read(list(positions.values())):
        for texts in zip(*cells, strict=True):
            fields = {
                field: "" if field != "name" and cell_key(text) in MISSING_MARKERS else bare(text)
                for field, text in zip(positions, texts, strict=True)
            }
            if fields["name"]:
                rows.append(_Row(table.form.separator == ",", **fields))
        if len(rows) > _MAX_ROWS:
            raise InputError(f"{path} lists over {_MAX_ROWS:,} columns. Is it a data dictionary?")
    return rows, table.notes


def _check_names(path: Path, names: Sequence[str], wanted: Sequence[str]) -> None:
    """Raise InputError if the dictionary lists a column twice, or lacks one that is `wanted`."""
    seen: set[str] = set()
    for name in names:
        if cell_key(name) in seen:
            raise InputError(
                f"{path} lists {quoted(name)} twice. Give each column one row, with all its codes "
                "in one cell, as in 1=Male; 2=Female."
            )
        seen.add(cell_key(name))
    for name in wanted:
        if cell_key(name) not in seen:
            guess = nearest(name, names)
            raise InputError(
                f"{path} lists no column {quoted(name)}. "
                + (f"Is it {quoted(guess)}?" if guess else "Add a row for it, or correct the name.")
            )


def _entries(row: _Row, chosen: bool) -> Iterator[ColumnDescription | ExcludedColumn]:
    """Yield the columns that a row describes. A `chosen` one is kept even if it is an ID."""
    kind = row.type.casefold()
    if not chosen and (
        kind in ("id", "identifier", "key")
        or row.identifier.casefold() in ("y", "yes", "1", "true")
    ):
        yield ExcludedColumn(row.name, "ID-like")
    elif kind == "checkbox" and row.codes:
        # REDCap exports a column of 0 and 1 for each box.
        for code, label in parse_codes(row.codes, commas=False):
            suffix = re.sub(r"\W", "_", str(code)).lower()
            yield ColumnDescription(
                f"{row.name}___{suffix}", categories=[0, 1], note=label[:_MAX_NOTE]
            )
    else:
        yield _entry(row, kind)


def _entry(row: _Row, kind: str) -> ColumnDescription | ExcludedColumn:
    """Describe a row's column by its bounds or categories, or say why it is left out."""
    if re.match(r"date|time", kind) or re.match(r"date|time", row.validation.casefold()):
        return ExcludedColumn(row.name, "dates or times; derive a number, such as an age")
    # Some dictionaries say under this heading only whether values can be missing.
    missing = [c for c, _ in parse_codes(row.missing) if match_key(c) not in ("yes", "no")]
    categorical = _CATEGORICAL.match(kind) is not None
    written_range = parse_range(row.range) or (None if categorical else parse_range(row.codes))
    # What REDCap keeps beside a calculation or a slider is a formula or labels.
    listed = kind not in ("calc", "slider", "sql") and (categorical or not parse_range(row.codes))
    codes = parse_codes(row.codes) if listed else []
    low, high = written_range or (("0", "100") if kind == "slider" else ("", ""))
    low, high = row.min or low, row.max or high
    numeric = bool(_NUMERIC.match(kind) or _NUMERIC.match(row.validation.casefold()))

    if categorical:
        if ends := parse_range(row.codes):
            codes = _whole_numbers(*ends) or codes
        elif not codes and low:
            codes = _whole_numbers(low, high)
    if low and high and not (codes and (categorical or not numeric)):
        bounds = _bound(row, low), _bound(row, high)
        if not bounds[0] < bounds[1]:
            return ExcludedColumn(row.name, "its min is not below its max")
        outside = [c for c, _ in codes if isinstance(c, str) or not bounds[0] <= c <= bounds[1]]
        return ColumnDescription(row.name, bounds, missing=distinct([*missing, *outside]))
    excluded = set(map(match_key, missing))
    codes = [(code, label) for code, label in codes if match_key(code) not in excluded]
    if len(codes) > (1 if numeric else 0):
        labels = ", ".join(f"{code} = {label}" for code, label in codes if label)
        categories = distinct(code for code, _ in codes)
        note = labels if len(labels) <= _MAX_NOTE else ""
        return ColumnDescription(row.name, None, categories, missing, note)
    if kind in ("yesno", "truefalse"):
        return ColumnDescription(row.name, categories=[0, 1], missing=missing)
    if re.match(r"bool|binary|logical|flag|yes ?/ ?no", kind):
        return ColumnDescription(row.name, categories=_YES_NO, missing=missing)
    if numeric or low or high:
        return ExcludedColumn(row.name, "a number that needs both a min and a max")
    return ExcludedColumn(
        row.name, "no codes are listed" if categorical else "free text, or no range or codes"
    )


def _whole_numbers(low: str, high: str) -> list[tuple[Code, str]]:
    """The codes of a category that is given as a range, such as 1-5."""
    if not all(re.fullmatch(r"-?[0-9]{1,3}", end) for end in (low, high)):
        return []
    return [(code, "") for code in range(int(low), int(high) + 1)]


def _bound(row: _Row, text: str) -> float:
    """Parse a minimum or maximum, or raise InputError if it is ambiguous or not a number."""
    point, comma = read_number(text, "."), read_number(text, ",")
    if point and comma:
        if not point.ambiguous or (row.comma_separated and "," not in text):
            return point.value
        # 1,000 and 10.000 are thousands: nobody ends a bound's decimals with three zeros.
        if text.endswith("000"):
            return max(point.value, comma.value, key=abs)
    raise InputError(
        f"The dictionary gives {quoted(text)} as a bound of {quoted(row.name)}, which is "
        f"{'ambiguous' if point else 'not a number'}. Write it plainly, as in 1234 or 1.2340."
    )
