"""A small model whose scores are known, rows for it, and `evaluate` jobs that carry it."""

import csv
import io
import json

import numpy as np
import statsmodels.api as sm
from scipy.special import expit, softmax
from sklearn import metrics

from blindsum.jobs.submission import Submission
from blindsum.simulation.in_memory import run_in_memory
from blindsum_common.algorithms.validation.task import Trained
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.rows import Rows

TARGETS = {
    "binary": {"target": "outcome", "classes": ["well", "ill"]},
    "multiclass": {"target": "outcome", "classes": ["well", "ill", "gone"]},
    "number": {"target": "visits", "min": -20.0, "max": 20.0},
}
COLUMNS = {"marker": {"min": -8.0, "max": 8.0}, "sex": {"categories": ["F", "M"]}}
PRIOR = -1.0


def model_of(kind):
    """Its output is the marker plus `PRIOR`; with three classes, -1, 0 and 1 times the marker."""
    slopes = [-1.0, 0.0, 1.0] if kind == "multiclass" else [1.0]
    preprocessing = Preprocessing.model_validate(
        {
            "task": TARGETS[kind] | {"columns": COLUMNS},
            "inputs": [{"centre": 0.0, "scale": 1.0}] * 5,
            "limit": 100.0,
            "output_centre": [PRIOR] * len(slopes),
            "output_scale": 1.0,
        }
    )
    weights = np.outer(slopes, [1, 0, 0, 0, 0]).astype(np.float32)
    return preprocessing, {"0.weight": weights, "0.bias": np.zeros(len(slopes), np.float32)}


def task_of(kind, trained_at=(), validation=0.2, **keys):
    preprocessing, tensors = model_of(kind)
    trained = {
        "preprocessing": preprocessing.model_dump(mode="json", exclude_none=True),
        "weights": Trained.encoded(preprocessing, tensors),
        "dataset": "clinic",
        "sites": [*trained_at],
        "validation": validation,
    }
    return {"kind": "evaluate", "model": "known-1", "trained": trained, **keys}


def as_toml(kind, **keys):
    def written(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {written(it)}" for key, it in value.items()) + "}"
        return f"[{', '.join(map(written, value))}]" if type(value) is list else json.dumps(value)

    return "\n".join(f"{key} = {written(it)}" for key, it in task_of(kind, **keys).items())


def job_of(task, sites="abc", **privacy):
    raw = {"name": "n", "dataset": "clinic", "task": task, "privacy": privacy}
    return Job.model_validate(raw | {"sites": sites and [*sites]})


def study_of(task, sites="abc", **privacy):
    return Study.parse("job", Submission.build(job_of(task, sites, **privacy), None).package)


def rows_of(kind, count, random, each=0, spread=1.3):
    """The outcome has 0.8 times the model's slope. With `each`, a person has so many equal rows."""
    marker = random.normal(0, spread, count).astype(np.float32).astype(float)
    signal = 0.8 * marker + PRIOR + 0.2
    target = {
        "binary": lambda: signal + random.logistic(size=count) > 0,
        "multiclass": lambda: np.digitize(marker + random.logistic(size=count), [-1, 1]),
        "number": lambda: signal + random.standard_t(6, count),
    }[kind]()
    values = np.column_stack([marker, random.choice([0, 1, np.nan], count, p=[0.5, 0.45, 0.05])])
    at = np.repeat(np.arange(count), each or 1)
    return Rows(
        values[at],
        1.0 * target[at],
        at if each else None,
        unknown=np.zeros((len(at), 3), bool),
        person_ids=[*map(str, range(count))] if each else (),
        contents=random.integers(2**63, size=len(at), dtype=np.uint64),
    )


def expected_of(kind, marker, target, thresholds=(0.5,)):
    """The model's figures on some rows, by scikit-learn and statsmodels."""
    score, found = marker + PRIOR, {"count": len(target)}
    if kind == "multiclass":
        shares = softmax(np.outer(marker, [-1, 0, 1]), axis=1)
        accuracy = metrics.accuracy_score(target, shares.argmax(axis=1))
        return found | {"accuracy": accuracy, "loss": metrics.log_loss(target, shares)}
    if kind == "number":
        return found | {
            "rmse": metrics.root_mean_squared_error(target, score),
            "mae": metrics.mean_absolute_error(target, score),
            "bias": np.mean(score - target),
            "calibration_slope": sm.OLS(target, sm.add_constant(score)).fit().params[1],
        }
    risk, level = expit(score), sm.GLM(target, score * 0 + 1, sm.families.Binomial(), score)
    for cut in thresholds:
        flagged = risk >= cut
        precision, recall, *_ = metrics.precision_recall_fscore_support(target, flagged)
        names = (f"{it} at {cut}" for it in ("specificity", "sensitivity", "npv", "precision"))
        found |= zip(names, [*recall, *precision], strict=True)
    return found | {
        "prevalence": target.mean(),
        "auc": metrics.roc_auc_score(target, score),
        "loss": metrics.log_loss(target, risk),
        "brier": metrics.brier_score_loss(target, risk),
        "accuracy": metrics.accuracy_score(target, score > 0),
        "average_precision": metrics.average_precision_score(target, score),
        "calibration_slope": sm.Logit(target, sm.add_constant(score)).fit(disp=0).params[1],
        "calibration_intercept": level.fit().params[0],
        "observed_over_expected": target.sum() / risk.sum(),
    }


def evaluated(study, tables, random):
    """The results, and the rows of evaluation.csv by group and metric."""
    results = run_in_memory(study, tables, random)
    return results, figures_in(results.files["evaluation.csv"].decode())


def figures_in(text):
    found = {}
    for row in csv.DictReader(io.StringIO(text)):
        name = row["metric"] + (f" at {row['threshold']}" if row["threshold"] else "")
        numbers = {key: float(row[key]) if row[key] else None for key in ("value", "low", "high")}
        found.setdefault(row["group"], {})[name] = numbers | {"note": row["note"]}
    return found
