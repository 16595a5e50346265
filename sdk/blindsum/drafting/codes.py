"""Lists of codes and ranges, as data dictionaries write them."""

import re

from blindsum.drafting.entries import Code, as_code
from blindsum_common.tabular.reading.cells import bare

_BRACKETED = re.compile(r"[\[{]([^\[\]{}]*)[\]}]")
_LABELLED = re.compile(
    r"([^=:,]*[^=:,<>\s])\s*(?:=|:(?!\d)|,|\s[-\u2013]\s(?!\d))\s*(.+)", re.DOTALL
)
_NUMBER = r"-?[0-9][0-9.,]*"
_RANGE = re.compile(rf"\[?\s*({_NUMBER}?)\s*(?:-|\u2013|\.\.+|to)\s*({_NUMBER})\s*\]?")


def parse_codes(text: str, *, commas: bool = True) -> list[tuple[Code, str]]:
    """Parse codes and labels from `F, M` or `1=Male; 2=Female` or `1, Male | 2, Female`."""
    text = bare(text)
    if inner := _BRACKETED.fullmatch(text):
        text = inner[1]
    separator = next((s for s in ("|", "\n", ";") if s in text), None)
    if separator is not None:
        items = text.split(separator)
    elif len(parts := re.split(r"[,\s]+(?=-?\w+\s*=)", text)) > 1:
        items = parts
    else:
        items = text.split(",") if commas else [text]
    items = [item.strip() for item in items if item.strip()]
    matches = [match for match in map(_LABELLED.fullmatch, items) if match]
    # A comma in only some of the items is part of their text.
    if len(matches) == len(items):
        return [(_unquoted(match[1]), " ".join(match[2].split())) for match in matches]
    return [(_unquoted(item), "") for item in items]


def parse_range(text: str) -> tuple[str, str] | None:
    """Return the two ends of `0-100`, `0 to 100` or `0..100`, or None for any other text."""
    match = _RANGE.fullmatch(bare(text))
    return (match[1], match[2]) if match else None


def _unquoted(text: str) -> Code:
    text = text.strip()
    return as_code(text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text)
