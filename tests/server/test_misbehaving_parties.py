"""Whole sites against a coordinator that cheats, and the coordinator against a faulty site."""

import asyncio

import numpy as np
import pytest

from blindsum_common.v1.site_pb2 import ConnectResponse
from blindsum_common.v1.sum_pb2 import Contribution, Opening
from blindsum_server.aggregation import collector, secagg_round
from blindsum_server.aggregation.scheduler import Scheduler
from support.in_process import Federation
from support.studies import table_study, vector_study

NO_DP = {"privacy.unit": "none"}
ROWS = {name: [[value, -value]] for name, value in zip("abcd", (1, 2, 6, 15), strict=True)}


async def until_logged(federation, name, text):
    async with asyncio.timeout(60):
        while text not in federation.log(name):
            await asyncio.sleep(0.02)


def run_until_logged(federation, name, text):
    async def scenario():
        async with federation.running():
            await federation.submit()
            await until_logged(federation, name, text)

    asyncio.run(scenario())


def test_sites_refuse_less_noise_than_they_calibrated(tmp_path, monkeypatch):
    monkeypatch.setattr(collector.statistics, "median_high", lambda noises: 0.99 * max(noises))
    federation = Federation(*table_study(tmp_path))
    run_until_logged(federation, "a", "less noise than this site calibrated")
    assert not any(map(federation.uploads, "abc"))


def test_a_site_stops_at_its_budget_however_many_rounds_are_asked(tmp_path, monkeypatch):
    """This coordinator throws each total away, ignores budgets, and asks again."""

    def discard(total, plan):
        raise secagg_round.SumAbortedError("again")

    monkeypatch.setattr("blindsum_common.secagg.fixed_point.check", discard)
    monkeypatch.setattr("blindsum_server.aggregation.collector._LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(Scheduler, "_has_budget", lambda *_: True)
    monkeypatch.setattr(collector.statistics, "median_high", lambda noises: 2.0)
    overrides = {"training.rounds": 3, "privacy.noise_multiplier": 2.0}
    federation = Federation(*vector_study(tmp_path, ROWS), overrides)
    run_until_logged(federation, "a", "epsilon is spent")
    assert len(federation.uploads("a")) == 3
    (account,) = federation.budget("a").accounts
    assert 0.99 * account.rdp_budget < account.training <= account.rdp_budget


@pytest.mark.slow
def test_a_site_shown_other_bytes_than_the_plan_names_sends_nothing(tmp_path):
    def swap(site, frame):
        if site == "d" and frame.HasField("input"):
            frame.input.data = np.ones(2, np.float32).tobytes()

    federation = Federation(*vector_study(tmp_path, ROWS), NO_DP, phase_seconds=1.0)
    federation.downward = swap
    assert federation.run().state == "finished"
    assert not federation.uploads("d")
    assert federation.model["weight"][0] == pytest.approx([3, -3])


def test_an_ended_job_cannot_be_offered_again_for_a_fresh_budget(tmp_path):
    federation = Federation(*table_study(tmp_path))

    async def scenario():
        async with federation.running():
            job_id = await federation.submit()
            await federation.until_ended(job_id)
            await until_logged(federation, "a", "the job is over")
            offer = ConnectResponse(
                job_id=job_id, offer=federation.coordinator.store.study(job_id).package
            )
            federation.coordinator.sessions.by_site["a"].link.post(offer)
            await until_logged(federation, "a", "already closed a job with this id")

    asyncio.run(scenario())
    assert federation.budget("a").epsilon_spent > 2.7


def bad_signature(contribution):
    contribution.keys.signature = bytes(64)


def missing_share(contribution):
    del contribution.shares.sealed["a"]


def garbled_shares(contribution):
    for peer, share in list(contribution.shares.sealed.items()):
        contribution.shares.sealed[peer] = bytes(len(share))


def long_upload(contribution):
    contribution.upload.data += bytes(4)


def out_of_turn(contribution):
    contribution.CopyFrom(Contribution(number=contribution.number, opening=Opening()))


def empty(contribution):
    contribution.CopyFrom(Contribution(number=contribution.number))


@pytest.mark.parametrize(
    ("step", "spoil"),
    [
        ("keys", bad_signature),
        ("keys", out_of_turn),
        ("shares", missing_share),
        ("shares", garbled_shares),
        ("shares", empty),
        ("upload", long_upload),
        ("upload", out_of_turn),
    ],
)
def test_a_bad_message_costs_its_sender_the_round_and_no_more(tmp_path, step, spoil):
    spoiled = []

    def once(site, frame):
        if site == "d" and frame.contribution.HasField(step) and not spoiled:
            spoiled.append(spoil(frame.contribution))

    federation = Federation(*vector_study(tmp_path, ROWS), NO_DP | {"training.rounds": 2})
    federation.upward = once
    assert federation.run().state == "finished"
    first, second = federation.rounds
    assert (first["participants"], list(first["dropped"])) == (["a", "b", "c"], ["d"])
    assert second["sites"] == 4
    assert federation.model["weight"][0] == pytest.approx([3 + 6, -3 - 6])


def test_a_site_that_always_misbehaves_cannot_stop_the_job(tmp_path):
    def always(site, frame):
        if site == "d" and frame.contribution.HasField("shares"):
            missing_share(frame.contribution)

    federation = Federation(*vector_study(tmp_path, ROWS), NO_DP | {"training.rounds": 20})
    federation.upward = always
    assert federation.run().rounds == 20
    assert federation.log("coordinator").count("repeating") <= 6


def test_an_impossible_total_never_reaches_the_model(tmp_path):
    spoiled = []

    def once(site, frame):
        if site == "d" and frame.contribution.HasField("upload") and not spoiled:
            integers = np.frombuffer(frame.contribution.upload.data, "<u4") + np.uint32(2**31)
            frame.contribution.upload.data = integers.tobytes()
            spoiled.append(site)

    federation = Federation(*vector_study(tmp_path, ROWS), NO_DP)
    federation.upward = once
    federation.run()
    assert "its total was discarded" in federation.log("coordinator")
    assert federation.model["weight"][0] == pytest.approx([6, -6])


@pytest.mark.slow
def test_a_timer_closes_the_round_of_a_silent_site(tmp_path):
    """Its upload arrives during a later round, and must not enter it."""
    stalled = []

    def stall(site, frame):
        if site == "d" and frame.contribution.HasField("upload") and not stalled:
            stalled.append(site)
            return until_logged(federation, "coordinator", "round 1/")
        return None

    overrides = NO_DP | {"training.rounds": 4}
    federation = Federation(*vector_study(tmp_path, ROWS), overrides, phase_seconds=1.0)
    federation.upward = stall
    federation.run()
    assert federation.rounds[0]["dropped"] == {"d": "too slow in the upload phase"}
    means = [{3: 3, 4: 6}[record["sites"]] for record in federation.rounds]
    assert means[-1] == 6
    assert federation.model["weight"][0] == pytest.approx([sum(means), -sum(means)])


def test_a_sites_words_stay_one_line_of_the_log(tmp_path):
    def forge(site, frame):
        if site == "d" and frame.contribution.HasField("upload"):
            frame.contribution.failure.rule = "x\n2030-01-01 finished \x1b[2J"

    federation = Federation(*vector_study(tmp_path, ROWS), NO_DP)
    federation.upward = forge
    federation.run()
    assert r"x\n2030-01-01 finished \x1b[2J" in federation.log("coordinator")
    assert "\x1b" not in federation.log("coordinator")
