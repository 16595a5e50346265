"""An earlier checkpoint is preferred only on a difference beyond its error."""

import numpy as np

from blindsum_common.algorithms.training.selection import with_score
from blindsum_common.algorithms.training.state import Progress
from blindsum_common.metrics import Estimate
from blindsum_common.results.summary import BEST_FILE, MODEL_FILE
from support.in_process import Federation
from support.studies import table_study


def ends_clearly_worse(losses, noises):
    progress = Progress()
    for loss, noise in zip(losses, noises, strict=True):
        estimate = Estimate(loss, noise=noise, sampling=0.002)
        progress, _ = with_score(progress, estimate, higher_is_better=False)
    return progress.evaluations_since_best


def test_noise_alone_seldom_makes_an_earlier_model_the_best():
    random, noises = np.random.default_rng(0), [0.03] * 4 + [0.01]
    wrong = [ends_clearly_worse(random.normal(0.5, noises), noises) > 0 for _ in range(2000)]
    assert np.mean(wrong) < 0.04


def test_only_a_run_of_clearly_worse_scores_counts():
    assert ends_clearly_worse([0.5, 0.4, 0.5, 0.6], [0.01] * 4) == 2
    assert ends_clearly_worse([0.5, 0.4, 0.5, 0.41], [0.01] * 4) == 0


def test_the_best_model_of_a_job_that_got_no_worse_is_its_last(tmp_path):
    settings = {"training.rounds": 12, "training.evaluate_every": 1, "privacy.unit": "none"}
    settings |= {"training.select": "accuracy", "training.patience": 2}
    federation = Federation(*table_study(tmp_path), settings)
    summary = federation.run()
    assert summary.peak_round < summary.best_round == summary.rounds == 12
    assert federation.files[BEST_FILE] == federation.files[MODEL_FILE]


def test_a_loss_that_is_withheld_for_being_clipped_still_counts_as_worse():
    progress, clipped = Progress(), Estimate(9.9, noise=0.1, withheld="outside its bounds")
    for estimate in Estimate(3.0, noise=0.1), clipped:
        progress, _ = with_score(progress, estimate, higher_is_better=False)
    assert progress.evaluations_since_best == 1
