"""Reading SAS, Stata and SPSS files as tables of text cells.

A labelled value's cell is its code, and the labels are in the form. Every kind of missing value is
an empty cell. pyreadstat fails on one text that it cannot decode and on one date that is out of
range, so it is asked for bytes and plain numbers, and both are converted here.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyreadstat

from blindsum_common.arrays import Floats, strides
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.arrow import text_array
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import FORMAT_NAMES, Form
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.reading.row_table import block_rows
from blindsum_common.tabular.reading.typed.stored_dates import date_texts
from blindsum_common.tabular.reading.typed.table import TypedTable, float_texts

# In this encoding each byte is one character, so any text can be read and then decoded again.
BYTES = "ISO-8859-1"
_CHUNK_CELLS = 2_000_000
READERS = {
    "sas7bdat": "read_sas7bdat",
    "sas7bcat": "read_sas7bcat",
    "xpt": "read_xport",
    "dta": "read_dta",
    "sav": "read_sav",
    "por": "read_por",
}
_FLOATS = {"float": pa.float32(), "double": pa.float64()}
_WIDTH = re.compile(r"[0-9]*\.?[0-9]*$")


class StatisticsTable(TypedTable):
    """A table in a SAS, Stata or SPSS file, which is read a chunk of rows at a time."""

    def __init__(self, path: Path, form: Form) -> None:
        self.form, self._path = form, path
        self._metadata = metadata = read_file(path, form.format, metadataonly=True)[1]
        self._names: list[str] = [name or "" for name in metadata.column_names]
        self._types = [metadata.readstat_variable_types[it] for it in metadata.column_names]
        self._stored_rows: int | None = metadata.number_rows
        if self._stored_rows is None:
            limits.check_bytes(path, path.stat().st_size)
        limits.check_rows(path, self._stored_rows or 0)
        _require_ending(path, form.format)
        fractional = {at: _FLOATS[it] for at, it in enumerate(self._types) if it in _FLOATS}
        super().__init__(form, [*map(self._decoded, self._names)], fractional)
        if form.labels:
            self._require_same_labels()

    def check_size(self, path: Path, columns: int) -> None:
        limits.check_shape(path, self._stored_rows or 0, columns, limits.MAX_VALUES)

    @property
    def text_positions(self) -> list[int]:
        return [at for at, kind in enumerate(self._types) if kind == "string"]

    def stored_labels(self) -> dict[str, dict[str, str]]:
        """Return the labels that the file has now, by column and cell."""
        by_name = self._metadata.variable_value_labels
        if catalogue := catalogue_of(self._path, self.form.format):
            formats = read_file(catalogue, "sas7bcat")[1].value_labels
            formats = {_format_name(name): labels for name, labels in formats.items()}
            used = self._metadata.original_variable_types
            by_name = {name: formats.get(_format_name(it or ""), {}) for name, it in used.items()}
        found = {}
        for at, name in enumerate(self._names):
            # In a column of numbers, a letter stands for a missing value such as .a.
            labels = {
                code: self._decoded(label)
                for code, label in by_name.get(name, {}).items()
                if isinstance(code, str) == (self._types[at] == "string") and label.strip()
            }
            cells = self._texts(at, [*labels]).to_pylist() if labels else []
            if pairs := {it: label for it, label in zip(cells, labels.values(), strict=True) if it}:
                found[self.header[at]] = pairs
        return found

    def _require_same_labels(self) -> None:
        """Raise InputError if a code or a label of the form now stands for something else."""
        for name, labels in self.stored_labels().items():
            settled = {code: cell_key(it) for code, it in self.form.labels.get(name, {}).items()}
            known = {*settled.values()}
            for code, key in ((code, cell_key(label)) for code, label in labels.items()):
                if settled[code] != key if code in settled else key in known:
                    raise InputError(
                        f"The value labels of {quoted(name)} in {self._path} have changed since it "
                        "was registered. Run `blindsum client update`."
                    )

    def _arrays(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self._names[position] for position in positions]
        size = max(_CHUNK_CELLS // len(names), 1)
        for start in count(0, size):
            values, _ = read_file(
                self._path,
                self.form.format,
                usecols=names,
                row_offset=start,
                row_limit=size,
                disable_datetime_conversion=True,
            )
            if absent := [name for name in names if name not in values]:
                raise damaged(self._path, self.form.format, f"{quoted(absent[0])} has no values")
            rows = len(values[names[0]])
            for some in strides(rows, size=block_rows(len(names))):
                yield [self._texts(at, values[self._names[at]][some]) for at in positions]
            # A chunk of a SAS file can be short of the rows that are marked as deleted.
            if rows < size if self._stored_rows is None else start + size >= self._stored_rows:
                return

    def _texts(self, position: int, values: list[Any]) -> pa.Array:
        if self._types[position] == "string":
            return text_array(self._decoded(value or "") for value in values)
        numbers: Floats = np.array(values, np.float64)
        size = np.abs(numbers)
        numbers[(size >= 5e-79) & (size < 5.5e-79)] = 0  # A SAS zero, once misread as 16**-65.
        shown_as = self._metadata.original_variable_types.get(self._names[position]) or ""
        if (dates := date_texts(numbers, self.form.format, shown_as)) is not None:
            return text_array(dates)
        is_single = self._types[position] == "float"
        return float_texts(numbers.astype(np.float32) if is_single else numbers)

    def _decoded(self, text: str) -> str:
        if text.isascii() or self.form.format == "por":  # That has its own table of characters.
            return text
        return text.encode(BYTES, errors="replace").decode(self.form.encoding, errors="replace")


def read_file(path: Path, kind: str, **options: Any) -> Any:
    """Return a file's columns as lists, and its metadata. Raises InputError if it is damaged."""
    if kind != "por":
        options["encoding"] = BYTES
    path.open("rb").close()  # The library would not say why it cannot open a file.
    read = getattr(pyreadstat, READERS[kind])
    try:
        return read(str(path.absolute()), output_format="dict", **options)
    except MemoryError:
        raise
    except Exception as error:  # On a damaged file, its own code raises errors of many classes.
        raise damaged(path, kind, str(error)) from None


def catalogue_of(path: Path, kind: str) -> Path | None:
    """Return the catalogue beside a SAS file: one of its own name, or else formats.sas7bcat."""
    if kind not in ("sas7bdat", "xpt"):
        return None
    beside = {it.name.casefold(): it for it in sorted(path.parent.glob("*.[sS][aA][sS]7*"))}
    return beside.get(f"{path.stem.casefold()}.sas7bcat") or beside.get("formats.sas7bcat")


def _format_name(name: str) -> str:
    """Return a SAS format's name without its width. The name itself cannot end in a digit."""
    return _WIDTH.sub("", name).upper()


def _require_ending(path: Path, kind: str) -> None:
    """Raise InputError for a file that was cut short, in a format that has no count of its rows."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size - 100, 0))
        end = file.read().rstrip(b"\r\n\x1a\0 ")
    if (kind == "xpt" and size % 80) or (kind == "por" and not end.endswith(b"Z")):
        raise damaged(path, kind, "it ends too soon")


def damaged(path: Path, kind: str, why: str) -> InputError:
    name = FORMAT_NAMES.get(kind, "SAS catalogue")
    return InputError(f"{path} is a damaged or incomplete {name} file ({why}). Export it again.")
