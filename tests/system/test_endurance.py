"""Memory, threads and open files stay flat. BLINDSUM_ENDURANCE=1 makes the long run."""

import os

import psutil
import pytest

from blindsum.jobs.remote import CoordinatorClient
from support.real import RealFederation, eventually
from support.studies import table_study

ROUNDS, JOBS = (2000, 50) if os.environ.get("BLINDSUM_ENDURANCE") else (500, 3)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(300 + 30 * JOBS)]


@pytest.fixture
def federation(tmp_path):
    job, sites = table_study(tmp_path)
    with RealFederation(tmp_path) as made:
        made.job_file = job
        made.populate(sites)
        made.start_all(*sites)
        yield made


def usage(federation):
    """The least of a few readings, since a round opens files for a moment."""
    found = {n: psutil.Process(federation.processes[n].pid) for n in ("coordinator", "a")}
    found |= dict(zip(["worker"], found["a"].children(), strict=False))

    def read(it):
        return it.memory_info().rss / 1e6, it.num_threads(), it.num_fds()

    return {
        n: [*map(min, zip(*(read(it) for _ in range(50)), strict=True))] for n, it in found.items()
    }


def assert_flat(early, late):
    print(f"megabytes, threads and open files: from {early} to {late}")
    assert early.keys() == late.keys()
    for name, (memory, threads, files) in early.items():
        # SQLite's cache grows to 2 MB, and pools start their threads on demand.
        assert late[name][0] < memory + 6, name
        assert late[name][1] <= threads + 4, name
        assert late[name][2] <= files + 3, name


def test_over_rounds(federation):
    job_id = federation.send(federation.job_file, {"training.rounds": 10 * ROUNDS})
    federation.until(job_id, lambda summary: summary.rounds >= 100)
    early = usage(federation)
    federation.until(job_id, lambda summary: summary.rounds >= 100 + ROUNDS)
    assert_flat(early, usage(federation))
    assert CoordinatorClient(federation.lead).cancel(job_id).state == "cancelled"
    assert len(list((federation.server / "jobs" / job_id).iterdir())) <= 4


def test_over_jobs(federation):
    readings = []
    for _ in range(JOBS + 3):
        federation.results(federation.send(federation.job_file))
        eventually(lambda: not psutil.Process(federation.processes["a"].pid).children())
        readings.append(usage(federation))
    assert_flat(readings[2], readings[-1])
    eventually(lambda: not any((federation.root / "a" / "jobs").iterdir()))
