"""A worker's shared memory, and how each process ends when the one at its other end dies."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from blindsum_client.executors.interface import Request, WorkError
from blindsum_client.worker.process import ProcessWorker, _end
from blindsum_client.worker.wire import Call
from blindsum_common.algorithms.training.queries import STATISTICS, TRAINING
from support.real import eventually
from support.rig import PLAIN, as_bytes, line, separable

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
STUCK = """
class Stuck(Rows):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            self.sign.touch()
            time.sleep(600)
        return super().__getitem__(index)

class T(Base):
    def data(self, path):
        import multiprocessing
        multiprocessing.set_start_method("forkserver", force=True)
        rows = Stuck(torch.load(path))
        rows.sign = path.with_name("reading")
        return rows
"""
FORKING = """
class T(Base):
    def data(self, path):
        import os, signal
        for handling in signal.SIG_IGN, signal.SIG_DFL:
            signal.signal(signal.SIGTERM, handling)
            if not os.fork():
                time.sleep(600)
        return super().data(path)
"""


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def table(rig):
    return rig.table(separable(90), PLAIN)


@pytest.mark.parametrize("memfd", [True, False], ids=["as on Linux", "as on macOS"])
def test_vectors_cross_in_memory_that_has_no_name(table, monkeypatch, memfd):
    if not memfd:
        monkeypatch.delattr(os, "memfd_create")
    inputs = {STATISTICS: as_bytes(np.append(0.0, table.compute(STATISTICS)).tobytes())}
    table.executor.load(STATISTICS, inputs[STATISTICS])

    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [it for it in lines if "memfd:blindsum-" in it or "/dev/shm/blindsum-" in it]

    async def run():
        worker = ProcessWorker(table.setup)
        try:
            await worker.prepare()
            for query in STATISTICS, TRAINING, STATISTICS:
                inputs["model"] = table.flat.data
                given = {it: inputs[it] for it in ["model", *table.queries[query].inputs]}
                expected = table.compute(query)
                request = Request(query=query, round=1, clip=1, resolution=100)
                found = await worker.compute(given, request, len(expected))
                np.testing.assert_array_equal(found, expected)
            assert [it.endswith("(deleted)") for it in set(mapped()) - before] == [True, True]
        finally:
            await worker.close()

    before = set(mapped())
    asyncio.run(run())
    assert set(mapped()) <= before


@pytest.mark.parametrize("moment", ["in a call", "before the reply"])
def test_a_worker_whose_daemon_died_says_nothing_and_leaves_nothing(table, tmp_path, moment):
    (temporary := tmp_path / "temporary").mkdir()
    call = Call(method="prepare", setup=table.setup).model_dump_json().encode()
    command = [sys.executable, "-m", "blindsum_client.worker", temporary]
    with subprocess.Popen(command, **PIPES) as worker:
        worker.stdout.close()
        if moment == "in a call":
            worker.stdin.write(call[:50])
            worker.stdin.close()
        else:  # Its input stays open, so the broken pipe is all that it can notice.
            worker.stdin.write(call + b"\n")
            worker.stdin.flush()
        assert worker.stderr.read() == b""
    assert worker.returncode == 0
    assert not temporary.exists()


def test_a_rank_whose_worker_died_in_its_greeting_says_nothing():
    command = [sys.executable, "-m", "blindsum_client.ranks"]
    assert subprocess.run(command, input=b'{"seed', capture_output=True).stderr == b""


def test_a_worker_killed_while_it_is_written_to_is_only_a_crash(table, caplog):
    async def run():
        worker = ProcessWorker(table.setup.model_copy(update={"code_hash": "0" * 2**22}))
        preparing = asyncio.create_task(worker.prepare())
        while not worker._process:
            await asyncio.sleep(0)
        worker._process.kill()
        with pytest.raises(WorkError, match="ended with status"):
            await preparing
        with pytest.raises(WorkError, match="ended with status"):
            await worker.compute({}, Request(query=TRAINING, round=1), 1)
        await worker.close()

    asyncio.run(run())
    gc.collect()
    assert "Traceback" not in caplog.text
    assert "never retrieved" not in caplog.text


@pytest.mark.slow
def test_loader_workers_end_silently_with_a_killed_worker(rig, capfd):
    site = rig.plan(line(400), STUCK, loader_workers=1, algorithm="fedsgd")
    semaphores = set(Path("/dev/shm").glob("sem.mp-*"))

    async def run():
        worker = ProcessWorker(site.setup)
        try:
            await worker.prepare()
            inputs = {"model": as_bytes(bytes(8))}
            work = asyncio.create_task(worker.compute(inputs, Request(query=TRAINING, round=1), 3))
            sign = site.setup.code / "reading"
            await asyncio.to_thread(eventually, lambda: work.done() or sign.exists())
            assert not work.done(), work.exception()
            children = psutil.Process(worker._process.pid).children(recursive=True)
            worker._process.kill()
            with pytest.raises(WorkError, match="ended with status"):
                await work
            return children
        finally:
            await worker.close()

    children = asyncio.run(run())
    assert children
    eventually(lambda: all(map(ended, children)))
    eventually(lambda: set(Path("/dev/shm").glob("sem.mp-*")) <= semaphores)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_worker_that_is_stopped_with_its_children_can_be_ended(rig):
    async def run():
        worker = ProcessWorker(rig.plan(line(8), FORKING).setup)
        await worker.prepare()
        family = psutil.Process(group := worker._process.pid).children()
        os.killpg(group, signal.SIGSTOP)
        eventually(lambda: all(it.status() == psutil.STATUS_STOPPED for it in family))
        try:
            await asyncio.wait_for(worker.close(), 60)
            eventually(lambda: sorted(map(ended, family)) == [False, True])  # One ignores SIGTERM.
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)

    asyncio.run(run())


def test_a_worker_that_dies_at_the_first_signal_is_left_for_asyncio_to_reap(monkeypatch, caplog):
    waitpid, killpg = os.waitpid, os.killpg
    monkeypatch.setattr(os, "waitpid", lambda *it: time.sleep(0.5) or waitpid(*it))
    monkeypatch.setattr(os, "killpg", lambda *it: killpg(*it) or time.sleep(0.05))

    async def ended():
        process = await asyncio.create_subprocess_exec("sleep", "60", start_new_session=True)
        await _end(process)
        return process.returncode

    assert asyncio.run(ended()) == -signal.SIGTERM
    assert not caplog.records
