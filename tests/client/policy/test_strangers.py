"""A site shares noise only with peers that its administrator has confirmed."""

import asyncio
import json
import math
from collections import defaultdict

import numpy as np
import pytest

from blindsum_client.policy.pins import Pins, load_pins, save_pins
from blindsum_client.privacy.gate import Gate
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.algorithms.training import algorithm
from blindsum_common.secagg import fixed_point
from blindsum_common.v1.site_pb2 import ConfirmedPeers
from support.in_process import Federation
from support.real import RealFederation, blindsum, eventually
from support.studies import table_study, vector_study

WIDTH, CLIP = 20_000, 0.5


def zeros(folder, count, overrides=None):
    rows = {f"s{index:02}": np.zeros((3, WIDTH)) for index in range(count)}
    return Federation(*vector_study(folder, rows), {"privacy.clip": CLIP} | (overrides or {}))


def opened_updates(monkeypatch):
    """A list that gains each round's total."""
    totals, server_update = [], algorithm.server_update

    def spy(compressor, state, step, aggregate):
        totals.extend(aggregate.totals)
        return server_update(compressor, state, step, aggregate)

    monkeypatch.setattr(algorithm, "server_update", spy)
    return totals


def noise_left_by(federation, real, monkeypatch):
    """Run the job, and subtract from its total the very integers that the other sites sent."""
    sent, totals, release = defaultdict(list), opened_updates(monkeypatch), Gate.release

    def spy(gate, plan, vector):
        for piece in release(gate, plan, vector):
            sent[gate._site].append(piece.copy())
            yield piece

    monkeypatch.setattr(Gate, "release", spy)
    summary = federation.run()
    (total,) = totals
    left = total.integers.copy()
    for site in sent.keys() - set(real):
        left -= np.concatenate(sent[site])
    return summary, fixed_point.reals(left, total.plan, slice(0, WIDTH)).std()


def charged_noise(federation, site):
    """The standard deviation that the site's ledger paid for, from its audit log."""
    entries = Ledger(federation.folders[site].ledger).audit.entries(kind="training")
    (cost,) = [entry["cost"] for entry in entries]
    return cost["noise_multiplier"] * CLIP


@pytest.mark.parametrize("roster", [3, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("protocol", ["masking", "sharing"])
def test_puppets_leave_a_default_site_the_noise_that_it_was_charged_for(
    tmp_path, monkeypatch, roster, protocol
):
    federation = zeros(tmp_path, roster, {"aggregation.protocol": protocol})
    federation.folders["s00"].pins.unlink()
    summary, left = noise_left_by(federation, ["s00"], monkeypatch)
    assert left == pytest.approx(charged_noise(federation, "s00"), rel=0.03)
    assert summary.noise_sharing.unconfirmed == ["s00"]


@pytest.mark.parametrize(
    "change", ["a new site", pytest.param("another key", marks=pytest.mark.slow)]
)
def test_one_stranger_among_confirmed_peers_earns_nothing(tmp_path, monkeypatch, change):
    federation = zeros(tmp_path, 7)
    pins = load_pins(path := federation.folders["s00"].pins)
    del pins.peers["s06"]
    if change == "another key":
        pins.peers["s06"] = pins.peers["s05"]
    save_pins(path, pins)
    _, left = noise_left_by(federation, ["s00"], monkeypatch)
    assert left == pytest.approx(charged_noise(federation, "s00"), rel=0.03)


@pytest.mark.slow
def test_the_fewest_honest_sites_of_a_confirmed_roster_make_up_the_whole_noise(
    tmp_path, monkeypatch
):
    federation = zeros(tmp_path, 7)  # Five must survive, and one may collude.
    summary, left = noise_left_by(federation, ["s00", "s01", "s02", "s03"], monkeypatch)
    assert left == pytest.approx(charged_noise(federation, "s00"), rel=0.03)
    assert summary.noise_sharing.lines() == []


@pytest.mark.slow
def test_trusting_the_coordinator_shares_noise_and_is_reported(tmp_path, monkeypatch):
    federation = zeros(tmp_path, 7)
    federation.folders["s00"].pins.unlink()
    federation.folders["s00"].policy.write_text("trust_coordinator = true")
    summary, left = noise_left_by(federation, ["s00"], monkeypatch)
    assert left == pytest.approx(charged_noise(federation, "s00") / 2, rel=0.03)
    assert "Trusting the coordinator: s00." in "\n".join(summary.lines())


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        pytest.param(
            {"compression.method": "quantize", "training.rounds": 4}, marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.parametrize("unconfirmed", [2, pytest.param(7, marks=pytest.mark.slow)])
def test_a_mixed_roster_has_the_noise_that_is_reported(
    tmp_path, monkeypatch, overrides, unconfirmed
):
    totals = opened_updates(monkeypatch)
    federation = zeros(tmp_path, 7, {"privacy.noise_multiplier": 1.7} | overrides)
    for name in [*federation.folders][:unconfirmed]:
        federation.folders[name].pins.unlink()
    summary = federation.run()
    honest = 6 if overrides else 4  # From four rounds on, a sum is all or nothing.
    factor = math.sqrt(unconfirmed + (7 - unconfirmed) / honest)
    last = totals[-1]["weights"]
    assert last.values[:WIDTH].std() == pytest.approx(1.7 * CLIP * factor, rel=0.03)
    assert last.noise == pytest.approx(1.7 * CLIP * factor)
    extra = factor / math.sqrt(7 / honest)
    assert summary.noise_sharing.extra_noise == pytest.approx(extra, abs=1e-3)
    assert "repeating" not in federation.log("coordinator")


def test_the_reported_noise_is_that_of_training_and_not_of_the_last_evaluation(tmp_path):
    federation = Federation(*table_study(tmp_path, "abcd"), {"training.rounds": 4})
    for folder in federation.folders.values():
        folder.pins.unlink()
    summary = federation.run()
    assert summary.metrics_round == 4
    assert summary.noise_sharing.extra_noise == pytest.approx(math.sqrt(3), abs=1e-3)


@pytest.mark.slow
def test_a_plan_that_has_an_unconfirmed_site_share_noise_is_refused(tmp_path):
    federation = zeros(tmp_path, 3)
    federation.folders["s00"].pins.unlink()

    def lie(site, frame):
        if frame.HasField("confirmed"):
            frame.confirmed.CopyFrom(ConfirmedPeers(everyone=True))

    async def scenario():
        federation.upward = lie
        async with federation.running():
            job_id = await federation.submit()
            return await federation.until(job_id, lambda it: "repeating" in it.detail)

    assert "must add the whole noise, as s01 is not pinned" in asyncio.run(scenario()).detail
    assert not federation.uploads("s00")


def test_pins_of_format_version_1_still_exclude_other_sites(tmp_path):
    (path := tmp_path / "trusted.json").write_text('{"version": 1, "peers": {"b": "00"}}')
    assert load_pins(path) == Pins(version=1, peers={"b": "00"}, exclusive=True)


@pytest.mark.slow
def test_confirming_the_federation_by_its_fingerprint(tmp_path):
    job, sites = table_study(tmp_path)

    def shown(site):
        return json.loads(blindsum("client", "trust", tmp_path / site, "--json").stdout)

    def peers():
        listed = json.loads(blindsum("sites", "--as", federation.lead, "--json").stdout)
        return [site["unconfirmed_peers"] for site in listed]

    with RealFederation(tmp_path) as federation:
        federation.populate(sites, confirmed=False)
        federation.start_all(*sites)
        agreed = shown("a")["federation"]
        assert shown("b")["federation"] == agreed
        eventually(lambda: peers() == [2, 2, 2])
        for site in "ab":
            blindsum("client", "trust", tmp_path / site, "--federation", agreed.upper())
        eventually(lambda: peers() == [0, 0, 2])

        notice = "Unconfirmed: c. "
        assert notice in blindsum("sites", "--as", federation.lead).stdout
        assert notice in federation.job("plan", job).stderr
        submitted = federation.job("submit", job, "--wait")
        assert submitted.stderr.count(notice) == 2  # Before it runs, and in its summary.
        assert "1.15 times the noise" in submitted.stderr
        federation.job("report", submitted.stdout.strip(), "--out", tmp_path / "report")
        assert notice in (tmp_path / "report" / "report.html").read_text()

        federation.enrol("puppet")
        late = blindsum("client", "trust", tmp_path / "c", "--federation", agreed, status=2)
        assert "has another fingerprint" in late.stderr
        assert not (tmp_path / "c" / "trusted.json").exists()
        assert peers()[:3] == [1, 1, 3]

        member = tmp_path / "c" / "member.json"  # As if the list had another key under its name.
        member.write_text(json.dumps(json.loads(member.read_text()) | {"name": "puppet"}))
        agreed = shown("a")["federation"]
        posing = blindsum("client", "trust", tmp_path / "c", "--federation", agreed, status=2)
        assert "does not have this site's key" in posing.stderr
