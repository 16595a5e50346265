"""The defaults of a job file that depend on its other settings."""

from typing import Any

from blindsum_common.settings.toml import fold
from blindsum_common.tasks.vertical import vertical_defaults
from blindsum_common.tasks.yolo import yolo_defaults


def task_kind(task: object) -> str:
    if not isinstance(task, dict):
        return f"<{getattr(task, 'kind', 'table')}>"
    return f"<{fold(task.get('kind', 'table'))}>"


def with_defaults(raw: Any) -> Any:
    """What is not even shaped like a job is returned as it is, for validation to explain."""
    if not isinstance(raw, dict):
        return raw
    if isinstance(raw.get("task"), dict) and task_kind(raw["task"]) == "<vertical>":
        raw = vertical_defaults(raw)
    if task_kind(raw.get("task")) == "<yolo>":
        raw = yolo_defaults(raw)
    task, training, privacy = (raw.get(key, {}) for key in ("task", "training", "privacy"))
    if not (isinstance(training, dict) and isinstance(privacy, dict)):
        return raw
    task = task if isinstance(task, dict) else {}
    compression = raw.get("compression")
    method = fold(compression.get("method")) if isinstance(compression, dict) else None
    training = _training_defaults(task, training, method) | training
    if fold(raw.get("assess")) == "only":
        training |= {"validation": 0, "patience": None}
    aggregation = raw.get("aggregation")
    fewer_will_do = isinstance(aggregation, dict) and "min_sites" in aggregation
    return (
        {"all_sites": bool(raw.get("sites")) and not fewer_will_do}
        | raw
        | {
            "training": training,
            "privacy": _privacy_defaults(training, privacy) | privacy,
        }
    )


def _training_defaults(
    task: dict[str, Any], given: dict[str, Any], compression: object
) -> dict[str, Any]:
    distills = compression == "distill"
    algorithm = fold(given.get("algorithm", "fedavg" if distills else "fedsgd"))
    local = algorithm in ("fedavg", "fedprox")
    optimizer = fold(given.get("server_optimizer", "sgd" if local else "adam"))
    table = task_kind(task) == "<table>"
    if optimizer not in ("adam", "yogi"):
        rate = 1.0 if local else 0.1
        # Under `sign` each weight moves this far in each round. A submodel leaves most out.
        rate = 0.001 if compression == "sign" else rate * (1 + (compression == "submodel"))
    else:
        rate = 0.03 if table and fold(task.get("model")) != "mlp" else 0.01
    return {
        "algorithm": algorithm,
        "rounds": 5 if distills else 30 if local else 300,
        "server_optimizer": "sgd" if local else "adam",
        "server_learning_rate": rate,
        "average": 0.5 if table and not local else 0.0,
    }


def _privacy_defaults(training: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    unit = fold(given.get("unit", "person" if given.get("person") else "record"))
    defaults: dict[str, Any] = {"unit": unit}
    if unit == "none":
        return defaults
    by_noise = given.get("noise_multiplier") is not None
    defaults |= {"clip": 1.0} if by_noise else {"clip": 1.0, "epsilon": 3.0}
    local = fold(training["algorithm"]) != "fedsgd"
    if unit != "site" and (not local or (by_noise and training.get("batch_size") is None)):
        defaults["sample_rate"] = 0.1
    return defaults
