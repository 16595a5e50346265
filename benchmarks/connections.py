"""A real coordinator with a thousand daemons on TLS, of which a tenth of each cohort vanishes.

The daemons share this process, and their workers are synthetic.
"""

import argparse
import asyncio
import io
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
from harness import JOBS, header, row, scratch

from blindsum.jobs.remote import CoordinatorClient
from blindsum.simulation.federation import SimulatedFederation
from blindsum_client.daemon.run import Connection
from blindsum_client.daemon.site import Site
from blindsum_client.executors.interface import Prepared, Request
from blindsum_client.folder import MemberFolder
from blindsum_common.arrays import Array, Floats
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import RoundRecord
from blindsum_common.runtime.descriptors import allow_many_open_files
from blindsum_common.runtime.log import make_log

JOB, DROPPING = JOBS / "devices" / "job.toml", 0.1


class Device:
    """A daemon and its worker. It can be cut off as it starts to train, and is soon back."""

    def __init__(self, folder: MemberFolder) -> None:
        self._folder, self._cut, self._round = folder, asyncio.Event(), 0
        self.cuts = 0

    async def live(self) -> None:
        log = make_log(io.StringIO(), level="error")
        while True:
            site = Site(self._folder, lambda _: self, log, timers=False)
            talking = asyncio.create_task(
                Connection(self._folder, site, log, asyncio.Event()).keep()
            )
            try:
                await self._cut.wait()
            finally:
                talking.cancel()
                await site.close()
            self._cut.clear()
            await asyncio.sleep(1)

    async def prepare(self) -> Prepared:
        return Prepared(units=1, fingerprint="", report=[], warnings=[])

    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        new, self._round = request.round != self._round, request.round
        if new and random.random() < DROPPING:
            self.cuts += 1
            self._cut.set()
            await asyncio.Event().wait()
        return np.ones(length)

    async def commit(self) -> None:
        pass

    async def close(self) -> None:
        pass


async def measure(simulated: SimulatedFederation, server: psutil.Process) -> None:
    devices, remote = (
        [*map(Device, simulated.sites.values())],
        CoordinatorClient(simulated.analyst.path),
    )
    lives = []
    for device in devices:
        lives.append(asyncio.create_task(device.live()))
        await asyncio.sleep(0.005)
    while sum(it["online"] for it in await asyncio.to_thread(remote.sites)) < len(devices):
        await asyncio.sleep(1)
    connections = sum(it.status == "ESTABLISHED" for it in server.net_connections())
    job_id = await asyncio.to_thread(remote.submit, simulated.submission)
    news = await asyncio.to_thread(list, remote.watch(job_id))
    rounds = [RoundRecord.model_validate_json(line) for lines, _ in news for line in lines]
    status = Path(f"/proc/{server.pid}/status").read_text()
    header(
        "Connections",
        "State",
        "Rounds",
        "Cut off",
        "In the mean total",
        "Median seconds",
        "Coordinator's peak MB",
        "Its processor seconds",
    )
    row(
        *(connections, news[-1][1].state, len(rounds), sum(device.cuts for device in devices)),
        f"{statistics.mean(it.sites for it in rounds):.1f}",
        f"{statistics.median(it.seconds for it in rounds):.1f}",
        int(status.partition("VmHWM:")[2].split()[0]) // 1024,
        f"{sum(server.cpu_times()[:2]):.0f}",
    )
    for life in lives:
        life.cancel()
    await asyncio.wait(lives)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=20)
    given = parser.parse_args()
    allow_many_open_files()
    settings = {"training.rounds": given.rounds, "training.participation": 100 / given.sites}
    job = load_job(JOB, settings | {"privacy.unit": "none"})
    with scratch() as folder:
        simulated = SimulatedFederation(
            folder, job, JOB.parent, {f"d{n}": JOB for n in range(given.sites)}
        )
        command = [sys.executable, "-m", "blindsum", "server", "run", simulated.server.path]
        with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log) as server:
            try:
                while "listening" not in (folder / "log").read_text() and server.poll() is None:
                    time.sleep(0.1)
                asyncio.run(measure(simulated, psutil.Process(server.pid)))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
