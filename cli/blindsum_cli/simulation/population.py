"""Simulated sites, joined to the coordinator in memory: all at once, or as they are sampled."""

import asyncio
import itertools
import math
import random
from collections.abc import AsyncIterator

from blindsum.descriptors import allow_many_open_files
from blindsum.log import Log
from blindsum.sums.kinds import TRAINING, Kind
from blindsum.v1.site_pb2 import ConnectRequest, ConnectResponse
from blindsum_cli.simulation.misbehaviour import Misbehaviour
from blindsum_cli.simulation.rehearsal import Rehearsal
from blindsum_cli.simulation.split import Split
from blindsum_client.folder import MemberFolder
from blindsum_client.site import Site
from blindsum_client.worker.supervisor import WorkerFactory
from blindsum_server.scheduler import sum_size
from blindsum_server.sessions import Sessions

# Beyond its cohort, a population keeps no more sites than this in memory.
_MOST_LIVE = 500


class Population:
    sessions: Sessions  # The coordinator's, which is made with this.

    def __init__(
        self, rehearsal: Rehearsal, workers: WorkerFactory, bad: Misbehaviour, log: Log
    ) -> None:
        self._rehearsal, self._workers, self._bad, self._log = rehearsal, workers, bad, log
        self._live: dict[str, tuple[Site, asyncio.Task[None]]] = {}  # The longest unused first.
        allow_many_open_files()
        data, count = rehearsal.data, len(rehearsal.data)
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

        site = Site(folder, self._workers, self._log.bind(at=name), timers=False)
        self._live[name] = site, asyncio.create_task(site.converse(exchange, lambda: None))

    async def summon(self, kind: Kind) -> list[str]:
        count = len(self._rehearsal.data)
        turns = self._training if kind == TRAINING else self._measuring
        size = sum_size(self._rehearsal.submission.job, kind, count)
        names = [self._name(turn % count) for turn in itertools.islice(turns, size)]
        absent = [name for name in names if name not in self._live]
        self._live |= {name: self._live.pop(name) for name in names if name in self._live}
        while len(self._live) + len(absent) > max(size, _MOST_LIVE):
            await self._dismiss(next(iter(self._live)))
        for name in absent:
            self.connect(name, self._rehearsal.site(name))
        return names

    async def close(self) -> None:
        for name in [*self._live]:
            await self._dismiss(name)

    async def _dismiss(self, name: str) -> None:
        site, talking = self._live.pop(name)
        talking.cancel()
        await site.close()
        if session := self.sessions.by_site.get(name):
            self.sessions.close(session, "it was dismissed")
