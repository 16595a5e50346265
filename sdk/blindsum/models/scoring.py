"""Using a trained table model on a local table. Nothing here touches the network.

scikit-learn is slow to import and only evaluation needs it, so it is imported on first use.
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from blindsum.models.subgroups import exact_groups, figure_lines, subgroups
from blindsum_common.algorithms.validation.tables import calibration_rows, evaluation_rows
from blindsum_common.algorithms.validation.task import thresholds_problem
from blindsum_common.arrays import Array, Floats, Singles
from blindsum_common.errors import InputError
from blindsum_common.results.summary import MODEL_FILE, PREPROCESSING_FILE
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.network import forward, initial_tensors
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_common.tabular.reading.report import describe_fit, outside_cohort
from blindsum_common.tabular.settling.settle import load_rows
from blindsum_common.text import count_of, printable

_WEIGHTS = Path(MODEL_FILE).name
_PREPROCESSING = Path(PREPROCESSING_FILE).name
_CALIBRATION_GROUPS = 10
_LEAST_GROUP = 20
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class CalibrationGroup:
    """Rows with similar predictions: how many, their mean prediction and their mean outcome."""

    rows: int
    predicted: float
    observed: float


@dataclass(frozen=True)
class Evaluation:
    """Exact metrics on the rows that have a usable target. None stands for undefined."""

    rows: int
    skipped: int
    classes: dict[str, int]
    metrics: dict[str, float | None]
    calibration_of: str
    calibration: list[CalibrationGroup]
    warnings: list[str]
    # The rows of an `evaluate` job's evaluation.csv and calibration.csv.
    figures: list[dict[str, Any]]
    curves: list[dict[str, Any]]

    def as_json(self) -> dict[str, Any]:
        """Return the evaluation as plain values that `json` can write."""
        return dataclasses.asdict(self)

    def lines(self) -> list[str]:
        """Return the evaluation as text for a terminal."""
        head = f"Scored {count_of(self.rows, 'row')}"
        if self.classes:
            head += " (" + ", ".join(f"{name}: {n:,}" for name, n in self.classes.items()) + ")"
        if self.skipped:
            head += f"; skipped {self.skipped:,} without a usable target"
        show = "{:.3f}".format if self.classes else "{:,.6g}".format
        lines = [head + "."]
        for name, value in self.metrics.items():
            lines.append(f"  {name:<19}{'undefined' if value is None else show(value)}")
        lines += ["", f"Calibration of {self.calibration_of}:"]
        lines.append(f"{'rows':>10}{'predicted':>14}{'observed':>14}")
        for group in self.calibration:
            lines.append(f"{group.rows:>10,}{show(group.predicted):>14}{show(group.observed):>14}")
        lines += figure_lines(self.figures)
        if self.warnings:
            lines += ["", *(f"Warning: {warning}" for warning in self.warnings)]
        return [printable(line) for line in lines]


def evaluate(
    model_dir: Path,
    table: Path,
    options: FormOptions = NO_OPTIONS,
    by: str | None = None,
    thresholds: list[float] | None = None,
) -> Evaluation:
    """Score a model exactly, without noise, on the rows of `table` that have a usable target."""
    model = read_model(model_dir)
    task = model.preprocessing.task
    rows = load_rows(table, model.preprocessing.table_schema, options=options)
    warnings = describe_fit(rows, task)[1] + outside_cohort(rows, "They are not scored.")
    if problem := thresholds_problem(thresholds, len(task.outcome.groups)):
        raise InputError(f"--threshold: {problem}.")
    usable = np.isfinite(rows.target)
    if not usable.any():
        raise InputError(
            " ".join([f"No row of {table} has a usable {task.target!r} to score.", *warnings])
        )
    outputs, target = model.outputs(rows.values[usable]), rows.target[usable]
    members = {}
    if by is not None:
        found = subgroups(table, options, by, model.preprocessing, rows)
        members = {name: own[usable] for name, own in found.items()}
    groups = exact_groups(model.preprocessing, outputs, target, members, thresholds)
    labels = list(task.outcome.groups)
    if not labels:
        classes, subject = {}, task.target
        predicted, observed = model.preprocessing.numbers(outputs), target
        metrics = _regression_metrics(predicted, observed)
    else:
        truth = target.astype(np.int64)
        counts = np.bincount(truth, minlength=len(labels))
        classes = dict(zip(labels, counts.tolist(), strict=True))
        logs = model.preprocessing.log_probabilities(outputs)
        chosen = model.preprocessing.predicted_classes(logs)
        metrics = _classification_metrics(logs, chosen, truth)
        if len(labels) == 2:
            subject, predicted, observed = f"p_{labels[1]}", np.exp(logs[:, 1]), target
            overall = {it.metric: it.estimate.value for it in groups[0].found.figures}
            metrics |= {name: overall[name] for name in ("auc", "brier")}
        else:
            subject = "the predicted class's probability"
            predicted = np.exp(logs[np.arange(len(logs)), chosen])
            observed = (chosen == truth).astype(np.float64)
    calibration = _calibration(predicted, observed)
    if labels:
        gaps = sum(group.rows * abs(group.predicted - group.observed) for group in calibration)
        metrics["calibration_error"] = gaps / len(target)
    return Evaluation(
        rows=len(target),
        skipped=len(rows) - len(target),
        classes=classes,
        metrics=metrics,
        calibration_of=subject,
        calibration=calibration,
        warnings=warnings,
        figures=evaluation_rows(groups),
        curves=calibration_rows(groups),
    )


@dataclass(frozen=True)
class LoadedModel:
    """A table model, and the files that it was read from."""

    files: tuple[Path, Path]
    preprocessing: Preprocessing
    tensors: dict[str, Singles]

    def outputs(self, values: Floats) -> Floats:
        widest = max(max(tensor.shape) for tensor in self.tensors.values())
        parts = np.array_split(values, 1 + len(values) * widest // _VALUES_AT_ONCE)
        return np.vstack([forward(self.tensors, self.preprocessing.features(p)) for p in parts])


def read_model(model_dir: Path) -> LoadedModel:
    """Load a model, given a results folder, the model's folder in it, or a file of weights."""
    places = [model_dir / MODEL_FILE, model_dir / _WEIGHTS]
    if model_dir.suffix == ".safetensors":
        places.append(model_dir)
    weights = next(filter(Path.is_file, places), None)
    if weights is None:
        raise InputError(
            f"{model_dir} is not a folder with {MODEL_FILE}. "
            "Name the folder that `simulate`, `demo` or `job fetch` wrote. A vertical job "
            "has none: submit it again with --set task.score=ID."
        )
    folder, description = weights.parent, weights.with_name(_PREPROCESSING)
    if not description.is_file():
        raise InputError(
            f"{folder} has no {_PREPROCESSING}, so this is not a table model. For a python task, "
            f"build the task's own model and load {_WEIGHTS} into it."
        )
    try:
        raw = json.loads(description.read_bytes())
        tensors = safetensors.numpy.load_file(weights)
    except (OSError, ValueError, TypeError, RecursionError, SafetensorError) as error:
        raise InputError(f"Cannot read the model in {folder}: {error}. Fetch it again.") from None
    preprocessing = validate(Preprocessing, raw, description)
    expected = {name: t.shape for name, t in initial_tensors(preprocessing.task, 0).items()}
    if {name: tensor.shape for name, tensor in tensors.items()} != expected:
        raise InputError(f"{weights} does not fit {description}. Are they from the same job?")
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise InputError(f"{weights} holds weights that are not finite. Fetch it again.")
    return LoadedModel((weights, description), preprocessing, tensors)


def _regression_metrics(predicted: Floats, observed: Floats) -> dict[str, float | None]:
    from sklearn import metrics

    # A target is scored as written, so a wild one can overflow; such a metric is undefined.
    with np.errstate(all="ignore"):
        found = {
            "loss": metrics.mean_squared_error(observed, predicted),
            "rmse": metrics.root_mean_squared_error(observed, predicted),
            "mae": metrics.mean_absolute_error(observed, predicted),
            "r2": np.nan,
        }
        if np.ptp(observed):
            found["r2"] = metrics.r2_score(observed, predicted, force_finite=False)
    return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}


def _classification_metrics(
    log_probabilities: Floats, chosen: Array, truth: Array
) -> dict[str, float | None]:
    from sklearn.metrics import accuracy_score

    return {
        # scikit-learn's log_loss clips probabilities, which understates a confident mistake.
        "loss": float(-log_probabilities[np.arange(len(truth)), truth].mean()),
        "accuracy": float(accuracy_score(truth, chosen)),
        "majority_accuracy": float(np.bincount(truth).max() / len(truth)),
    }


def _calibration(predicted: Floats, observed: Floats) -> list[CalibrationGroup]:
    """Sort the rows by prediction into groups of about equal size, keeping ties together."""
    wanted = min(max(len(predicted) // _LEAST_GROUP, 1), _CALIBRATION_GROUPS)
    groups = np.searchsorted(np.sort(predicted), predicted) * wanted // len(predicted)
    return [
        CalibrationGroup(
            count, float(predicted[members].mean()), float((observed[members] / count).sum())
        )
        for members in (groups == group for group in range(wanted))
        if (count := int(members.sum()))
    ]
