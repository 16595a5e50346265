"""Writing a table model's predictions, or a survival model's risks, for a local table."""

import csv
import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from blindsum.models.fitted import Classifier, Regressor, SurvivalModel, load_model
from blindsum_common.arrays import Array
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import Rounded, spreadsheet_safe
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_common.tabular.reading.header import locate
from blindsum_common.tabular.reading.rows import Rows
from blindsum_common.tabular.reading.table import Table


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
    model = load_model(model_dir)
    horizons = model.checked_horizons([*dict.fromkeys(horizons)])
    records = model.read(table, options)
    if records.table.form.database and id is None:
        raise InputError("A query's rows have no order. Give --id, to name each line's row.")
    columns, ids = _columns(model, records.rows, horizons), list[str]()
    if id is not None:
        name, *ids = _column_as_stored(table, records.table, id)
        columns.insert(0, (name, np.array(ids, object)))
    for source in (table, *model.files):
        if out.exists() and out.samefile(source):
            raise InputError(f"--out would overwrite {source}. Name another file.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(spreadsheet_safe(name) for name, _ in columns)
            for place in records.places:
                writer.writerow(_cell(it[place]) if place >= 0 else "" for _, it in columns)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    warnings = [*records.warnings]
    if rounded := next((text for text in ids if isinstance(text, Rounded)), None):
        warnings.append(
            f"IDs such as {rounded} are stored as numbers too long to be exact, so their last "
            "digits may be wrong. Export them as text."
        )
    return warnings


def _columns(
    model: Classifier | Regressor | SurvivalModel, rows: Rows, horizons: Sequence[float]
) -> list[tuple[str, Array]]:
    """Return the name of each column to write, and its entry for each data row."""
    if isinstance(model, SurvivalModel):
        names = (f"risk_{horizon:g}" for horizon in horizons)
        return [*zip(names, model.risks(rows, horizons).T, strict=True)]
    if isinstance(model, Regressor):
        return [("prediction", model.numbers(rows))]
    preprocessing, logs = model.loaded.preprocessing, model.log_probabilities(rows)
    labels = np.array([*preprocessing.task.outcome.groups], object)
    shares = zip((f"p_{label}" for label in labels), np.exp(logs).T, strict=True)
    return [("prediction", labels[preprocessing.predicted_classes(logs)]), *shares]


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return spreadsheet_safe(value)
    return "" if math.isnan(value) else f"{value:.10g}"


def _column_as_stored(path: Path, table: Table, name: str) -> list[str]:
    """Return the column's name, followed by its cell in each data row."""
    (position,) = locate(path, table, [name])
    batches = (table.as_stored(position, cells) for (cells,) in table.read([position]))
    return [table.header[position], *chain.from_iterable(batches)]
