"""Settling what is particular to the form of a statistics file or of a database query."""

import codecs
import contextlib
import mmap
from itertools import chain
from pathlib import Path

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.arrow import Cells
from blindsum_common.tabular.reading.form import Form, Format, FormOptions, NotATableError
from blindsum_common.tabular.reading.row_table import RowTable
from blindsum_common.tabular.reading.typed.queries import is_query_file, query_at
from blindsum_common.tabular.settling.text_form import is_utf8, settle_encoding
from blindsum_common.text import encoding_of

_XPT_MEMBER = b"HEADER RECORD*******MEMB"
_JUDGED_TEXTS = 10_000


def query_table(path: Path, options: FormOptions) -> RowTable:
    """Run the query of a query file, or `options.query`, and note its columns' types."""
    from blindsum_common.tabular.reading.typed.database import QueryTable

    url, query = query_at(path)
    if query and options.query:
        raise InputError(f"{path} has a query of its own. Leave --query out.")
    if not (query := query or options.query or ""):
        kind = InputError if is_query_file(path) else NotATableError
        raise kind(f"{url} is a database. Give --query, with a SELECT or a table's name.")
    table = QueryTable(Form(format="database", database=url, query=query))
    table.form = table.form.model_copy(update={"types": table.kinds})
    return table


def statistics_table(path: Path, kind: Format, options: FormOptions) -> RowTable:
    """Open a SAS, Stata or SPSS file, and note its encoding and its value labels."""
    from blindsum_common.tabular.reading.typed.statistics import StatisticsTable

    if kind == "xpt":
        _require_one_member(path)
    if options.encoding is not None:
        encoding = settle_encoding(path, b"", options.encoding)
    else:
        encoding = _declared_encoding(path, kind) or _evident_encoding(path, kind)
    table = StatisticsTable(path, Form(format=kind, encoding=encoding))
    table.form = table.form.model_copy(update={"labels": table.stored_labels()})
    return table


def _declared_encoding(path: Path, kind: Format) -> str | None:
    from blindsum_common.tabular.reading.typed.statistics import read_file

    if kind == "por":
        return "utf-8"
    # This fails if the names or labels are not in the encoding that the file declares.
    with contextlib.suppress(InputError, LookupError):
        metadata = read_file(path, kind, encoding=None, metadataonly=True)[1]
        return codecs.lookup(metadata.file_encoding or "undeclared").name
    return None


def _evident_encoding(path: Path, kind: Format) -> str:
    """Judge the encoding from the file's texts. Some of those may end in half a character."""
    from blindsum_common.tabular.reading.typed.statistics import BYTES, StatisticsTable

    table = StatisticsTable(path, Form(format=kind, encoding=BYTES))
    table.check_size(path, 1)
    labels = chain.from_iterable(it.values() for it in table.stored_labels().values())
    texts = {text for text in chain(table.header, labels) if not text.isascii()}
    for batch in table.columns(table.text_positions) if table.text_positions else ():
        for cells in batch:
            texts.update(it for it in Cells.of(cells).distinct.to_pylist() if not it.isascii())
        if len(texts) > _JUDGED_TEXTS:
            break
    stored = sorted(text.encode(BYTES) for text in texts)
    if sum(map(is_utf8, stored)) >= len(stored) / 2:
        return "utf-8"
    return codecs.lookup(encoding_of(b"\n".join(stored), path)).name


def _require_one_member(path: Path) -> None:
    """Raise InputError for a transport file of several tables, which would be read as one."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(_XPT_MEMBER, data.find(_XPT_MEMBER) + 1) > 0:
            raise InputError(f"{path} holds several SAS data sets. Export only one to a file.")
