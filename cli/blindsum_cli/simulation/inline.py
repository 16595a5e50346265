"""The engine `inline`: the real coordinator and sites, taking turns in one process."""

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from blindsum.arrays import Array, Floats
from blindsum.log import make_log
from blindsum.summary import Summary
from blindsum.sums.kinds import TRAINING
from blindsum.v1.site_pb2 import ConnectRequest, ConnectResponse
from blindsum_cli.results import write_results
from blindsum_cli.simulation.misbehaviour import Misbehaviour
from blindsum_cli.simulation.rehearsal import ANALYST, Rehearsal, Show
from blindsum_client.site import Site
from blindsum_client.training.engine import make_engine
from blindsum_client.work import Engine, Prepared, Request, Setup
from blindsum_server.coordinator import Coordinator

# Makes a site's engine, given a function that may alter its dataset.
Engines: TypeAlias = Callable[[Setup, Callable[[Any], Any]], Engine]


class InlineWorker:
    """Blocks the event loop, so that torch's global state serves one site at a time."""

    def __init__(
        self, setup: Setup, bad: Misbehaviour | None = None, engines: Engines = make_engine
    ) -> None:
        self._site, self._bad = setup.site, bad or Misbehaviour({}, [])
        self._engine = engines(setup, functools.partial(self._bad.data, setup.site))

    async def prepare(self) -> Prepared:
        return self._engine.prepare()

    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        for name, data in inputs.items():
            self._engine.load(name, data)
        vector = np.empty(length)
        self._engine.compute(request, vector)
        trains = request.kind == TRAINING
        return self._bad.update(self._site, request.round, vector) if trains else vector

    async def commit(self) -> None:
        self._engine.commit()

    async def close(self) -> None:
        pass


def run(
    rehearsal: Rehearsal, out: Path, show: Show, bad: Misbehaviour, engines: Engines = make_engine
) -> tuple[Summary, str]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # A notebook has a loop of its own, which cannot be entered again.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(run, rehearsal, out, show, bad, engines).result()
    return asyncio.run(_run(rehearsal, out, show, bad, engines))


async def _run(
    rehearsal: Rehearsal, out: Path, show: Show, bad: Misbehaviour, engines: Engines
) -> tuple[Summary, str]:
    log = make_log(sys.stderr, level="warning")
    # With other engines, the coordinator's warnings about training would not be about the job.
    server_log = log if engines is make_engine else make_log(sys.stderr, level="error")
    async with contextlib.AsyncExitStack() as stack:
        coordinator = Coordinator(rehearsal.server, server_log.bind(at="coordinator"), timers=False)
        stack.push_async_callback(coordinator.close)

        def connect(
            name: str, frames: AsyncIterator[ConnectRequest]
        ) -> AsyncIterator[ConnectResponse]:
            return coordinator.sessions.converse(name, bad.frames(name, frames))

        for name, folder in rehearsal.sites.items():
            workers = functools.partial(InlineWorker, bad=bad, engines=engines)
            site = Site(folder, workers, log.bind(at=name), timers=False)
            stack.push_async_callback(site.close)
            exchange = functools.partial(connect, name)
            stack.callback(asyncio.create_task(site.converse(exchange, lambda: None)).cancel)

        weights = rehearsal.root / "weights.safetensors"
        weights.write_bytes(rehearsal.submission.weights)
        study = coordinator.parse(ANALYST, rehearsal.submission.package)
        await coordinator.submit(study, weights)
        async for lines, summary in coordinator.watch(study.id, 0):
            show(lines, summary)
        return summary, write_results(out, coordinator.export(study.id).files())
