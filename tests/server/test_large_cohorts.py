import asyncio
import datetime

import numpy as np
import pytest

from blindsum_client.policy.availability import Availability
from blindsum_client.policy.rules import Policy
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.algorithms.training.queries import STATISTICS, TRAINING
from blindsum_common.job.kinds import queries_of
from blindsum_common.v1.sum_pb2 import Plan
from support.clinic import job_of
from support.in_process import Federation
from support.real import blindsum
from support.studies import table_study, vector_study

PLAIN = {"privacy.unit": "none"}


def numbered(tmp_path, count):
    """Site n has n + 1 rows of the value n."""
    return vector_study(tmp_path, {f"s{n}": [[n]] * (n + 1) for n in range(count)})


def mean_of(sites):
    values = [int(site[1:]) for site in sites]
    return np.average(values, weights=np.add(values, 1))


@pytest.mark.parametrize("leaves_at", [None, "shares", "upload"])
def test_a_large_cohort_is_cut_into_groups_and_loses_only_who_leaves(tmp_path, leaves_at):
    federation = Federation(*numbered(tmp_path, 11), PLAIN | {"aggregation.max_roster": 6})
    rosters = set()

    def leave(site, frame):
        if site == "s3" and leaves_at and frame.contribution.HasField(leaves_at):
            frame.contribution.failure.rule = "gone"

    federation.upward = leave
    federation.downward = lambda _, it: rosters.add(
        len(Plan.FromString(it.instruction.plan).roster)
    )
    summary = federation.run()
    (line,) = federation.rounds
    assert (line["groups"], line["sites"]) == ([2, 2], 10 if leaves_at else 11)
    assert max(rosters) == 6
    assert federation.model["weight"].item() == pytest.approx(mean_of(summary.sites))
    assert not summary.contributions
    assert any("allow_regrouping" in line for line in federation.simulated.consents())


@pytest.mark.slow
def test_each_group_carries_a_whole_noise_and_scores_still_add_up(tmp_path):
    study = vector_study(tmp_path, {f"s{n}": np.zeros((1, 20_000)) for n in range(6)})
    noise = {"privacy.unit": "site", "privacy.noise_multiplier": 2.0, "aggregation.max_roster": 3}
    federation = Federation(*study, noise)
    federation.run()
    # In a group of three, each site adds 2 / sqrt(2).
    assert federation.model["weight"].std() == pytest.approx((6 * 2) ** 0.5 / 6, rel=0.03)
    settings = {"aggregation.max_roster": 3, "training.rounds": 12}
    assert Federation(*table_study(tmp_path, "abcdef", 900), settings).run().metrics["auc"] > 0.8


def test_over_selection_does_not_wait_for_the_slowest(tmp_path):
    settings = PLAIN | {"training.participation": 0.8, "training.over_selection": 0.25}
    federation = Federation(*numbered(tmp_path, 5), settings)
    federation.upward = lambda site, frame: (
        asyncio.Event().wait() if site == "s2" and frame.contribution.HasField("upload") else None
    )
    federation.run()
    assert federation.rounds[0]["dropped"] == {"s2": "not waited for"}
    assert federation.model["weight"].item() == pytest.approx(mean_of(["s0", "s1", "s3", "s4"]))


def hours(start, end):
    now = datetime.datetime.now()
    return "-".join(f"{now + datetime.timedelta(hours=it):%H:%M}" for it in (start, end))


def test_sites_keep_to_their_hours_and_their_rounds_a_day(tmp_path):
    federation = Federation(*numbered(tmp_path, 5), PLAIN | {"training.rounds": 4})
    for name, line in ("s0", "max_rounds_a_day = 2"), ("s1", f'hours = ["{hours(2, -2)}"]'):
        with federation.folders[name].policy.open("a") as policy:
            policy.write(line)
    federation.run()
    assert [line["sites"] for line in federation.rounds] == [4, 4, 3, 3]
    assert "s1" not in federation.run().sites
    assert [line["sites"] for line in federation.rounds] == [3] * 4  # After a restart too.
    availability = Availability(Ledger(federation.folders["s0"].ledger).audit)
    queries = queries_of(job_of())
    spent = Policy(hours=[hours(-2, 2)], max_rounds_a_day=2)
    assert availability.resting(spent, queries.values()) == [TRAINING]
    closed = Policy(hours=[hours(1, 2), hours(-2, -1)])
    assert STATISTICS in queries
    assert availability.resting(closed, queries.values()) == [*queries]
    assert Policy(hours=["8:00 - 24:00"]).hours == ["08:00-24:00"]


def test_two_jobs_at_once_share_a_sites_rounds_a_day(tmp_path):
    federation = Federation(*numbered(tmp_path, 4), PLAIN)
    with federation.folders["s0"].policy.open("a") as policy:
        policy.write("max_rounds_a_day = 1")

    def another_job_releases(site, frame):
        if site == "s0" and frame.contribution.HasField("shares"):  # It has taken the plan.
            federation.sites[site][0]._context.availability.take_round(Policy())

    federation.upward = another_job_releases
    assert federation.run().sites == ["s1", "s2", "s3"]
    assert not federation.uploads("s0")


def test_a_resting_site_refuses_a_coordinator_that_asks_anyway(tmp_path):
    federation = Federation(*numbered(tmp_path, 4), PLAIN)
    with federation.folders["s1"].policy.open("a") as policy:
        policy.write(f'hours = ["{hours(2, 3)}"]')
    federation.upward = lambda _, frame: (
        (frame.status.resting and frame.status.ClearField("resting")) or None
    )
    federation.run()
    assert "resting" in federation.rounds[0]["dropped"]["s1"]
    assert not federation.uploads("s1")


@pytest.mark.slow
def test_sites_are_invited_in_bulk(tmp_path):
    blindsum("server", "init", server := tmp_path / "server", "--host", "localhost", "--port", 8443)
    (names := tmp_path / "names").write_bytes("Zürich\r\n\r\n lyon \r\n".encode("utf-16"))
    blindsum("server", "invite-many", server, names, "--out", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"Zürich.invite", "lyon.invite"}
    names.write_text("bern\nBern\n")
    assert (
        "each once"
        in blindsum("server", "invite-many", server, names, "--out", "o", status=2).stderr
    )
