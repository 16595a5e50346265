"""Trained table models that score a table in scikit-learn's manner.

scikit-learn is slow to import, so these classes follow its conventions without inheriting from it.
"""

import dataclasses
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np

from blindsum.models.scoring import LoadedModel, read_model
from blindsum.tables import TableSource, table_file
from blindsum_common.algorithms.regression.estimates import ESTIMATES_FILE
from blindsum_common.algorithms.survival.curves import CURVES_FILE
from blindsum_common.algorithms.survival.risk import RISK_FILE, RiskModel
from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import Column, Schema
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.expressions.program import Program, source_columns
from blindsum_common.tabular.reading.form import FormOptions
from blindsum_common.tabular.reading.report import describe_fit, outside_cohort
from blindsum_common.tabular.reading.rows import Rows, read_rows
from blindsum_common.tabular.reading.table import Table
from blindsum_common.tabular.settling.settle import settle_for
from blindsum_common.text import count_of, listing

# What the options of `blindsum predict` say of a file, such as {"decimal": "comma"}.
FormArgument: TypeAlias = Mapping[str, Any] | None


def load_model(results: str | os.PathLike[str]) -> "Classifier | Regressor | SurvivalModel":
    """Load the model of a table job or of a survival job.

    `results` is the folder that `simulate` or `job fetch` wrote. For the best checkpoint, name its
    file, `results/model/best.safetensors`. Raises InputError for the results of any other job.
    """
    folder = Path(results)
    for path in folder / RISK_FILE, folder / Path(RISK_FILE).name:
        if path.is_file():
            return SurvivalModel(path)
    if (folder / CURVES_FILE).is_file():
        raise InputError(
            f"The survival job in {folder} has no model to predict with. That takes columns, "
            "and a hazard ratio for each of them: see estimates.csv."
        )
    if (folder / ESTIMATES_FILE).is_file():
        raise InputError(
            f"The regression in {folder} has estimates, and no model to predict with. For one, "
            'train a job of kind "table" on the same columns.'
        )
    loaded = read_model(folder)
    return Classifier(loaded) if loaded.preprocessing.task.classes else Regressor(loaded)


@dataclass(frozen=True, eq=False)
class Records:
    """A table's data rows in a model's terms, and where they stand among all its rows."""

    table: Table
    rows: Rows
    # For each row below the header, its place in `rows`, or -1 if it holds no record.
    places: Indices
    warnings: list[str]

    def spread(self, values: Array, blank: object = np.nan) -> Array:
        """Turn an entry for each data row into one for each row of the table."""
        if (self.places >= 0).all():
            return values
        padded: Array = np.concatenate([values, np.full((1, *values.shape[1:]), blank)])
        return padded[self.places]


class FittedModel:
    """What all trained models share.

    A method's `table` is a path, or a pandas, Polars or Arrow table, whose columns are found by
    name. The result has an entry for each of its rows, in order.
    """

    _estimator_type: ClassVar[str | None] = None

    def __init__(self, schema: Schema, files: Sequence[Path]) -> None:
        self.schema = schema
        self.files = files
        names = Program.of(schema).only(schema.columns, where=False).columns_read(schema.columns)
        self.feature_names_in_ = np.array(names, object)
        self.n_features_in_ = len(names)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} from {self.files[0]}>"

    def in_cohort(self, table: TableSource, *, form: FormArgument = None) -> Array:
        """Return which rows pass the job's `data.where`, and so are like those it trained on."""
        records = self._read_any(table, form)
        inside = records.rows.cohort
        if inside is None and (where := Program.of(self.schema).where):
            raise InputError(f"The table lacks a column that data.where needs: {where.text}")
        return records.spread(np.ones(len(records.rows), bool) if inside is None else inside, False)

    def fit(self, *_: object, **__: object) -> NoReturn:
        """Refuse to train. scikit-learn's tools take only objects that have this method."""
        raise InputError("This model is trained already. To train it further, set task.start.")

    def read(self, path: Path, options: FormOptions) -> Records:
        """Read the table in a file, with the warnings that its predictions deserve."""
        table = settle_for(path, source_columns(self.schema), options)
        rows = read_rows(
            path, table, self.schema, need_target=False, whole=True, max_values=limits.MAX_VALUES
        )
        # The target plays no part in predicting, so what is wrong with it is not worth a warning.
        fits = {name: fit for name, fit in rows.fits.items() if name != self.schema.target}
        found = describe_fit(dataclasses.replace(rows, fits=fits), self.schema)[1]
        found += outside_cohort(rows, "Do not rely on the predictions for them.")
        places = np.arange(len(rows))
        places[table.emptied] = -1
        places = np.insert(places, table.gaps, -1)
        return Records(table, rows, places, found + self._warnings(rows))

    def checked_horizons(self, horizons: Sequence[float]) -> list[float]:
        """Return the times by which to give a risk. Raises InputError if the model has none."""
        if len(horizons):
            raise InputError(
                f"--horizon is for a survival model, and {self.files[0]} is none. Remove it."
            )
        return []

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> object:
        from sklearn import utils

        return utils.Tags(
            estimator_type=self._estimator_type,
            target_tags=utils.TargetTags(required=False),
            classifier_tags=utils.ClassifierTags() if isinstance(self, Classifier) else None,
            regressor_tags=utils.RegressorTags() if isinstance(self, Regressor) else None,
            input_tags=utils.InputTags(allow_nan=True, categorical=True, string=True),
        )

    def _warnings(self, rows: Rows) -> list[str]:
        return []

    def _read_any(self, table: TableSource, form: FormArgument) -> Records:
        """Read a table down to its last row, even if that is empty."""
        with table_file(table) as path:
            records = self.read(path, _options(form))
        if records.table.form.database:
            raise InputError("A query's rows have no order. Read them into a table, and give that.")
        if records.table.form.format in ("delimited", "workbook"):  # Those have no definite end.
            return records
        places = np.append(records.places, np.full(records.table.empty_at_end, -1))
        return dataclasses.replace(records, places=places)

    def _records(self, table: TableSource, form: FormArgument) -> Records:
        """Read a table for a public method, and warn that method's caller."""
        records = self._read_any(table, form)
        messages = [*records.warnings]
        if blank := int((records.places < 0).sum()):
            messages.append(f"There is no prediction for {count_of(blank, 'row')} with no record.")
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return records


class NetworkModel(FittedModel):
    """The linear model or MLP of a job of kind `table`."""

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded.preprocessing.table_schema, loaded.files)
        self.loaded = loaded


class Classifier(NetworkModel):
    """A model that predicts one of `classes_`, which are sorted, as scikit-learn requires."""

    _estimator_type = "classifier"

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded)
        self._labels = _typed_labels(loaded.preprocessing.task.outcome)  # In the job's order.
        self._order = np.argsort(self._labels)
        self.classes_ = self._labels[self._order]

    def predict(self, table: TableSource, *, form: FormArgument = None) -> Array:
        """Return each row's likeliest class, after any class weights. An empty row gets None."""
        records = self._records(table, form)
        chosen = self.loaded.preprocessing.predicted_classes(self.log_probabilities(records.rows))
        return records.spread(self._labels[chosen], None)

    def predict_proba(self, table: TableSource, *, form: FormArgument = None) -> Floats:
        """Return each row's probability of each of `classes_`. An empty row gets NaN."""
        records = self._records(table, form)
        return records.spread(np.exp(self.log_probabilities(records.rows))[:, self._order])

    def predict_log_proba(self, table: TableSource, *, form: FormArgument = None) -> Floats:
        """Return the logarithms of `predict_proba`."""
        records = self._records(table, form)
        return records.spread(self.log_probabilities(records.rows)[:, self._order])

    def score(self, table: TableSource, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy against `y`, whose entries must be among `classes_`."""
        from sklearn.metrics import accuracy_score

        classes = self.classes_.tolist()
        if others := {*np.ravel(y).tolist()}.difference(classes):
            raise InputError(
                f"y holds {listing(sorted(map(repr, others)), 3)}, and the model's classes are "
                f"{listing([*map(repr, classes)], 10)}. Recode y, or leave those rows out."
            )
        return float(accuracy_score(y, self.predict(table), sample_weight=sample_weight))

    def log_probabilities(self, rows: Rows) -> Floats:
        """Score rows that are read already, with the classes in the job's order."""
        return self.loaded.preprocessing.log_probabilities(self.loaded.outputs(rows.values))


class Regressor(NetworkModel):
    """A model that predicts a number, within the target's bounds."""

    _estimator_type = "regressor"

    def predict(self, table: TableSource, *, form: FormArgument = None) -> Floats:
        """Return each row's predicted number. An empty row gets NaN."""
        records = self._records(table, form)
        return records.spread(self.numbers(records.rows))

    def score(self, table: TableSource, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination against `y`."""
        from sklearn.metrics import r2_score

        return float(r2_score(y, self.predict(table), sample_weight=sample_weight))

    def numbers(self, rows: Rows) -> Floats:
        """Score rows that are read already."""
        return self.loaded.preprocessing.numbers(self.loaded.outputs(rows.values))


class SurvivalModel(FittedModel):
    """A model that predicts the chance of an event by a given time."""

    def __init__(self, path: Path) -> None:
        try:
            raw = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}. Fetch it again.") from None
        self.risk_model = validate(RiskModel, raw, path)
        super().__init__(self.risk_model.table_schema, [path])

    def predict(
        self,
        table: TableSource,
        horizon: float | Sequence[float] | None = None,
        *,
        form: FormArgument = None,
    ) -> Floats:
        """Return each row's risk by the horizon, which by default is the job's `time.max`.

        A list of horizons gives a column for each. A row that lacks a value gets NaN.
        """
        horizons = self.checked_horizons([] if horizon is None else np.ravel(horizon).tolist())
        records = self._records(table, form)
        risks = records.spread(self.risks(records.rows, horizons))
        return risks if isinstance(horizon, Sequence | np.ndarray) else risks[:, 0]

    def checked_horizons(self, horizons: Sequence[float]) -> list[float]:
        time = self.risk_model.task.time
        if not all(isinstance(it, int | float) and 0 < it <= time.max for it in horizons):
            raise InputError(
                f"A horizon must be above 0 and at most {time.max:g}, where the job censored "
                f"{time.column!r}. The model knows nothing of later times."
            )
        return [*horizons] or [time.max]

    def risks(self, rows: Rows, horizons: Sequence[float]) -> Floats:
        """Score rows that are read already, with a column for each horizon."""
        return np.column_stack([self.risk_model.risk(rows.values, it) for it in horizons])

    def _warnings(self, rows: Rows) -> list[str]:
        if not (count := int(np.isnan(self.risk_model.risk(rows.values, 0)).sum())):
            return []
        why = "the model needs a value in each of its columns"
        if unknown := [name for name, it in self.risk_model.coefficients.items() if it is None]:
            why += f", and has no estimate for {listing(unknown, 10)}"
        return [f"There is no risk for {count_of(count, 'row')}: {why}."]


def _options(form: FormArgument) -> FormOptions:
    known = [field.name for field in dataclasses.fields(FormOptions)]
    if unknown := [repr(key) for key in form or {} if key not in known]:
        raise InputError(f"form has no {listing(unknown, 3)}. Its keys are {', '.join(known)}.")
    return FormOptions(**(form or {}))


def _typed_labels(outcome: Column) -> Array:
    """The classes as numbers or booleans if the job lists them so, and otherwise as texts."""
    kinds = {*map(type, outcome.categories or [])}
    if kinds == {bool} or kinds <= {int, float}:
        return np.array(outcome.categories)
    return np.array([*outcome.groups], object)
