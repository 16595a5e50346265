"""The engine `inline`: the real coordinator and sites, taking turns in one process."""

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from blindsum.jobs.results import write_results
from blindsum.simulation.federation import ANALYST, Show, SimulatedFederation
from blindsum.simulation.misbehaviour import Misbehaviour
from blindsum.simulation.population import Population
from blindsum.simulation.split import Split
from blindsum_client.executors.interface import Engine, Prepared, Request, Setup
from blindsum_client.executors.pytorch.engine import make_engine
from blindsum_client.worker.supervisor import WorkerFactory
from blindsum_common.arrays import Array, Floats
from blindsum_common.results.summary import Summary
from blindsum_common.runtime.log import Log, make_log
from blindsum_common.secagg.kinds import TRAINING
from blindsum_server.coordinator import Coordinator

# Makes a site's engine, given a function that may alter its dataset.
Engines: TypeAlias = Callable[[Setup, Callable[[Any], Any]], Engine]


class InlineWorker:
    """Blocks the event loop, so that torch's global state serves one site at a time."""

    def __init__(
        self,
        setup: Setup,
        bad: Misbehaviour | None = None,
        engines: Engines = make_engine,
        split: Split | None = None,
    ) -> None:
        self._site, self._bad, self._split = setup.site, bad or Misbehaviour({}, []), split
        setup = setup.model_copy(update={"data_key": split.data_key}) if split else setup
        self._engine = engines(setup, self._alter)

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
        vars(self).pop("_engine", None)  # It refers back to this, and holds a model and the data.

    def _alter(self, dataset: Any) -> Any:
        own = dataset if self._split is None else self._split.alter(self._site, dataset)
        return self._bad.data(self._site, own)


def run(
    simulated: SimulatedFederation,
    out: Path,
    show: Show,
    bad: Misbehaviour,
    engines: Engines = make_engine,
    workers: WorkerFactory | None = None,
) -> tuple[Summary, str]:
    """`workers` can compute elsewhere, while the daemons stay here."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # A notebook has a loop of its own, which cannot be entered again.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(run, simulated, out, show, bad, engines, workers).result()
    split = simulated.data if isinstance(simulated.data, Split) else None
    workers = workers or functools.partial(InlineWorker, bad=bad, engines=engines, split=split)
    population = Population(simulated, workers, bad, make_log(sys.stderr, level="warning"))
    # With other engines, the coordinator's warnings about training would not be about the job.
    log = make_log(sys.stderr, level="warning" if engines is make_engine else "error")
    return asyncio.run(_run(simulated, out, show, population, log.bind(at="coordinator")))


async def _run(
    simulated: SimulatedFederation, out: Path, show: Show, population: Population, log: Log
) -> tuple[Summary, str]:
    connect_cohort = population.connect_cohort if simulated.on_demand else None
    coordinator = Coordinator(simulated.server, log, timers=False, connect_cohort=connect_cohort)
    population.sessions = coordinator.sessions
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(population.close)
        stack.push_async_callback(coordinator.close)
        for name, folder in simulated.sites.items():
            population.connect(name, folder)
        weights = simulated.root / "weights.safetensors"
        weights.write_bytes(simulated.submission.weights)
        study = coordinator.parse(ANALYST, simulated.submission.package)
        simulated.approve(study)
        await coordinator.submit(study, weights)
        async for lines, summary in coordinator.watch(study.id, 0):
            show(lines, summary)
        return summary, write_results(out, coordinator.export(study.id).files())
