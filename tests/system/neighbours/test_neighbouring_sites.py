"""Real daemons and workers, whose tables differ by one hostile row, take part in hostile jobs.

The coordinator must not be able to tell them apart, except by values that were noised and paid
for. `BLINDSUM_NEIGHBOURS=20` tries that many seeds.
"""

import os
import random
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from blindsum.cli.main import app
from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.submission import Submission
from blindsum_common.algorithms.training.queries import STATISTICS
from blindsum_common.secagg import fixed_point
from blindsum_common.v1.site_pb2 import DECISION_REFUSED, ConnectRequest
from blindsum_common.v1.sum_pb2 import Plan
from support.real import RealFederation, eventually
from system.neighbours import hostile

WITHOUT, SITES = "a", "abcd"
POLICY = "allow_unmasked = true\nmax_job_epsilon = 1e8\n"


class Recording:
    """What the coordinator has received since this was made."""

    def __init__(self, path):
        self._path, self._start = path, path.stat().st_size

    def read(self):
        frames, plans = defaultdict(list), {}
        for line in self._path.read_bytes()[self._start :].split(b"\n")[:-1]:
            sender, data = line.decode().split(" ")
            if sender == "plan":
                plan = Plan.FromString(bytes.fromhex(data))
                plans |= dict.fromkeys(plan.queries, plan)
            else:
                frames[sender].append(ConnectRequest.FromString(bytes.fromhex(data)))
        return frames, plans

    def once_all_have_left(self, job_id):
        eventually(lambda: all(has_left(self.read()[0][site], job_id) for site in SITES))
        return self.read()


def observed(message):
    """All of a message, but only the length of random bytes, and without the names of sites."""
    found = {}
    for field, value in message.ListFields():
        # The first two are the site's identity. Its declared size is noised, and paid for.
        if field.name in ("site", "endorsement", "units"):
            continue
        if field.name == "noise_multipliers":
            value = sorted(value.items())
        elif field.name == "sealed":
            value = sorted(map(len, value.values()))
        elif field.type == field.TYPE_MESSAGE:
            value = observed(value)
        elif field.type == field.TYPE_BYTES:
            value = len(value) if isinstance(value, bytes) else [*map(len, value)]
        found[field.name] = value
    return found


def view_of(frames, job_id):
    """A site's frames of one job, and the numbers and sizes of the copies of its ledger."""
    of_job = [(it.job_id, it.status, it.contribution) for it in frames if it.job_id == job_id]
    seen = [(observed(status), observed(contribution)) for _, status, contribution in of_job]
    copies = [it.ledger for it in frames if it.HasField("ledger")]
    sizes = {len(copy.spending) for copy in copies} - {0}
    return sorted(map(repr, seen)), {copy.number for copy in copies}, sizes


def statistics_of(frames, plan):
    chunks = [it.contribution for it in frames if it.contribution.HasField("upload")]
    data = b"".join(it.upload.data for it in chunks if it.number == plan.number)
    assert plan.segments[0].name == STATISTICS
    return fixed_point.reals(
        np.frombuffer(data, fixed_point.dtype(plan)), plan, slice(0, plan.segments[0].length)
    )


def rules_named(frames):
    return {it.status.reason.rule or it.contribution.failure.rule for it in frames} - {""}


def has_left(frames, job_id):
    """A site's last word on a job is its refusal, or the list in which its account is closed."""
    said = [it for it in frames if it.job_id == job_id or it.HasField("ledger")]
    if any(it.status.decision == DECISION_REFUSED for it in said):
        return True
    return any(it.contribution.HasField("upload") for it in said) and bool(said[-1].ledger.spending)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(int(os.environ.get("BLINDSUM_NEIGHBOURS", 1))))
def test_the_coordinator_cannot_tell_neighbouring_tables_apart(tmp_path, seed):
    chance = random.Random(seed)
    lines = hostile.table(chance)
    files = [b"".join(lines), *hostile.neighbours(chance, lines)]
    with RealFederation(tmp_path) as federation:
        federation.populate(dict.fromkeys(SITES), POLICY)
        for site, data in zip(SITES, files, strict=True):
            # `client add` reports a damaged row, so that one comes after the registration.
            (path := tmp_path / f"{site}.csv").write_bytes(data if site == "b" else files[0])
            words = ["client", "add", tmp_path / site, "clinic", path, "--epsilon", 1e9]
            app([*map(str, words)], standalone_mode=False)
            path.write_bytes(data)
        script = Path(__file__).with_name("recording_coordinator.py")
        federation.commands["coordinator"] = [sys.executable, str(script)]
        (tmp_path / "frames").touch()
        everything = Recording(tmp_path / "frames")
        federation.start_all(*SITES)

        for name, (job, rule) in hostile.jobs(chance).items():
            recording = Recording(tmp_path / "frames")
            job_id = CoordinatorClient(federation.lead).submit(Submission.build(job, tmp_path))
            summary = federation.until(job_id)
            assert summary.state == ("failed" if rule else "finished"), (name, summary)
            frames, plans = recording.once_all_have_left(job_id)
            for site in SITES:
                assert view_of(frames[site], job_id) == view_of(frames[WITHOUT], job_id), name
                assert rules_named(frames[site]) == ({rule} if rule else set()), name
            if name == "exposed":
                assert_within_the_sensitivity(frames, plans[STATISTICS])

        eventually(lambda: len({*map(last_catalogue, everything.read()[0].values())}) == 1)


def assert_within_the_sensitivity(frames, plan):
    """The row moves the site's statistics by no more than it was clipped to."""
    own = {site: statistics_of(frames[site], plan) for site in SITES}
    bound, noise = plan.segments[0].l2_sensitivity, plan.segments[0].noise
    assert np.linalg.norm(own[WITHOUT]) > 20 * bound
    for values in own.values():
        most = bound + 2.5 * noise * np.sqrt(2 * len(values))
        assert np.linalg.norm(values - own[WITHOUT]) <= most < 1.5 * bound


def last_catalogue(frames):
    return [it.catalogue.SerializeToString() for it in frames if it.HasField("catalogue")][-1]
