"""Writing a table model's predictions, or a survival model's risks, for a local table."""

import csv
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from blindsum.models.scoring import LoadedModel, read_model
from blindsum_common.algorithms.survival.curves import CURVES_FILE
from blindsum_common.algorithms.survival.risk import RISK_FILE, RiskModel
from blindsum_common.errors import InputError
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.cells import Rounded, spreadsheet_safe
from blindsum_common.tabular.reading.expressions.program import source_columns
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_common.tabular.reading.header import locate
from blindsum_common.tabular.reading.report import describe_fit, outside_cohort
from blindsum_common.tabular.reading.rows import Rows, read_rows
from blindsum_common.tabular.reading.table import Table
from blindsum_common.tabular.settling.settle import settle_for
from blindsum_common.text import count_of, listing


def predict(
    model_dir: Path,
    table: Path,
    out: Path,
    options: FormOptions = NO_OPTIONS,
    id: str | None = None,
    horizons: Sequence[float] = (),
) -> list[str]:
    """Write a line for each row below the header of `table`, and return any warnings.

    A row that holds no record, such as a total or a note, gets an empty line. The column `id` is
    copied to the front. `horizons` are the times by which a survival model gives the risk.
    """
    model = _predictor(model_dir, horizons)
    schema = model.schema
    opened = settle_for(table, source_columns(schema), options)
    ids = [] if id is None else _column_as_stored(table, opened, id)
    rows = read_rows(
        table, opened, schema, need_target=False, whole=True, max_values=limits.MAX_VALUES
    )
    lines = model.lines(rows)
    if ids:
        lines = ([spreadsheet_safe(it), *line] for it, line in zip(ids, lines, strict=True))
    for source in (table, *model.files):
        if out.exists() and out.samefile(source):
            raise InputError(f"--out would overwrite {source}. Name another file.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(_aligned(lines, opened))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    # The target plays no part in predicting, so what is wrong with it is not worth a warning.
    fits = {name: fit for name, fit in rows.fits.items() if name != schema.target}
    warnings = describe_fit(dataclasses.replace(rows, fits=fits), schema)[1]
    warnings += outside_cohort(rows, "Do not rely on the predictions for them.")
    warnings += model.warnings(rows)
    if rounded := next((text for text in ids if isinstance(text, Rounded)), None):
        warnings.append(
            f"IDs such as {rounded} are stored as numbers too long to be exact, so their last "
            "digits may be wrong. Export them as text."
        )
    return warnings


class _TablePredictor:
    """Gives a number for each row, or a class and each class's probability."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self.files: Sequence[Path] = model.files
        self.schema = model.preprocessing.table_schema

    def lines(self, rows: Rows) -> Iterator[list[str]]:
        preprocessing, outputs = self._model.preprocessing, self._model.outputs(rows.values)
        labels = list(preprocessing.task.outcome.groups)
        yield ["prediction", *(f"p_{label}" for label in labels)]
        if not labels:
            yield from ([f"{number:.10g}"] for number in preprocessing.numbers(outputs))
            return
        cells = [spreadsheet_safe(label) for label in labels]
        logs = preprocessing.log_probabilities(outputs)
        for index, shares in zip(preprocessing.predicted_classes(logs), np.exp(logs), strict=True):
            yield [cells[index], *(f"{share:.10g}" for share in shares)]

    def warnings(self, rows: Rows) -> list[str]:
        return []


class _RiskPredictor:
    """Gives each row's chance of the event by each horizon."""

    def __init__(self, path: Path, horizons: Sequence[float]) -> None:
        try:
            raw = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}. Fetch it again.") from None
        self._model = model = validate(RiskModel, raw, path)
        self.files: Sequence[Path] = [path]
        self.schema = model.table_schema
        time = model.task.time
        self._horizons = [*dict.fromkeys(horizons or [time.max])]
        if not all(0 < horizon <= time.max for horizon in self._horizons):
            raise InputError(
                f"--horizon must be above 0 and at most {time.max:g}, where the job censored "
                f"{time.column!r}. The model knows nothing of later times."
            )

    def lines(self, rows: Rows) -> Iterator[list[str]]:
        yield [f"risk_{horizon:g}" for horizon in self._horizons]
        risks = [self._model.risk(rows.values, horizon) for horizon in self._horizons]
        for row in zip(*risks, strict=True):
            yield ["" if np.isnan(risk) else f"{risk:.10g}" for risk in row]

    def warnings(self, rows: Rows) -> list[str]:
        if not (count := int(np.isnan(self._model.risk(rows.values, 0)).sum())):
            return []
        why = "the model needs a value in each of its columns"
        if unknown := [name for name, it in self._model.coefficients.items() if it is None]:
            why += f", and has no estimate for {listing(unknown, 10)}"
        return [f"There is no risk for {count_of(count, 'row')}: {why}."]


def _predictor(model_dir: Path, horizons: Sequence[float]) -> _TablePredictor | _RiskPredictor:
    for path in model_dir / RISK_FILE, model_dir / Path(RISK_FILE).name:
        if path.is_file():
            return _RiskPredictor(path, horizons)
    if (model_dir / CURVES_FILE).is_file():
        raise InputError(
            f"The survival job in {model_dir} has no model to predict with. That takes columns, "
            "and a hazard ratio for each of them: see estimates.csv."
        )
    if horizons:
        raise InputError(f"--horizon is for a survival model, and {model_dir} has none. Remove it.")
    return _TablePredictor(read_model(model_dir))


def _column_as_stored(path: Path, table: Table, name: str) -> list[str]:
    """Return the column's name, followed by its cell in each data row."""
    (position,) = locate(path, table, [name])
    batches = (table.as_stored(position, cells) for (cells,) in table.read([position]))
    return [table.header[position], *chain.from_iterable(batches)]


def _aligned(lines: Iterator[list[str]], table: Table) -> Iterator[list[str]]:
    """Yield the lines, with an empty one wherever the table has a row that holds no record."""
    yield (header := next(lines))
    empty, gaps, emptied = [""] * len(header), Counter(table.gaps), {*table.emptied}
    for row, line in enumerate(lines):
        yield from repeat(empty, gaps.pop(row, 0))
        yield empty if row in emptied else line
    yield from repeat(empty, gaps.total())
