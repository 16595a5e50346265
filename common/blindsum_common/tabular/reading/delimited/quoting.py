"""Cutting lines of text into cells, so that a stray quote spoils only its own row."""

import csv
import re
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache

MAX_RECORD_LINES = 200


class Quotes(Enum):
    """The state of the quotes in one record."""

    SOUND = auto()
    OPEN = auto()  # the text ends inside a quoted cell
    BROKEN = auto()
    DITTO = auto()  # several cells are each a lone quote


@cache
def _patterns(separator: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    end = re.escape(separator)
    inside = r'(?:[^"]++|"")*+'
    return (
        re.compile(rf' *"({inside})" *?(?={end}|\Z)|[^{end}]*'),
        re.compile(rf' *"{inside}\Z'),
    )


def cut(text: str, separator: str) -> tuple[list[str], Quotes]:
    """Split one record into cells, and say what state its quotes are in.

    A quote that is not properly closed does not protect the separators after it.
    """
    if '"' not in text:
        return (text.split() if separator == " " else text.split(separator)), Quotes.SOUND
    try:
        reader = csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True)
        return next(reader), Quotes.SOUND
    except csv.Error:  # The csv module also raises this for a very long cell.
        pass
    cell, unclosed = _patterns(separator)
    cells = []
    quotes = Quotes.SOUND
    position = 0
    while position <= len(text) and (match := cell.match(text, position)):
        if match[1] is not None:
            cells.append(match[1].replace('""', '"'))
        elif match[0].lstrip(" ").startswith('"'):
            if quotes is Quotes.SOUND:
                quotes = Quotes.OPEN if unclosed.match(text, position) else Quotes.BROKEN
            cells.append(match[0].strip(' "'))
        else:
            cells.append(match[0])
        position = match.end() + 1
    return cells, quotes


def record(
    line: str,
    following: Iterable[str],
    separator: str,
    is_record: Callable[[list[str]], bool],
    width: int = 0,
) -> tuple[int, list[str], Quotes]:
    """Read the record that starts on a line: its number of lines, its cells, and its quotes' state.

    `is_record` decides whether the lines that one quoted cell spans are a single record.
    """
    cells, quotes = cut(line, separator)
    if line.count('"') > 1 and (len(cells) < width or quotes is not Quotes.SOUND):
        cells, quotes = _ditto_cells(line, separator, width) or (cells, quotes)
    joined = _join(line, following, separator) if quotes is Quotes.OPEN else None
    if joined and is_record(joined):
        return len(joined), cut("\n".join(joined), separator)[0], Quotes.SOUND
    return 1, cells, quotes


def _ditto_cells(line: str, separator: str, width: int) -> tuple[list[str], Quotes] | None:
    """Split a line whose quotes are all ditto marks, each a cell by itself, which count as empty.

    Returns None unless that gives exactly `width` cells, with no other quote.
    """
    cells = ["" if cell.strip() == '"' else cell for cell in line.split(separator)]
    return (cells, Quotes.DITTO) if len(cells) == width and '"' not in "".join(cells) else None


def _join(first: str, following: Iterable[str], separator: str) -> list[str] | None:
    """Return the lines of a record whose first leaves a quote open, or None if none closes it."""
    lines = [first]
    for line in following:
        if len(lines) == MAX_RECORD_LINES:
            break
        lines.append(line)
        if '"' in line:
            quotes = cut('"' + line, separator)[1]
            if quotes is Quotes.SOUND:
                return lines
            if quotes is Quotes.BROKEN:
                break
    return None
