"""Private jobs whose sums need every site: what they save, and what dropouts and cheats cost."""

import asyncio
import contextlib
import csv
import io
import itertools
import math

import numpy as np
import pytest

from blindsum_client.privacy.ledger import Ledger
from blindsum_common.algorithms.regression.estimates import ESTIMATES_FILE
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.protocols.aggregator import SumAbortedError
from blindsum_common.v1.sum_pb2 import Plan
from blindsum_server.aggregation.collector import Collector
from blindsum_server.aggregation.scheduler import Scheduler
from support.in_process import Federation
from support.studies import table_study, vector_study

WIDTH = 20_000
SITE = {"privacy.unit": "site", "privacy.noise_multiplier": 2.0, "privacy.clip": 0.5}


def of_zeros(tmp_path, names="abcd"):
    return vector_study(tmp_path, {name: np.zeros((1, WIDTH)) for name in names})


def note_plans(federation):
    """Return the plans that are sent from now on, by number and recipient."""
    plans = {}

    def note(site, frame):
        if frame.instruction.HasField("plan"):
            plans[frame.instruction.number, site] = Plan.FromString(frame.instruction.plan)

    federation.downward = note
    return plans


def forms(plans):
    """Whether each sum of training that site a was in was all or nothing."""
    own = (plan for (_, site), plan in plans.items() if site == "a")
    return [plan.all_or_nothing for plan in own if plan.queries == [TRAINING]]


def fail_uploads(federation, plans, site, rounds):
    """Turn the site's first upload in each of these rounds into a failure."""
    rounds = set(rounds)

    def fail(sender, frame):
        if sender == site and frame.contribution.HasField("upload"):
            plan = plans[frame.contribution.number, site]
            if plan.round in rounds and plan.queries != ["evaluation"]:
                rounds.remove(plan.round)
                frame.contribution.failure.rule = "gone"

    federation.upward = fail


def releases(federation, site):
    with contextlib.closing(Ledger(federation.folders[site].ledger)) as ledger:
        return [*ledger.audit.entries(event="release", kind=TRAINING)]


def test_a_round_is_one_narrow_message_each_way_with_less_noise(tmp_path):
    federation = Federation(*of_zeros(tmp_path), SITE | {"training.rounds": 4})
    assert federation.run().rounds == 4
    steps = [frame.contribution.WhichOneof("step") for frame in federation.received["a"]]
    assert [*filter(None, steps)] == ["keys", *["upload"] * 4]
    for line in federation.rounds[1:]:
        assert max(line["bytes_up"], line["bytes_down"]) < 4 * (WIDTH + 2000)
    noise = 2.0 * 0.5 * math.sqrt(4 / 3) / 4
    assert federation.model["weight"].std() == pytest.approx(math.sqrt(4) * noise, rel=0.02)


def test_a_narrow_ring_holds_the_largest_total_that_clipping_allows(tmp_path):
    rows = np.zeros((1, 300))
    rows[0, 0] = 1e6
    overrides = SITE | {"privacy.noise_multiplier": 0.6, "training.rounds": 4}
    federation = Federation(*vector_study(tmp_path, dict.fromkeys("abcd", rows)), overrides)
    plans = note_plans(federation)
    federation.run()
    assert {plan.bits for plan in plans.values()} == {8}
    assert federation.model["weight"][0, 0] == pytest.approx(4 * 0.5, abs=1)


@pytest.mark.slow
def test_a_few_dropouts_cost_no_round_and_recurring_ones_bring_the_threshold_back(tmp_path):
    federation = Federation(*table_study(tmp_path, "abcd"), {"training.rounds": 30})
    plans = note_plans(federation)
    fail_uploads(federation, plans, "d", [2, 8, 15, 20, 25])
    summary = federation.run()
    assert (summary.rounds, summary.detail, summary.metrics_round) == (30, "", 30)
    assert forms(plans) == [True] * 2 + [False] + [True] * 6 + [False] * 23
    assert len(releases(federation, "a")) == 32
    assert summary.epsilon <= 3


@pytest.mark.slow
def test_restarts_of_the_coordinator_and_of_a_site_cost_no_round(tmp_path):
    federation = Federation(*table_study(tmp_path, "abc"), {"training.rounds": 80})

    async def scenario():
        async with federation.running():
            job_id = await federation.submit()
            await federation.until(job_id, lambda summary: summary.rounds >= 5)
            await federation.coordinator.close()
            federation.start_coordinator()
            await federation.until(job_id, lambda summary: summary.rounds >= 20)
            await federation.stop_site("c")
            federation.start_site("c")
            return await federation.until_ended(job_id)

    summary = asyncio.run(scenario())
    assert (summary.rounds, summary.detail) == (80, "")


@pytest.mark.slow
def test_a_silent_site_is_not_waited_for(tmp_path):
    federation = Federation(*of_zeros(tmp_path), SITE | {"training.rounds": 4}, phase_seconds=0.5)

    def stall(site, frame):
        return asyncio.sleep(60) if site == "d" and frame.contribution.HasField("upload") else None

    federation.upward = stall
    assert federation.run().rounds == 4
    assert federation.rounds[0]["dropped"] == {"d": "too slow in the upload phase"}


def test_a_cohort_that_is_cut_into_groups_loses_only_who_leaves(tmp_path):
    overrides = SITE | {"training.rounds": 4, "aggregation.max_roster": 4}
    federation = Federation(*of_zeros(tmp_path, "abcdefgh"), overrides)
    fail_uploads(federation, note_plans(federation), "d", [1])
    assert federation.run().rounds == 4
    assert (federation.rounds[0]["sites"], [*federation.rounds[0]["dropped"]]) == (7, ["d"])


def test_a_regression_survives_a_dropout(tmp_path):
    overrides = {"task.kind": "regression"}
    federation = Federation(*table_study(tmp_path, "abcd", 2000), overrides)
    plans = note_plans(federation)
    fail_uploads(federation, plans, "d", [10])
    assert federation.run().state == "finished"
    assert any(plan.all_or_nothing for plan in plans.values())
    estimates = csv.DictReader(io.StringIO(federation.files[ESTIMATES_FILE].decode()))
    assert float(next(it for it in estimates if it["term"] == "marker")["low"]) > 0
    assert "repeating final regression steps" in federation.log("coordinator")


def test_a_coordinator_that_claims_dropouts_and_switches_forms_pays_for_all_it_sees(
    tmp_path, monkeypatch
):
    """It opens each total, keeps it, and asks for the same round again with other terms."""
    seen, draft = [], Collector._draft
    rosters = itertools.cycle(["abcde", "abcd", "abce"])
    choices = itertools.cycle([True, False])

    async def choose(scheduler, demand):
        await asyncio.sleep(0.01)
        return [*next(rosters)]

    async def attempt(collector, sites, inputs, plan, dropped, honest=Collector._attempt):
        plan.all_or_nothing = next(choices)
        return await honest(collector, sites, inputs, plan, dropped)

    def keep(collector, opened):
        seen.append((opened.plan, fixed_point.decode(opened.total, opened.plan)))
        raise SumAbortedError("somebody dropped out")

    def with_noise(collector, step, sites):
        (plan := draft(collector, step, sites)).noise_multipliers[:] = [2.0]
        return plan

    monkeypatch.setattr("blindsum_server.aggregation.collector._LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(Scheduler, "choose", choose)
    for name, cheat in {"_attempt": attempt, "_checked": keep, "_draft": with_noise}.items():
        monkeypatch.setattr(Collector, name, cheat)
    federation = Federation(*of_zeros(tmp_path, "abcde"), SITE | {"training.rounds": 5})

    async def scenario():
        async with federation.running(), asyncio.timeout(60):
            await federation.submit()
            while federation.log("a").count("epsilon is spent") < 4:
                await asyncio.sleep(0.02)

    asyncio.run(scenario())
    assert len(seen) == len(federation.uploads("a")) == len(releases(federation, "a")) == 5 + 1
    assert len({(plan.all_or_nothing, len(plan.roster)) for plan, _ in seen}) == 4
    (account,) = federation.budget("a").accounts
    assert account.training == pytest.approx(6 * account.renyi_order / (2 * 2.0**2))
    for plan, total in seen:
        # What is left once a colluder's noise is taken out is no less than was charged for.
        sites = len(plan.roster)
        assert total.std() * math.sqrt((sites - 1) / sites) > 0.98 * 2.0 * 0.5
    between = np.corrcoef([total for _, total in seen]) - np.eye(len(seen))
    assert np.abs(between).max() < 0.04
