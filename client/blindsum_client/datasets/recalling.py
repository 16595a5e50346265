"""Settling the form of a dataset's new file, with the options that were given for its last one."""

import codecs
import contextlib
import dataclasses
from pathlib import Path

from blindsum_client.datasets.registration import Registration
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import NO_OPTIONS, Form, FormOptions
from blindsum_common.tabular.reading.formats import format_of, read_bytes
from blindsum_common.tabular.reading.table import Table
from blindsum_common.tabular.reading.typed.queries import query_at
from blindsum_common.tabular.settling.settle import settle
from blindsum_common.tabular.settling.text_form import is_utf8

# Reused for a file with another layout, these options could make a row of data its header.
_LAYOUT_OPTIONS = ("header_line", "sheet", "separator")


def settle_again(path: Path, given: FormOptions, before: Registration) -> tuple[Table, FormOptions]:
    """Settle a file's form, and return the table with the options that were used.

    The options in `before` fill in those that are not `given`, unless the new file contradicts
    them.
    """
    had_query = before.form.query if before.form and given.query is None else ""
    if had_query and format_of(path) == "database" and not query_at(path).query:
        given = dataclasses.replace(given, query=had_query)
    kept = {
        name: value
        for name, value in vars(before.options).items()
        if name not in ("columns", "query")
        and getattr(given, name) == getattr(NO_OPTIONS, name) != value
    }
    if before.form is None or not kept or format_of(path) != before.form.format:
        return settle(path, given), given
    is_text = "encoding" in kept and before.form.format == "delimited"
    if is_text and _shows_other_encoding(read_bytes(path), before.form.encoding):
        del kept["encoding"]
    table = None
    with contextlib.suppress(InputError):
        table = settle(path, options := dataclasses.replace(given, **kept))
    if table is None or not _has_most_columns(table.form, before.form):
        kept = {name: value for name, value in kept.items() if name not in _LAYOUT_OPTIONS}
        table = settle(path, options := dataclasses.replace(given, **kept))
    if "decimal" in kept and _numbers_differ(table.form, before.form):
        table = settle(path, options := dataclasses.replace(options, decimal=None))
    return table, options


def _shows_other_encoding(data: bytes, encoding: str) -> bool:
    if encoding.startswith(("utf-16", "utf-32")):
        return b"\0" not in data
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    return not data.isascii() and is_utf8(data)


def _has_most_columns(form: Form, before: Form) -> bool:
    names = {*map(cell_key, before.columns)} - {""}
    return len(names.intersection(map(cell_key, form.columns))) > len(names) / 2


def _numbers_differ(form: Form, before: Form) -> bool:
    exceptions = {*form.decimal_exceptions} - {*before.decimal_exceptions}
    return bool(exceptions) or form.separator != before.separator
