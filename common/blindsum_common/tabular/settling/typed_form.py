"""Settling what is particular to the form of a statistics file or of a database query."""

import codecs
import mmap
import subprocess
import sys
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
_PRINT_ENCODING = """
import functools, sys, pyreadstat
read = functools.partial(
    getattr(pyreadstat, sys.argv[1]), sys.argv[2], metadataonly=True, output_format="dict"
)
read(encoding="ISO-8859-1")  # No text can stop this reading early.
print(read()[1].file_encoding)
"""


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
    declared = "utf-8" if kind == "por" else _declared_encoding(path, kind)
    if options.encoding is not None:
        encoding = settle_encoding(path, b"", options.encoding)
    else:
        encoding = declared or _evident_encoding(path, kind)
    table = StatisticsTable(path, Form(format=kind, encoding=encoding))
    table.form = table.form.model_copy(update={"labels": table.stored_labels()})
    return table


def _declared_encoding(path: Path, kind: Format) -> str | None:
    """Return the encoding that a file declares, if it does and its names and labels are in that.

    This first reading of the header is in a process of its own, since some damage to a header
    crashes the library. Raises InputError then.
    """
    from blindsum_common.tabular.reading.typed.statistics import READERS, damaged

    if kind not in ("sav", "sas7bdat"):
        return None
    command = [sys.executable, "-P", "-c", _PRINT_ENCODING, READERS[kind], path.absolute()]
    done = subprocess.run([*map(str, command)], capture_output=True, check=False)
    if done.returncode not in (0, 1):
        raise damaged(path, kind, "its header cannot be read")
    try:
        return codecs.lookup(done.stdout.decode().strip()).name if done.stdout else None
    except LookupError:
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
