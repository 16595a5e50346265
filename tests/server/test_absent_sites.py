"""What the operator is told about a site that is revoked, or that runs twice."""

import asyncio
import shutil

import pytest

from support.in_process import Federation
from support.real import RealFederation, eventually
from support.studies import table_study


@pytest.mark.slow
def test_a_paused_job_says_that_its_site_was_revoked(tmp_path):
    federation = Federation(*table_study(tmp_path), {"training.rounds": 1000}, phase_seconds=30)

    async def scenario():
        async with federation.running():
            job_id, coordinator = await federation.submit(), federation.coordinator
            await federation.until(job_id, lambda it: it.rounds)
            await federation.stop_site("c")
            coordinator.sessions.close(coordinator.sessions.by_site["c"], "it was stopped")
            await federation.until(job_id, lambda it: "c (offline)" in it.detail)
            coordinator.registry.revoke("c")
            return await federation.until(job_id, lambda it: "offline" not in it.detail)

    detail = asyncio.run(scenario()).detail
    assert detail == "paused, waiting for c (revoked, until it has a new invite)"


@pytest.mark.slow
def test_two_copies_of_a_site_are_named_and_do_not_take_turns(tmp_path):
    job, sites = table_study(tmp_path)
    with RealFederation(tmp_path) as federation:
        federation.populate(sites)
        federation.start_all(*sites)
        shutil.copytree(tmp_path / "a", tmp_path / "copy")
        federation.start("copy")
        eventually(lambda: "Two daemons are running as a" in federation.log("a"))
        _, rounds = federation.results(federation.send(job, {"training.rounds": 5}))
        assert [line["sites"] for line in rounds] == [3] * 5
        log = federation.log("coordinator")
        assert (log.count("Two daemons"), log.count("site a is online")) == (1, 2)

        federation.stop("copy")  # The first is let in again, and finds what the copy spent.
        eventually(lambda: "client reconcile" in federation.log("a"))
