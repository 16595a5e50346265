"""Simulated sites, joined to the coordinator in memory: all at once, or as they are sampled."""

import asyncio
import itertools
import math
import random
from collections.abc import AsyncIterator

from blindsum.simulation.federation import SimulatedFederation
from blindsum.simulation.misbehaviour import Misbehaviour
from blindsum.simulation.split import Split
from blindsum_client.daemon.site import Site
from blindsum_client.executors.interface import Setup
from blindsum_client.folder import MemberFolder
from blindsum_client.worker.supervisor import Worker, WorkerFactory
from blindsum_common.runtime.descriptors import allow_many_open_files
from blindsum_common.runtime.log import Log
from blindsum_common.v1.site_pb2 import ConnectRequest, ConnectResponse
from blindsum_server.aggregation.scheduler import sum_size
from blindsum_server.membership.sessions import Sessions

# Beyond its cohort, a population keeps no more sites than this in memory.
_MOST_LIVE = 500


class Population:
    """The simulated sites that are online."""

    sessions: Sessions  # The coordinator's, which is made with this.

    def __init__(
        self, simulated: SimulatedFederation, workers: WorkerFactory, bad: Misbehaviour, log: Log
    ) -> None:
        self._simulated, self._workers, self._bad, self._log = simulated, workers, bad, log
        self._live: dict[str, tuple[Site, asyncio.Task[None]]] = {}  # The longest unused first.
        allow_many_open_files()
        data, count = simulated.data, len(simulated.data)
        self._name = data.name if isinstance(data, Split) else [*data].__getitem__
        # Stepping by a number coprime to the count visits every site before any a second time,
        # which keeps each within its limit of rounds, and needs no list of them.
        chance = random.SystemRandom()
        steps = itertools.count(chance.randrange(count // 3, count))
        step = next(step for step in steps if math.gcd(step, count) == 1)
        self._training, self._measuring = (
            itertools.count(chance.randrange(count), step) for _ in "ab"
        )

    def connect(self, name: str, folder: MemberFolder) -> None:
        def exchange(frames: AsyncIterator[ConnectRequest]) -> AsyncIterator[ConnectResponse]:
            return self.sessions.converse(name, self._bad.frames(name, frames))

        site = Site(folder, self._new_worker, self._log.bind(at=name), timers=False)
        self._live[name] = site, asyncio.create_task(site.converse(exchange, lambda: None))

    async def connect_cohort(self, is_update: bool) -> list[str]:
        """Bring the next sum's sites online, and disconnect others if there are too many."""
        count = len(self._simulated.data)
        turns = self._training if is_update else self._measuring
        size = sum_size(self._simulated.submission.job, is_update, count)
        names = [self._name(turn % count) for turn in itertools.islice(turns, size)]
        absent = [name for name in names if name not in self._live]
        self._live |= {name: self._live.pop(name) for name in names if name in self._live}
        while len(self._live) + len(absent) > max(size, _MOST_LIVE):
            await self._dismiss(next(iter(self._live)))
        for name in absent:
            self.connect(name, self._simulated.site(name))
        return names

    async def close(self) -> None:
        for name in [*self._live]:
            await self._dismiss(name)

    def _new_worker(self, setup: Setup) -> Worker:
        """Simulated sites keep no snapshots, since thousands of them may share one file."""
        return self._workers(setup.model_copy(update={"snapshot": None}))

    async def _dismiss(self, name: str) -> None:
        site, talking = self._live.pop(name)
        talking.cancel()
        await site.close()
        if session := self.sessions.by_site.get(name):
            self.sessions.close(session, "it was dismissed")
