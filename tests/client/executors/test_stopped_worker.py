"""A worker whose process is stopped by a signal."""

import os
import signal

import pytest

from blindsum.simulation.inline import InlineWorker
from blindsum_client.worker import liveness
from blindsum_client.worker.process import ProcessWorker
from support import in_process
from support.studies import table_study


@pytest.mark.slow
def test_a_stopped_worker_is_named_and_replaced(tmp_path, monkeypatch):
    stopped = []

    class StoppedOnce(ProcessWorker):
        async def compute(self, inputs, request, length):
            if request.round == 2 and not stopped:
                stopped.append(self._process.pid)
                os.kill(self._process.pid, signal.SIGSTOP)
            return await super().compute(inputs, request, length)

    def worker(setup):
        return StoppedOnce(setup) if setup.site == "c" else InlineWorker(setup)

    monkeypatch.setattr(liveness, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(in_process, "InlineWorker", worker)
    federation = in_process.Federation(*table_study(tmp_path))
    summary = federation.run()
    assert (summary.state, summary.rounds) == ("finished", 4)
    assert f"(process {stopped[0]}) was stopped by a signal" in federation.log("c")
    assert "c is delayed (worker: its worker process was stopped" in federation.log("coordinator")
    assert "repeating" not in federation.log("coordinator")
