"""Reading a job file, with overrides from the command line."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.secagg.quantization import VOTES
from blindsum_common.settings.compression import Compression
from blindsum_common.settings.toml import parse_toml, read_toml, validate
from blindsum_common.settings.training import Training

# Setting one of a pair from the command line replaces the other in the file.
_ALTERNATIVES = (
    {"privacy.epsilon", "privacy.noise_multiplier"},
    {"training.local_epochs", "training.local_steps"},
)


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """Turn `--set` arguments, a dotted key and a TOML value or bare word each, into a mapping."""
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {setting!r} should read KEY=VALUE, as in training.rounds=50.")
        if setting != setting.encode(errors="replace").decode():
            raise InputError(f"--set {setting!r} is not UTF-8. Put the setting in the job file.")
        try:
            overrides[key.strip()] = parse_toml(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key.strip()] = text.strip()
        except (ValueError, RecursionError):
            raise InputError(
                f"--set {key.strip()}: the value is too long a number, or nested too deeply."
            ) from None
    return overrides


def load_job(path: Path, overrides: Mapping[str, Any] | None = None) -> Job:
    return validate(Job, read_job(path, overrides), path)


def read_job(
    job: Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The keys of a job file, or a copy of a dict of them, with the overrides applied."""
    raw: dict[str, Any] = _as_toml(job) if isinstance(job, Mapping) else read_toml(job)
    overrides = _as_toml(overrides or {})
    for key, value in overrides.items():
        *tables, last = key.split(".")
        table = raw
        for name in tables:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"Cannot set {key}: {name} is a value, not a table.")
        table[last] = value
        for pair in _ALTERNATIVES:
            if key in pair:
                for other in pair - overrides.keys():
                    table.pop(other.partition(".")[2], None)
    return raw


def _as_toml(value: Any) -> Any:
    """Copy a caller's value in the types that a TOML file would give."""
    if isinstance(value, Mapping):
        return {str(key): _as_toml(it) for key, it in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [*map(_as_toml, value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def idle_settings(job: Job) -> list[str]:
    """A warning for each key that the file sets and this job has no use for."""
    training, privacy = job.training, job.privacy
    algorithm, unit = f"with {training.algorithm}", f'with privacy.unit = "{privacy.unit}"'
    local_keys = "local_epochs local_steps learning_rate keep_optimizer_state"
    sampled = privacy.per_example and privacy.sample_rate is not None
    # A Python task's batch size also bounds how much is computed at once.
    table = job.task.executor == "tabular"
    compressor = compressor_for(job)
    by_method = f'with compression.method = "{job.compression.method}"'
    other_methods = Compression.model_fields.keys() - {"method", *compressor.settings}
    unused = "patience select evaluate_every server_optimizer server_learning_rate average"
    if not job.task.has_model:
        plain = Job.model_validate(job.model_dump(include={"name", "dataset", "task"}))
        keys = [("training", key) for key in Training.model_fields if key != "timeout"]
        keys += [("privacy", key) for key in ("clip", "sample_rate") if privacy.enabled]
        return [
            f"{section}.{key} has no effect in a job that trains nothing."
            for section, key in keys
            if getattr(getattr(job, section), key) != getattr(getattr(plain, section), key)
        ]
    if job.vertical:
        names = {*unused.split(), *local_keys.split(), "mu"} - {"learning_rate"}
        usual = Job.model_validate(job.model_dump(include={"name", "dataset", "task"})).training
        idle = sorted(key for key in names if getattr(training, key) != getattr(usual, key))
        return [f"training.{key} has no effect in a vertical job." for key in idle]
    rules = [
        ("training", local_keys, not training.is_local, algorithm),
        ("training", "mu", training.algorithm != "fedprox", algorithm),
        ("training", "local_epochs", training.local_steps is not None, "beside local_steps"),
        ("training", "batch_size", table and not training.is_local, algorithm),
        ("training", "batch_size", table and sampled, "beside privacy.sample_rate"),
        ("training", "server_momentum", training.server_optimizer == "sgd", "with sgd"),
        ("training", "evaluate_every select", not training.validation, "without validation"),
        ("privacy", "epsilon noise_multiplier delta noise_mode", not privacy.enabled, unit),
        ("privacy", "clip_quantile", not privacy.enabled, unit),
        ("privacy", "sample_rate", not privacy.per_example, unit),
        ("privacy", "person", privacy.unit != "person", unit),
        ("privacy", "rows_per_person", privacy.unit != "person", unit),
        ("privacy", "rows_per_person", not table, "outside a table job"),
        ("training", "timeout", training.timeout < job.timeout, f"below {job.timeout:g} under DP"),
        ("aggregation", "tolerate", not job.aggregation.grouped, "without a rule or groups"),
        ("aggregation", "max_weight", privacy.enabled and not job.noises_locally, unit),
        ("aggregation", "max_weight", compressor.packing == VOTES, by_method),
        ("compression", " ".join(other_methods), True, by_method),
    ]
    whys = {
        f"{section}.{key}": why
        for section, listed, applies, why in reversed(rules)
        for key in listed.split()
        if applies and key in getattr(job, section).model_fields_set
    }
    return [f"{key} has no effect {why}." for key, why in sorted(whys.items())]
