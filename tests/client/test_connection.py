"""The daemon's connection to the coordinator."""

import asyncio
import io

import pytest

from blindsum.simulation.inline import InlineWorker
from blindsum_client.daemon.run import Connection
from blindsum_client.daemon.site import Site
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.errors import StorageError
from blindsum_common.runtime.log import make_log
from support.real import RealFederation, eventually


@pytest.mark.slow
def test_a_ledger_that_cannot_be_read_for_a_moment_does_not_end_the_daemon(tmp_path, monkeypatch):
    def fail_once(_):
        monkeypatch.undo()
        raise StorageError("The ledger is locked.")

    async def run():
        site = Site(folder, InlineWorker, log := make_log(output))
        monkeypatch.setattr(Ledger, "budgets", fail_once)
        keeping = asyncio.create_task(Connection(folder, site, log, asyncio.Event()).keep())
        await asyncio.to_thread(eventually, lambda: keeping.done() or "as a" in output.getvalue())
        assert keeping.cancel()
        await asyncio.wait([keeping])
        await site.close()

    with RealFederation(tmp_path) as federation:
        folder, output = federation.enrol("a"), io.StringIO()
        federation.start("coordinator")
        asyncio.run(run())
    assert "The ledger is locked. The daemon keeps trying." in output.getvalue()
