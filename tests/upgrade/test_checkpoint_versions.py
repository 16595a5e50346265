"""Checkpoints of other versions. The archive's jobs are private, so theirs have no ranges."""

import json

import numpy as np
import pytest
import safetensors.numpy

from blindsum_common.algorithms.training import queries
from blindsum_common.algorithms.training.state import TrainingState
from blindsum_common.errors import BlindsumError
from blindsum_common.results.summary import Summary
from blindsum_server.aggregation.history import SumHistory
from blindsum_server.storage.checkpoint import Checkpoint
from support.in_memory_sum import make_study

WEIGHTS = np.arange(8, dtype=np.float32)
STUDY = make_study(weights=len(WEIGHTS))


def loaded(folder, metadata):
    arrays = {"model": WEIGHTS.view(np.uint8)}
    safetensors.numpy.save_file(arrays, folder / "round-3.safetensors", metadata)
    return Checkpoint.read(folder / "round-3.safetensors")


def test_version_1_keeps_its_ranges_rounds_done_and_last_sum_number(tmp_path):
    progress = {
        "version": 1,
        "round": 3,
        "last_number": 7,
        "clip": 0.5,
        "ranges": {"1": [1.0], "2": [2.0, 0.25], "3": [3.0], "4": [4.0], "5": [5.0], "6": [6.0]},
        "expected_norm": 1.5,
        "rounds_done": {"a": 3, "b": 2},
        "contributions": {"a": {"score": 0.75, "rounds": 3, "low_rounds": 1}},
    }
    checkpoint = loaded(tmp_path, {"progress": json.dumps(progress)})
    checkpoint.write(tmp_path / "again")
    for snapshot, history, *_ in checkpoint, Checkpoint.read(tmp_path / "again"):
        assert SumHistory.model_validate_json(history) == SumHistory(
            last_number=7,
            ranges={
                queries.STATISTICS: [1],
                queries.TRAINING: [2, 0.25],
                queries.EVALUATION: [3],
                queries.FINAL_EVALUATION: [4],
                queries.HISTOGRAMS: [5],
                queries.DISTANCES: [6],
            },
            expected_norm=1.5,
            rounds_done={"a": 3, "b": 2},
        )
        state = TrainingState.from_snapshot(snapshot, STUDY.manifest)
        assert (state.progress.round, state.progress.clip) == (3, 0.5)
        assert state.progress.contributions["a"].model_dump() == progress["contributions"]["a"]
        assert np.array_equal(state.model.weights, WEIGHTS)


@pytest.mark.parametrize(("best", "kept"), [(2, 2), (3, 3), (4, None)])
def test_going_back_to_version_1_keeps_only_an_earlier_best_model(tmp_path, best, kept):
    checkpoint = loaded(tmp_path, {"progress": json.dumps({"round": 3, "ranges": {}})})
    terms = dict.fromkeys(["id", "name", "submitter", "submitted", "algorithm"], "")
    terms |= {"protocol": "masking", "unit": "none", "rounds_planned": 9, "epsilon": None}
    scores = {"metrics": {"loss": 1.0}, "metrics_round": 4, "best_round": best}
    summary = checkpoint.summary(Summary(**terms, **scores, delta=None, rounds=4), 3)
    assert (summary.rounds, summary.metrics, summary.kept_round) == (3, {}, kept)


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(BlindsumError, match="newer Blindsum"):
        loaded(tmp_path, {"version": "3", "state": "{}", "history": "{}"})
