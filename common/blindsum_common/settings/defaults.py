"""The defaults of a job file that depend on its other settings."""

from typing import Any

from blindsum_common.settings.toml import fold


def task_kind(task: object) -> str:
    """The kind of a `[task]` table, whether or not it has been validated."""
    if not isinstance(task, dict):
        return str(getattr(task, "kind", "table"))
    return str(fold(task.get("kind", "table")))


def with_defaults(raw: dict[str, Any]) -> dict[str, Any]:
    """Fill in the defaults. A file that is not shaped like a job is left for validation."""
    task, training, privacy = (raw.get(key, {}) for key in ("task", "training", "privacy"))
    if not (isinstance(training, dict) and isinstance(privacy, dict)):
        return raw
    task = task if isinstance(task, dict) else {}
    compression = raw.get("compression")
    method = fold(compression.get("method")) if isinstance(compression, dict) else None
    training = _training_defaults(task, training, method) | training
    if fold(raw.get("assess")) == "only":
        training |= {"validation": 0, "patience": None}
    aggregation, sites = raw.get("aggregation", {}), raw.get("sites")
    fewer_will_do = isinstance(aggregation, dict) and "min_sites" in aggregation
    if isinstance(aggregation, dict) and isinstance(sites, list) and len(sites) == 2:
        raw = raw | {"aggregation": {"min_sites": 2} | aggregation}
    return (
        {"all_sites": bool(sites) and not fewer_will_do}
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
    table = task_kind(task) == "table"
    if optimizer not in ("adam", "yogi"):
        rate = 1.0 if local else 0.1
        if compression == "sign":  # Each weight moves this far in each round.
            rate = 0.001
        elif compression == "submodel":  # Each round leaves most weights out.
            rate *= 2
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
