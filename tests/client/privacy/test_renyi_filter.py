"""What a lifetime budget holds, against dp-accounting's own composition."""

import dataclasses
import itertools
import random

import dp_accounting
import pytest

from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import Account, Budget, BudgetError, Cost, Dataset, now
from blindsum_common.privacy.calibration import local_training
from support.bookkeeping import Accepted, command, new_site, opened, shown, terms_of

CLINIC = Dataset("clinic", "clinic.csv", None, None, 10, 1e-4)


@pytest.fixture
def site(tmp_path):
    return new_site(tmp_path)


@pytest.fixture
def ledger(site):
    with opened(site) as ledger:
        ledger.add(CLINIC)
        yield ledger


def fill(ledger, terms, *, run=False):
    """Accept copies of a job until one is refused, and return how many were accepted."""
    for count in range(1000):
        try:
            job = Accepted(ledger, f"job-{count}", terms)
        except BudgetError:
            return count
        if run:
            job.run()
    raise AssertionError("no job was refused")


def composed(ledger, orders, sensitivity=None):
    """The audit log's releases in dp-accounting, for the unit that is worst off in every job."""
    events = {}
    for entry in ledger.audit.entries(event="release"):
        cost = entry["cost"]
        sigma = cost["noise_multiplier"] / (sensitivity or {}).get(entry["job"], 1)
        event = dp_accounting.GaussianDpEvent(sigma)
        if cost["sample_rate"] < 1:
            event = dp_accounting.PoissonSampledDpEvent(cost["sample_rate"], event)
        parts = events.setdefault(entry["job"], {})
        parts.setdefault(cost["part"], dp_accounting.rdp.RdpAccountant(orders))
        parts[cost["part"]].compose(event, cost["steps"])
    worst = [
        map(max, zip(*(it.rdp for it in job.values()), strict=True)) for job in events.values()
    ]
    return [*map(sum, zip(*worst, strict=True))]


def test_the_filter_agrees_with_dp_accounting_on_a_mixture_of_jobs(ledger):
    local = {"rounds": 3, "algorithm": "fedavg"}
    jobs = {
        "plain": terms_of(epsilon=3),
        "sampled": terms_of(noise_multiplier=1.1, sample_rate=0.02),
        "local": terms_of(training=local, epsilon=2),
        "by-site": terms_of(training=local, unit="site", epsilon=1),
        "stopped": terms_of(epsilon=4),
    }
    for name, terms in jobs.items():
        Accepted(ledger, name, terms).run(2 if name == "stopped" else None)
    budget = ledger.budget("clinic")
    divergence = composed(ledger, [budget.order], {"by-site": 2})
    assert budget.committed == pytest.approx(divergence[0], rel=1e-6)
    epsilon, _ = dp_accounting.rdp.compute_epsilon([budget.order], divergence, 1e-4)
    assert budget.epsilon_spent == pytest.approx(epsilon, rel=1e-6)


def test_a_full_ledger_is_within_its_budget_and_one_more_job_would_not_be(ledger):
    count = fill(ledger, terms_of(), run=True)
    orders = [1 + tenths / 10 for tenths in range(5, 60)]
    divergences = composed(ledger, orders)
    more = [it * (count + 1) / count for it in divergences]
    assert dp_accounting.rdp.compute_epsilon(orders, divergences, 1e-4)[0] <= 10
    assert dp_accounting.rdp.compute_epsilon(orders, more, 1e-4)[0] > 10


@pytest.mark.parametrize(("epsilon", "jobs"), [(3, 9), (1, 69)])
def test_a_budget_of_ten_holds_as_many_default_jobs_as_it_says(site, ledger, epsilon, jobs):
    assert shown(site, "clinic", "--epsilon", epsilon)["jobs_left"] == jobs
    assert fill(ledger, terms_of(training={}, epsilon=epsilon)) == jobs
    assert shown(site, "clinic", "--epsilon", epsilon)["jobs_left"] == 0
    assert 9.5 < ledger.budget("clinic").epsilon_spent <= 10


def test_client_budget_counts_down_the_jobs_that_fit(site, ledger):
    Accepted(ledger, "first", terms_of()).run()
    text = command("client", "budget", site.path)
    assert "epsilon 3 spent of 10" in text
    assert "room for 8 more jobs of epsilon 3" in text


def test_jobs_are_counted_at_a_delta_that_the_ledger_would_accept(site, ledger):
    ledger.add(dataclasses.replace(CLINIC, name="strict", delta=1e-7))
    with pytest.raises(BudgetError, match="delta"):
        Accepted(ledger, "default", terms_of("strict"))
    promised = shown(site, "strict")["jobs_left"]
    assert "at delta 1e-07 each" in command("client", "budget", site.path, "strict")
    assert fill(ledger, terms_of("strict", {}, epsilon=3, delta=1e-7)) == promised


def test_a_job_stopped_after_a_hundredth_keeps_only_that(ledger):
    job = Accepted(ledger, "stopped", terms_of())
    reserved = ledger.budget("clinic").committed
    job.run(rounds=0)  # The site's size takes a hundredth of the budget.
    assert ledger.budget("clinic").committed == pytest.approx(reserved / 100, rel=0.01)
    assert fill(ledger, terms_of()) == 9


def test_a_job_that_released_nothing_leaves_the_order_free(ledger):
    Accepted(ledger, "idle", terms_of())
    ledger.end("idle")
    budget = ledger.budget("clinic")
    assert (budget.order, budget.epsilon_spent, budget.epsilon_left) == (None, 0, 10)


def test_a_job_that_costs_more_than_it_reserved_takes_only_what_is_free(ledger):
    Accepted(ledger, "other", terms_of())
    Accepted(ledger, "steep", terms_of())
    own, free = ledger.account("steep").reserved, ledger.budget("clinic").capacity.divergence
    with pytest.raises(RefusalError, match="spent"):
        ledger.charge("steep", "training", Cost(0.01, own + free * 1.001))
    ledger.charge("steep", "training", Cost(0.01, own + free * 0.999))
    assert not ledger.affords(ledger.account("steep"), "training", Cost(0.01, own))
    assert ledger.affords(ledger.account("other"), "training", Cost(0.01, own))


def test_a_refusal_never_says_that_more_is_left_than_the_job_needs(ledger):
    ledger.add(dataclasses.replace(CLINIC, name="small", epsilon=3))
    Accepted(ledger, "first", terms_of("small", epsilon=0.3))
    steep = terms_of("small", {"rounds": 100}, epsilon=2.6, sample_rate=0.001)
    assert ledger.budget("small").epsilon_left > 2.6
    with pytest.raises(BudgetError, match=r"sampl.*Renyi order"):
        Accepted(ledger, "steep", steep)


def test_jobs_from_before_the_filter_keep_their_whole_cost():
    old = [
        Account(f"old-{n}", "old", "clinic", now(), True, 3, 1e-5, released=True, closed=True)
        for n in range(2)
    ]
    budget = Budget(CLINIC, old, [], on_hold=False)
    rest = Budget(dataclasses.replace(CLINIC, epsilon=4, delta=8e-5), [], [], on_hold=False)
    assert (budget.epsilon_spent, budget.epsilon_left) == (6, 4)
    assert budget.capacity.divergence == pytest.approx(rest.capacity.divergence)
    with pytest.raises(BudgetError):
        budget.order_for(terms_of(epsilon=5, sample_rate=1).calibration, 1e-5)


def random_terms(chance):
    unit = chance.choice(["record", "record", "site"])
    training = {"rounds": chance.choice([1, 7, 60, 500]), "validation": chance.choice([0, 0.2])}
    training["algorithm"] = chance.choice(["fedsgd", "fedavg"])
    privacy = {"unit": unit, "delta": 10.0 ** -chance.randint(2, 9)}
    if unit == "record":
        by_size = [None] * 3 * (training["algorithm"] == "fedavg")
        privacy["sample_rate"] = chance.choice([1e-3, 0.02, 0.3, 1, *by_size])
    if chance.random() < 0.5 and (unit == "site" or privacy["sample_rate"]):
        return terms_of(training=training, **privacy, noise_multiplier=10 ** chance.uniform(0, 2))
    return terms_of(training=training, **privacy, epsilon=10 ** chance.uniform(-1.2, 1.3))


@pytest.mark.parametrize("seed", [*range(24), 97, 109, 140])
def test_a_fresh_ledger_takes_and_finishes_any_job_within_its_epsilon_and_delta(seed):
    """The last three seeds give jobs with so much noise that their epsilon is 0."""
    chance = random.Random(seed)
    terms = random_terms(chance)
    calibration = terms.calibration
    for more_epsilon, more_delta in itertools.product([1, 1.001, 1.3, 4, 300], [1, 10]):
        lifetime = (terms.epsilon or 0.01) * more_epsilon, terms.delta * more_delta
        budget = Budget(Dataset("clinic", "", None, None, *lifetime), [], [], on_hold=False)
        order = budget.order_for(calibration, terms.delta)
        if terms.job.noises_locally:  # What it costs depends on the size that the site declares.
            others = (calibration.rdp_budget - calibration.main_budget) * order / calibration.order
            for units in (40, 100_000):
                one_round = local_training(terms.job, calibration, units).divergence(order)
                assert budget.has_room(order, others + one_round * terms.job.rounds_per_site)
