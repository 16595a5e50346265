"""Judging the encoding and the separator of a text file, when its form is being settled."""

import codecs
import re
from collections import Counter, deque
from itertools import islice
from pathlib import Path

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.delimited.quoting import MAX_RECORD_LINES, record
from blindsum_common.tabular.reading.delimited.text import Text
from blindsum_common.tabular.reading.form import SEPARATOR_NAMES, LineEnd, NotATableError
from blindsum_common.tabular.reading.formats import REMEDY
from blindsum_common.tabular.reading.numerals import read_number
from blindsum_common.tabular.reading.table import span
from blindsum_common.tabular.settling.header_search import HEAD_ROWS, HeadRow, all_words
from blindsum_common.text import encoding_of

_START_BYTES = 2**20
# The comma comes last because it also turns up inside numbers and names.
_SEPARATORS = "\t;|,"
_DECLARATION = re.compile(r'"?sep=([^\w"\n])"?[\t;, ]*(?:\n|\Z)', re.IGNORECASE)
# In these, the bytes of one row can change how all later rows are decoded.
_STATEFUL = re.compile(r"iso2022|utf-7|hz|.*escape|idna|punycode")


def settle_encoding(path: Path, data: bytes, given: str | None) -> str:
    """Return the name of a file's encoding: the `given` one if it is usable, or else detected."""
    if given is not None:
        try:
            name = codecs.lookup(given).name
            b"".decode(name, errors="replace"), b"a".decode(name, errors="replace")
        except (LookupError, ValueError):
            name = ""
        if not name or _STATEFUL.match(name):
            raise InputError(
                f"--encoding {given!r} is not one that tables can have. Give a name such as "
                "utf-8, cp1252, cp1250 or cp932."
            )
        return name
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        if data.count(b"\0", 0, 4096) > min(len(data), 4096) / 20:
            raise NotATableError(
                f"{path} is not text. {REMEDY} For UTF-16 with no mark, give --encoding utf-16-le."
            )
        _require_one_encoding(path, data)
    return codecs.lookup(encoding_of(data, path)).name


def _require_one_encoding(path: Path, data: bytes) -> None:
    """Raise InputError if some lines are UTF-8 and others are not.

    One line in another encoding would otherwise decide how all the rest are read.
    """
    if is_utf8(data):
        return
    lines: dict[bool, list[int]] = {True: [], False: []}
    for number, line in enumerate(data.splitlines(), 1):
        if not line.isascii():
            lines[is_utf8(line)].append(number)
    if lines[True] and len(lines[False]) <= len(lines[True]):
        odd, what, remedy = lines[False], "is not UTF-8, as the rest is", "utf-8"
    elif lines[True]:
        odd, what, remedy = lines[True], "is UTF-8, and most of the file is not", "NAME"
    else:
        return
    more = f", like {len(odd) - 1:,} more" if len(odd) > 1 else ""
    raise InputError(
        f"Line {odd[0]:,} of {path} {what}{more}. Save the whole file as UTF-8. Or give "
        f"--encoding {remedy}, and the odd lines' accented cells count as unknown."
    )


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeError:
        return False
    return True


def settle_line_end(data: bytes, encoding: str) -> LineEnd:
    """Return how the first line ends, which is a bare carriage return in files from old Macs."""
    start = data[:_START_BYTES].decode(encoding, errors="replace")
    first = re.search(r"\r{0,2}\n|\r", re.sub(r'"[^"]*"', "", start))
    return "\r" if first and first[0] == "\r" else "\n"


def settle_separator(text: Text, given: str | None) -> tuple[str, int]:
    """Return the separator, and how many lines at the top only declare it, as `sep=;` does."""
    declared = _DECLARATION.match(text.first_line)
    skipped = int(declared is not None)
    if given is not None:
        by_name = {name: mark for mark, name in SEPARATOR_NAMES.items()} | {"\\t": "\t"}
        separator = by_name.get(given.casefold(), given)
        if not re.fullmatch(r'[^\w"\r\n]', separator):
            raise InputError(
                f"--separator {given!r} is not one. Give {', '.join(SEPARATOR_NAMES.values())}, "
                "or a single sign."
            )
        return separator, skipped
    if declared:
        return declared[1], skipped
    scores = {mark: _separator_score(head_rows(text, mark, 0)) for mark in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    # R separates quoted names by spaces, and the commas in such a file are decimal marks.
    spaced = re.match(r'"[^"\n]*"( "[^"\n]*")+\n', text.first_line) is not None
    if (spaced or not scores[best][0]) and _separator_score(head_rows(text, " ", 0))[0]:
        return " ", 0
    return best if scores[best][2] else ",", 0


def _separator_score(rows: list[HeadRow]) -> tuple[bool, bool, int, int]:
    """Rate a separator by the rows that it gives, as a tuple in which higher is better.

    The parts are: whether at least half of the rows are split, whether one looks like a header, how
    many have the commonest width, and how many of the first cells are numbers.
    """
    cut = [row.cells for row in rows if len(row.cells) > 1]
    if not cut:
        return False, False, 0, 0
    width, count = Counter(map(len, cut)).most_common(1)[0]
    has_header = any(all_words(cells) and len(cells) >= width - 1 for cells in cut[:5])
    numbers = sum(read_number(cell) is not None for cells in cut[:10] for cell in cells[:100])
    return len(cut) >= len(rows) / 2, has_header, count, numbers


def head_rows(text: Text, separator: str, skipped: int) -> list[HeadRow]:
    """Return the first rows that hold anything, after `skipped` lines, split by `separator`."""
    lines, number = islice(text.lines(), skipped, None), skipped + 1
    ahead = deque(islice(lines, MAX_RECORD_LINES))
    rows: list[HeadRow] = []
    while ahead and len(rows) < HEAD_ROWS:
        count, cells, _ = record(ahead[0], islice(ahead, 1, None), separator, lambda _: True)
        if span(cells):
            rows.append(HeadRow(number, count, cells))
        for _ in range(count):
            ahead.popleft()
        ahead.extend(islice(lines, count))
        number += count
    return rows
