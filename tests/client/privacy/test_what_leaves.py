"""All that the coordinator receives, and the noise in what it opens."""

import math

import numpy as np
import pytest
from opacus.accountants import RDPAccountant
from scipy import stats

from blindsum_client.privacy.gate import Gate
from blindsum_common.algorithms.training import algorithm as training_algorithm
from blindsum_common.algorithms.training.queries import EVALUATION, FINAL_EVALUATION, TRAINING
from support.in_process import Federation
from support.studies import table_study, vector_study

WIDTH = 20_000
NO_DP = {"privacy.unit": "none"}


def uniformity(data):
    """The least p-value over the four bytes of an integer, each taken alone."""
    lanes = np.frombuffer(data, np.uint8).reshape(-1, 4).T
    return min(stats.chisquare(np.bincount(lane, minlength=256)).pvalue for lane in lanes)


@pytest.mark.parametrize("overrides", [{}, pytest.param(NO_DP, marks=pytest.mark.slow)])
def test_uploads_are_uniform_and_nothing_else_carries_data(tmp_path, overrides):
    rows = {name: np.full((5, WIDTH), 0.001) for name in "abc"}
    federation = Federation(*vector_study(tmp_path, rows), overrides | {"training.rounds": 3})
    assert federation.run().state == "finished"

    for site, frames in federation.received.items():
        uploads = [np.frombuffer(data, "<u4") for data in federation.uploads(site).values()]
        assert len(uploads) == 3
        # A mask that served twice would show in a difference.
        for integers in [*uploads, uploads[1] - uploads[0], uploads[2] - uploads[1]]:
            assert uniformity(integers.tobytes()) > 1e-7
        others = [frame for frame in frames if not frame.contribution.HasField("upload")]
        kinds = {f.contribution.WhichOneof("step") or f.WhichOneof("body") for f in others}
        of_the_site = {"hello", "catalogue", "confirmed", "ledger"}
        assert kinds == of_the_site | {"status", "keys", "shares", "opening"}
        assert {len(frame.ledger.spending) for frame in others} == {0, 12 + 2048 + 16}
        assert max(frame.ByteSize() - len(frame.ledger.spending) for frame in others) < 400
        assert not any(str(tmp_path).encode() in frame.SerializeToString() for frame in frames)


def test_the_same_measure_finds_unmasked_uploads_out(tmp_path):
    rows = {name: np.full((5, WIDTH), 0.001) for name in "abc"}
    federation = Federation(*vector_study(tmp_path, rows), {"aggregation.protocol": "none"})
    federation.run()
    assert uniformity(*federation.uploads("a").values()) < 1e-100


def test_two_neighbouring_tables_differ_in_no_message_but_the_hidden_ones(tmp_path):
    job, sites = table_study(tmp_path)

    def statuses():
        federation = Federation(job, sites)
        federation.run()
        return [frame.status for frame in federation.received["a"] if frame.HasField("status")]

    before = statuses()
    with sites["a"].open("a") as file:
        file.write('someone,1e308,"Jane Doe",\x00,ill\n')
    assert len(before) > 5
    assert statuses() == before


@pytest.mark.parametrize(
    ("sites", "overrides", "factor"),
    [
        (3, {}, math.sqrt(3 / (3 - 1))),
        pytest.param(7, {}, math.sqrt(7 / (5 - 1)), marks=pytest.mark.slow),
        pytest.param(7, {"privacy.colluders": 2}, math.sqrt(7 / (5 - 2)), marks=pytest.mark.slow),
        pytest.param(
            7, {"aggregation.min_sites": 7}, math.sqrt(7 / (7 - 1)), marks=pytest.mark.slow
        ),
        pytest.param(4, {"privacy.noise_mode": "full"}, math.sqrt(4), marks=pytest.mark.slow),
        pytest.param(4, {"aggregation.protocol": "none"}, math.sqrt(4), marks=pytest.mark.slow),
        (4, {"privacy.unit": "site"}, math.sqrt(4 / (3 - 1))),
        pytest.param(
            4,
            {"privacy.unit": "site", "privacy.noise_mode": "full"},
            math.sqrt(4),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_noise_in_an_opened_total_follows_the_formula(
    tmp_path, monkeypatch, sites, overrides, factor
):
    totals, server_update = [], training_algorithm.server_update

    def spy(compressor, state, step, aggregate):
        # A total lies on a grid, so it is spread over its cells to compare it with a density.
        segment = aggregate.totals[0].plan.segments[0]
        dither = np.random.default_rng().uniform(-0.5, 0.5, segment.length) * segment.step
        totals.append(aggregate[segment.name].values + dither)
        return server_update(compressor, state, step, aggregate)

    monkeypatch.setattr(training_algorithm, "server_update", spy)
    rows = {f"s{index}": np.zeros((3, WIDTH)) for index in range(sites)}
    noise = {"privacy.noise_multiplier": 1.7, "privacy.clip": 0.5, "training.rounds": 2}
    Federation(*vector_study(tmp_path, rows), noise | overrides).run()

    assert len(totals) == 2
    for total in totals:
        assert total.std() == pytest.approx(1.7 * 0.5 * factor, rel=0.03)
        assert stats.kstest(total / total.std(), "norm").pvalue > 1e-7
    assert abs(np.corrcoef(*totals)[0, 1]) < 0.04


def test_the_same_seed_gives_other_noise(tmp_path):
    study = vector_study(tmp_path, {name: np.zeros((3, WIDTH)) for name in "abc"})
    first, second = Federation(*study), Federation(*study)
    first.run(), second.run()
    assert abs(np.corrcoef(first.model["weight"], second.model["weight"])[0, 1]) < 0.04


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        ({"privacy.unit": "site"}, 0.5 / 3),
        (NO_DP, 0.5 / 3),
        ({"privacy.sample_rate": 1.0}, 4 * 0.5 / 12),
    ],
)
def test_a_huge_contribution_is_clipped(tmp_path, overrides, length):
    rows = {"a": np.full((4, 2), 1e6), "b": np.zeros((4, 2)), "c": np.zeros((4, 2))}
    quiet = {"privacy.noise_multiplier": 0.01, "privacy.clip": 0.5}
    federation = Federation(*vector_study(tmp_path, rows), quiet | overrides)
    federation.run()
    assert np.linalg.norm(federation.model["weight"]) == pytest.approx(length, abs=0.015)


@pytest.mark.parametrize("algorithm", ["fedsgd", pytest.param("fedavg", marks=pytest.mark.slow)])
def test_the_reported_epsilon_covers_what_was_sent_by_opacus(tmp_path, monkeypatch, algorithm):
    """Opacus composes the releases as they were really made, not as they were planned."""
    released, release = [], Gate.release

    def spy(gate, plan, vector):
        if gate._site == "a":
            sigmas = plan.noise_multipliers or [0.0]
            released.extend(zip(gate.admit(plan), sigmas, strict=True))
            count_noise.append(gate._calibration.count_noise)
        return release(gate, plan, vector)

    count_noise = []
    monkeypatch.setattr(Gate, "release", spy)
    overrides = {"training.rounds": 20, "training.algorithm": algorithm}
    summary = Federation(*table_study(tmp_path), overrides).run()

    training, validation = RDPAccountant(), RDPAccountant()
    training.step(noise_multiplier=count_noise[0], sample_rate=1.0)
    for request, sigma in released:
        if local := request.local_noise:
            training.history.append((local.sigma, local.rate, local.steps))
        else:
            part = validation if request.query in (EVALUATION, FINAL_EVALUATION) else training
            rate = 0.1 if request.query == TRAINING else 1.0
            part.step(noise_multiplier=sigma, sample_rate=rate)
    independent = max(part.get_epsilon(1e-5) for part in (training, validation))
    assert summary.rounds == 20
    assert independent <= summary.epsilon + 1e-6 <= 3.0 + 1e-6
    # The rest of the budget was held for two spare rounds.
    request, sigma = next(it for it in released if it[0].query == TRAINING)
    local = request.local_noise
    training.history += [(local.sigma, local.rate, local.steps) if local else (sigma, 0.1, 1)] * 2
    assert training.get_epsilon(1e-5) == pytest.approx(3.0, abs=0.03)
