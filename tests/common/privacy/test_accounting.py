"""Our accountant and calibration, against published values and Opacus."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent

from blindsum_common.algorithms.training.queries import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    STATISTICS,
    TRAINING,
    evaluation_rounds,
)
from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import InputError
from blindsum_common.job.cost import calibration_of
from blindsum_common.privacy.accounting import (
    ORDERS,
    Gaussian,
    best_epsilon,
    epsilon,
    least_noise,
    max_rdp,
)
from blindsum_common.privacy.calibration import local_training
from support.in_memory_sum import NO_PRIVACY, PYTHON, TABLE, make_job
from support.sweeps import slow_except

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")


@pytest.mark.parametrize(
    ("rate", "expected", "digits"), [(0.0231, 3.00, 2), (0.01, 1.32, 2), (1.0, 302.8, 1)]
)
def test_the_check_values(rate, expected, digits):
    assert round(best_epsilon(Gaussian(1.1, rate, 500), 1e-5), digits) == expected


@pytest.mark.parametrize("sigma", [0.8, 1.1, 3.0])
@pytest.mark.parametrize(("rate", "steps"), [(0.001, 10_000), (0.02, 500), (0.1, 300), (1.0, 30)])
def test_epsilon_agrees_with_opacus(sigma, rate, steps):
    theirs = RDPAccountant()
    theirs.history = [(sigma, rate, steps)]
    expected = theirs.get_epsilon(1e-5, alphas=list(ORDERS))
    # At fractional orders dp-accounting bounds the series from above, and Opacus sums it.
    slack = 1.01 if expected < 10 else 1.05
    assert expected - 1e-8 <= best_epsilon(Gaussian(sigma, rate, steps), 1e-5) <= expected * slack


@pytest.mark.parametrize(
    ("sigma", "rate", "order"), list(itertools.product([0.5, 2, 30], [0.01, 0.5], [1.1, 4.5, 20]))
)
def test_no_divergence_is_below_the_integral_that_defines_it(sigma, rate, order):
    x, width = np.linspace(-15 * sigma, order + 15 * sigma, 20_001, retstep=True)
    density = -(x**2) / (2 * sigma**2) - math.log(sigma * math.sqrt(2 * math.pi) / width)
    ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + (2 * x - 1) / (2 * sigma**2))
    # For a unit added, and for one removed.
    exact = max(np.logaddexp.reduce(density + power * ratio) for power in (order, 1 - order))
    assert Gaussian(sigma, rate).divergence(order) >= exact / (order - 1) * (1 - 1e-9) - 1e-12


def test_an_accountant_that_gives_nan_does_not_make_a_release_free(monkeypatch):
    broken = SimpleNamespace(compose=lambda event: None, rdp=[math.nan, math.nan])
    monkeypatch.setattr("dp_accounting.rdp.RdpAccountant", lambda orders: broken)
    assert Gaussian(1.2345, 0.1).divergence(2.5) == 2.5 / (2 * 1.2345**2)


def test_the_least_noise_fits_and_less_does_not():
    budget = max_rdp(3.0, 7.5, 1e-5)
    assert 3.0 - 1e-8 < epsilon(budget, 7.5, 1e-5) <= 3.0
    sigma = least_noise(budget, 7.5, 0.1, 300)
    assert Gaussian(sigma, 0.1, 300).divergence(7.5) <= budget
    assert Gaussian(sigma * 0.9999, 0.1, 300).divergence(7.5) > budget


@pytest.mark.parametrize("divergence", [1e-30, 0.0, -1.0, math.nan])
def test_a_budget_that_no_noise_can_meet_is_refused(divergence):
    with pytest.raises(InputError, match=r"privacy\.epsilon"):
        least_noise(divergence, 2.0)


def planned(job, declared):
    """Every release of a job: those over the training units, and those over the validation ones."""
    calibration = calibration_of(job)
    noise, by_site = calibration.noise, job.privacy.unit == "site"
    rounds = math.ceil(round(job.training.rounds * job.training.participation, 6))
    rounds += job.spare_rounds
    if by_site:
        training = [Gaussian(noise[TRAINING], 1.0, rounds)]
    elif job.training.algorithm == "fedsgd":
        training = [Gaussian(noise[TRAINING], job.privacy.sample_rate, rounds)]
    else:
        local = local_training(job, calibration, declared)
        training = [Gaussian(local.sigma, local.rate, local.steps * rounds)]
    if not by_site:
        training.append(Gaussian(calibration.count_noise))
    if job.task.kind == "table":
        training += [Gaussian(noise[name]) for name in (STATISTICS, HISTOGRAMS, DISTANCES)]
    interim = evaluation_rounds(job, compressor_for(job))
    validation = [Gaussian(noise[EVALUATION]) for _ in interim]
    if job.training.validation:
        validation.append(Gaussian(noise[FINAL_EVALUATION]))
    return [training + validation] if by_site else [training, validation]


def by_opacus(releases, orders, delta, sensitivity=1):
    divergences = sum(
        compute_rdp(q=r.rate, noise_multiplier=r.sigma / sensitivity, steps=r.steps, orders=orders)
        for r in releases
    )
    return get_privacy_spent(orders=orders, rdp=divergences, delta=delta)[0]


UNITS = [{"unit": "record"}, {"unit": "person", "person": "id"}, {"unit": "site"}]
BUDGETS = [{}, {"epsilon": 0.5, "delta": 1e-9}, {"epsilon": 8.0}, {"noise_multiplier": 1.1}]
SCHEDULES = [
    {},
    {"validation": 0, "participation": 0.33},
    {"rounds": 1},
    {"algorithm": "fedavg"},
    {"algorithm": "fedavg", "local_epochs": 2.5, "evaluate_every": 1, "participation": 0.5},
    {"algorithm": "fedprox", "local_steps": 7, "validation": 0.5},
]
JOBS = [
    *((u | b, s, TABLE) for u, b, s in itertools.product(UNITS, BUDGETS, SCHEDULES)),
    *((u, s, PYTHON) for u, s in itertools.product(UNITS, SCHEDULES)),
    ({"epsilon": 0.05, "delta": 1e-15}, {}, TABLE),
    ({"epsilon": 0.05, "delta": 0.01}, {"rounds": 100_000}, TABLE),
    ({"epsilon": 10_000.0}, {}, TABLE),
    ({"sample_rate": 1.0}, {}, TABLE),
    ({"sample_rate": 1e-6}, {}, TABLE),
    ({"sample_rate": 0.02}, {"algorithm": "fedavg"}, TABLE),
    ({}, {"algorithm": "fedavg", "batch_size": 2}, TABLE),
    ({"noise_multiplier": 0.01}, {}, TABLE),
    ({"noise_multiplier": 1e4, "sample_rate": 1e-6}, {}, TABLE),
    ({"noise_multiplier": 1e4}, {"rounds": 1}, TABLE),
]


@pytest.mark.parametrize(("privacy", "training", "task"), slow_except(JOBS, *JOBS[::4]))
def test_all_that_a_job_releases_stays_within_its_epsilon(privacy, training, task):
    job = make_job(privacy=privacy, training=training, task=task)
    calibration, delta = calibration_of(job), job.privacy.delta
    order = calibration.order
    assert calibration.epsilon == (job.privacy.epsilon or calibration.epsilon) > 0
    assert epsilon(calibration.rdp_budget, order, delta) <= calibration.epsilon
    assert calibration.main_epsilon <= calibration.epsilon

    for declared in (1, 30, 100_000) if job.noises_locally else (100,):
        parts = [part for part in planned(job, declared) if part]
        for part in parts:
            assert sum(release.divergence(order) for release in part) <= calibration.rdp_budget
            assert by_opacus(part, [order], delta) <= calibration.epsilon
        if job.privacy.unit == "site":
            # One record can turn the site's whole update round.
            for_a_record = by_opacus(parts[0], ORDERS, delta, sensitivity=2)
            assert for_a_record <= calibration.ledger_epsilon <= for_a_record * 1.01
        else:
            assert calibration.ledger_epsilon == calibration.epsilon


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("training", SCHEDULES)
def test_little_of_the_budget_is_wasted(unit, training):
    job = make_job(privacy=unit, training=training)
    part = planned(job, 1000)[0]
    assert by_opacus(part, ORDERS, 1e-5) > 0.95 * job.privacy.epsilon


def test_charging_round_by_round_reaches_the_last_round_and_no_further():
    job = make_job(privacy={"noise_multiplier": 1.1, "unit": "site"}, task=PYTHON)
    calibration = calibration_of(job)
    order, spent = calibration.order, 0.0
    for release in planned(job, 0)[0]:
        for _ in range(release.steps):
            spent += Gaussian(release.sigma, release.rate).divergence(order)
    assert spent <= calibration.rdp_budget < spent + Gaussian(1.1).divergence(order)


def test_local_steps_follow_the_declared_size():
    job = make_job(training={"algorithm": "fedavg", "batch_size": 2})
    small, large = (local_training(job, calibration_of(job), units) for units in (30, 100_000))
    assert (small.rate, small.steps) == (2 / 30, 15)
    assert (large.rate, large.steps) == (2 / 100_000, 50_000)
    assert large.sigma < small.sigma


def test_a_job_without_privacy_has_no_calibration():
    with pytest.raises(ValueError, match="no differential privacy"):
        calibration_of(make_job(privacy=NO_PRIVACY))
