"""Made-up rows for a job with `[data]`: the columns behind its expressions, found by trial.

Cells are drawn near the constants that the expressions compare them with. A row keeps drawing until
it passes the filter and each of its derived columns fits the job.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from blindsum_common.arrays import Array
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import Schema
from blindsum_common.tabular.reading.cells import cell_key, spreadsheet_safe
from blindsum_common.tabular.reading.expressions.dates import iso_day
from blindsum_common.tabular.reading.expressions.program import DatesError, Program
from blindsum_common.tabular.reading.expressions.reader import ExpressionReader
from blindsum_common.tabular.reading.expressions.steps import Constant
from blindsum_common.tabular.reading.form import Form

_BLOCK = 500
_TRIES = 100
_LEAST_FOUND = 10
_SOME_DAY = 18_262  # 1 January 2020.
_DATE_WORDS = ("date", "datum", "admit", "discharg", "birth")
_REMEDY = "Write a few rows by hand, or try the job on a public table with `blindsum simulate`."


def cohort_rows(schema: Schema, made_up: Iterator[list[str]], seed: int) -> Iterator[list[str]]:
    """Turn a header and endless rows in a job's own terms into a table that the job can read.

    Raises InputError at once if too few rows can be made to fit.
    """
    maker = _Maker(Program.of(schema), next(made_up), seed)
    first = maker.fitting([*islice(made_up, _BLOCK)])
    if len(first) < _LEAST_FOUND:
        raise InputError(f"Cannot make up rows that fit {maker.hardest} by trial. {_REMEDY}")

    def rows() -> Iterator[list[str]]:
        yield maker.header
        yield from first
        while True:
            yield from maker.fitting([*islice(made_up, _BLOCK)])

    return rows()


class _Maker:
    """Replaces the derived columns of made-up rows by the columns that they are derived from."""

    def __init__(self, program: Program, header: list[str], seed: int) -> None:
        self._program = program
        self._given = [cell_key(name) for name in header]
        self._random = np.random.default_rng(seed)
        self.header = [*map(spreadsheet_safe, program.columns_read(header))]
        self.hardest = "[data]"
        uses = program.check()
        self._compared, self._numeric = uses.compared, uses.numeric
        named = {key for key in uses.doubtful if any(word in key for word in _DATE_WORDS)}
        self._dated = uses.dated | (named - program.described.keys())
        try:
            self._reader = self._reader_with(self._dated)
        except DatesError:
            self._dated |= uses.doubtful - program.described.keys()
            try:
                self._reader = self._reader_with(self._dated)
            except DatesError as error:
                raise InputError(f"Cannot make up rows for {error}. {_REMEDY}") from None
        self._behind = {key: [*program.only([key], where=False).sources] for key in program.derived}
        self._behind[""] = [*program.only([], where=True).sources]

    def _reader_with(self, dated: set[str]) -> ExpressionReader:
        form = Form(format="delimited", dates=dict.fromkeys(dated, "iso"))
        return ExpressionReader(self._program, form)

    def fitting(self, rows: list[list[str]]) -> list[list[str]]:
        """Those of the rows that could be made to fit."""
        given = dict(zip(self._given, np.array(rows, object).T, strict=True))
        cells = {key: self._draw(key, given, len(rows)) for key in self._program.sources}
        cells |= {key: column.copy() for key, column in given.items()}
        for _ in range(_TRIES):
            misfits = self._misfits(cells, len(rows))
            if not any(misfit.any() for misfit in misfits.values()):
                break
            for key, misfit in misfits.items():
                for source in self._behind[key]:
                    cells[source][misfit] = self._draw(source, given, int(misfit.sum()))
        misfits = self._misfits(cells, len(rows))
        if worst := max(misfits, key=lambda key: misfits[key].sum()):
            self.hardest = f"{self._program.derived[worst].key} and its entry in [task]"
        else:
            self.hardest = "data.where"
        fits = ~np.any([*misfits.values()], axis=0)
        columns = (cells[cell_key(name)][fits] for name in self.header)
        return [*map(list, zip(*columns, strict=True))]

    def _misfits(self, cells: dict[str, Array], count: int) -> dict[str, Array]:
        """Which rows fail the filter, under "", and which have no good value of each derivation."""
        inside, derived = self._reader.read({k: it.tolist() for k, it in cells.items()}, count)
        misfits = {"": ~inside}
        for key in self._program.derived.keys() & derived.keys():
            column = self._program.described[key]
            low, high = (0, math.inf) if column.groups else column.bounds
            misfits[key] = ~((derived[key].values >= low) & (derived[key].values <= high))
        return dict(sorted(misfits.items()))

    def _draw(self, key: str, given: dict[str, Array], count: int) -> Array:
        """New cells for a column that an expression names."""
        if key in given:
            drawn: Array = self._random.choice(given[key], count)
            return drawn
        constants = [it for it in self._compared.get(key, []) if it is not None]
        if key in self._dated:
            days = [day for it in constants if (day := iso_day(str(it))) is not None]
            spread = self._random.choice([5, 30, 365, 10_000], count)
            offsets = (self._random.normal(size=count) * spread).astype(np.int64)
            chosen = self._random.choice(days or [_SOME_DAY], count) + offsets
            return np.array(chosen.astype("datetime64[D]").astype(str).tolist(), object)
        return np.array([self._cell(key, constants) for _ in range(count)], object)

    def _cell(self, key: str, constants: Sequence[Constant]) -> str:
        random = self._random
        if not constants:
            if key not in self._numeric:  # Its constants may be compared with a part of it.
                return self._cell(key, self._texts() or [1])
            return f"{round(10 ** random.uniform(-0.3, 3), 2):g}"
        constant = constants[int(random.integers(len(constants)))]
        exact = random.random() < 0.5
        if isinstance(constant, str):
            return spreadsheet_safe(constant) if exact else "other"
        number = float(constant or 0)
        if not exact:
            number = abs(number + random.normal() * max(abs(number) / 4, 1)) * (
                np.sign(number) or 1
            )
            number = round(number, 0 if isinstance(constant, int) else 3)
        return f"{number:.15g}"

    def _texts(self) -> list[Constant]:
        """The constants of all comparisons for equality."""
        steps = (step for it in self._program.expressions for step in it.steps)
        lists = (step.constants for step in steps if step.operation == "in")
        return [constant for listed in lists for constant in listed if constant is not None]
