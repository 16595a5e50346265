"""Choosing between a linear model and an MLP, by cross-validation on the public sample.

scikit-learn is slow to import, so it is imported only for a sample that is large enough.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from blindsum.drafting.columns.relations import Cells, read_column
from blindsum.drafting.entries import ColumnDescription, ModelChoice
from blindsum_common.arrays import Array, Floats
from blindsum_common.tabular.network import input_width
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.statistics import row_statistics
from blindsum_common.tasks.table import TableTask

_LEAST_ROWS, _MOST_ROWS = 1_000, 5_000
_MOST_VALUES = 2_000_000
_MOST_CLASSES = 20
_LEAST_OF_A_CLASS = 50
_FOLDS = 3
# The two scores are compared in so many parts of the rows. Student's t has one degree fewer.
_PARTS, _T = 10, 2.26
# Privacy noise costs an MLP more than a linear model, so a smaller lead would be lost.
_LEAST_LEAD = 0.02
_PENALTIES = 0.3, 10.0


def choose_model(
    target: ColumnDescription,
    features: Sequence[ColumnDescription],
    cells: Cells,
    people: Sequence[str] | None,
) -> ModelChoice:
    """Return the MLP if it is clearly better on these cells, and otherwise the linear model.

    `people` says whose each row is. A person's rows are never both trained and scored on.
    """
    outcome = read_column(target, *cells[target.name])
    task = TableTask.model_construct(
        target=target.name,
        classes=target.column.categories,
        min=target.column.min,
        max=target.column.max,
        columns={entry.name: entry.column for entry in features},
    )
    most = min(_MOST_ROWS, _MOST_VALUES // input_width(task))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(outcome)))[:most]
    outcome = outcome[rows]
    owners = np.arange(len(rows))
    if people is not None:
        owners = np.unique(np.array(people, object)[rows], return_inverse=True)[1]
    if not _can_tell(task, outcome, owners):
        return ModelChoice()

    values = np.column_stack(
        [
            read_column(entry, [cells[entry.name][0][row] for row in rows], cells[entry.name][1])
            for entry in features
        ]
    )
    total = row_statistics(task, values, outcome).sum(axis=0)
    preprocessing = Preprocessing.from_statistics(task, total, 0.0)
    if task.classes is None:
        outcome = preprocessing.scale_target(outcome)
    *linears, mlp = _held_out_predictions(task, preprocessing.features(values), outcome, owners)

    name, score = _metric(task)
    linear = max(linears, key=lambda predicted: score(outcome, predicted))
    scores = score(outcome, linear), score(outcome, mlp)
    parts = [owners % _PARTS == part for part in range(_PARTS)]
    if name == "AUC" and not all(np.ptp(outcome[part]) for part in parts):
        return ModelChoice()
    leads = [score(outcome[it], mlp[it]) - score(outcome[it], linear[it]) for it in parts]
    margin = _T * np.std(leads, ddof=1) / np.sqrt(_PARTS)
    return ModelChoice(
        "mlp" if scores[1] - scores[0] > max(margin, _LEAST_LEAD) else "linear",
        f"Cross-validated on {len(rows):,} rows of the sample, without privacy noise: {name} "
        f"{scores[0]:.3f} for linear and {scores[1]:.3f} for mlp.",
    )


def _can_tell(task: TableTask, outcome: Floats, owners: Array) -> bool:
    """Return whether there are enough rows, and every fold can learn every class."""
    if len(outcome) < _LEAST_ROWS or len(np.unique(owners)) < _LEAST_ROWS / 5:
        return False
    if task.classes is None:
        return bool(np.ptp(outcome))
    members = [outcome == index for index in range(len(task.classes))]
    return len(members) <= _MOST_CLASSES and all(
        it.sum() >= _LEAST_OF_A_CLASS and len(np.unique(owners[it] % _FOLDS)) == _FOLDS
        for it in members
    )


def _held_out_predictions(
    task: TableTask, features: Array, outcome: Floats, owners: Array
) -> list[Floats]:
    """Each row's prediction by linear models of several penalties, and last by an MLP."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    network = {
        "hidden_layer_sizes": task.hidden,
        "alpha": 0.3,
        "learning_rate_init": 0.01,
        "max_iter": 20,
        "random_state": 0,
    }
    if task.classes is None:
        method = "predict"
        models = [*(Ridge(it) for it in _PENALTIES), MLPRegressor(**network)]
    else:
        method = "predict_proba"
        models = [*(LogisticRegression(C=1 / it) for it in _PENALTIES), MLPClassifier(**network)]
    folds = PredefinedSplit(owners % _FOLDS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Stopping early is meant.
        return [cross_val_predict(it, features, outcome, cv=folds, method=method) for it in models]


def _metric(task: TableTask) -> tuple[str, Any]:
    """The name of the score, and its function of the outcomes and the predictions."""
    from sklearn.metrics import accuracy_score, r2_score, roc_auc_score

    if task.classes is None:
        return "R squared", r2_score
    if len(task.classes) == 2:
        return "AUC", lambda outcome, shares: roc_auc_score(outcome, shares[:, 1])
    return "accuracy", lambda outcome, shares: accuracy_score(outcome, shares.argmax(axis=1))
