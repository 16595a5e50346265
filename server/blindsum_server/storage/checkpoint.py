"""All that a job needs in order to go on from an opened sum, as one safetensors file."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from blindsum_common.algorithms.base import Snapshot
from blindsum_common.errors import BlindsumError
from blindsum_common.results.summary import Scores, Summary

_VERSION = "2"
# Version 1 has one JSON object for both parts of a checkpoint, and numbers the queries from 1.
_VERSION_1_QUERIES = (
    "statistics",
    "training",
    "evaluation",
    "final evaluation",
    "histograms",
    "distances",
)
# The fields of a summary that describe the algorithm's state, and go back when that does.
_SCORE_FIELDS = {*Scores.model_fields, "metrics_round"}
_FINDING_FIELDS = _SCORE_FIELDS | {
    "best_round",
    "peak_round",
    "noise_multiplier",
    "contributions",
    "suspended",
    "assessment",
    "headlines",
    "figures",
}


class Checkpoint(NamedTuple):
    """An algorithm's state, and as JSON what the coordinator keeps beside it."""

    snapshot: Snapshot
    history: str = "{}"  # What it has learnt from the job's sums.
    open_round: str = "{}"  # What the sums of an unfinished round have reported.
    findings: str = ""  # From `findings_of`.

    def write(self, path: Path) -> None:
        metadata = {
            "version": _VERSION,
            "state": self.snapshot.fields,
            "history": self.history,
            "open_round": self.open_round,
            "findings": self.findings,
        }
        # safetensors writes an array's memory as it lies.
        arrays = {name: np.asarray(it, order="C") for name, it in self.snapshot.arrays.items()}
        safetensors.numpy.save_file(arrays, path, metadata)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        with safe_open(path, "numpy") as file:
            metadata = _migrated(file.metadata(), path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return cls(
            Snapshot(arrays, metadata["state"]),
            metadata["history"],
            metadata.get("open_round", "{}"),
            metadata.get("findings", ""),
        )

    def summary(self, latest: Summary, rounds: int) -> Summary:
        """A job's summary with the findings of this checkpoint, and all that was spent since.

        Version 1 kept no findings, so going back to one drops the scores of later models.
        """
        fields = latest.model_dump() | {"rounds": rounds}
        if self.findings:
            return Summary.model_validate(fields | json.loads(self.findings))
        if (latest.metrics_round or 0) > rounds:
            fields = {key: fields[key] for key in fields.keys() - _SCORE_FIELDS}
        if (latest.kept_round or 0) > rounds:
            fields |= {"best_round": None, "peak_round": None}
        elif latest.best_round:
            fields["best_round"] = min(latest.best_round, rounds)
        return Summary.model_validate(fields)


def findings_of(summary: Summary) -> str:
    """The part of a summary that a checkpoint keeps, as JSON."""
    return summary.model_dump_json(include=_FINDING_FIELDS)


def _migrated(metadata: dict[str, str], path: Path) -> dict[str, str]:
    if "progress" in metadata:
        history = json.loads(metadata["progress"])
        ranges = history["ranges"].items()
        history["ranges"] = {_VERSION_1_QUERIES[int(kind) - 1]: it for kind, it in ranges}
        return {"state": metadata["progress"], "history": json.dumps(history)}
    if metadata.get("version") != _VERSION:
        raise BlindsumError(f"A newer Blindsum wrote the checkpoint {path.name}. Upgrade this one.")
    return metadata
