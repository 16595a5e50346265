"""The engine `inline`: the real coordinator and sites, taking turns in one process."""

import asyncio
import concurrent.futures
import contextlib
import functools
import sys
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from blindsum.jobs.results import write_results
from blindsum.simulation.federation import ANALYST, Show, SimulatedFederation
from blindsum.simulation.misbehaviour import Misbehaviour
from blindsum.simulation.population import Population
from blindsum.simulation.split import Split
from blindsum_client.executors.factory import make_executor
from blindsum_client.executors.interface import Executor, Prepared, Request, Setup
from blindsum_client.worker.supervisor import WorkerFactory
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.arrays import Array, Floats
from blindsum_common.results.summary import Summary
from blindsum_common.runtime.log import Log, make_log
from blindsum_server.coordinator import AlgorithmFactory, Coordinator, registered_algorithm

Result = TypeVar("Result")
# Makes a site's executor, given a function that may alter its dataset.
Executors: TypeAlias = Callable[[Setup, Callable[[Any], Any]], Executor]


class InlineWorker:
    """A worker that blocks the event loop, so that torch's state serves one site at a time."""

    def __init__(
        self,
        setup: Setup,
        bad: Misbehaviour | None = None,
        executors: Executors = make_executor,
        split: Split | None = None,
    ) -> None:
        self._site, self._bad, self._split = setup.site, bad or Misbehaviour({}, []), split
        setup = setup.model_copy(update={"data_key": split.data_key}) if split else setup
        self._executor = executors(setup, self._alter)

    async def prepare(self) -> Prepared:
        return self._executor.prepare()

    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        for name, data in inputs.items():
            self._executor.load(name, data)
        vector = np.empty(length)
        self._executor.compute(request, vector)
        trains = request.query == TRAINING
        return self._bad.update(self._site, request.round, vector) if trains else vector

    async def commit(self) -> None:
        self._executor.commit()

    async def close(self) -> None:
        vars(self).pop("_executor", None)  # It refers back to this, and holds a model and the data.

    def _alter(self, dataset: Any) -> Any:
        own = dataset if self._split is None else self._split.alter(self._site, dataset)
        return self._bad.data(self._site, own)


def run(
    simulated: SimulatedFederation,
    out: Path,
    show: Show,
    bad: Misbehaviour,
    executors: Executors = make_executor,
    workers: WorkerFactory | None = None,
    algorithms: AlgorithmFactory = registered_algorithm,
) -> tuple[Summary, str]:
    """Run the job and write its results. Other `workers` can compute away from the daemons."""
    split = simulated.data if isinstance(simulated.data, Split) else None
    workers = workers or functools.partial(InlineWorker, bad=bad, executors=executors, split=split)
    population = Population(simulated, workers, bad, make_log(sys.stderr, level="warning"))
    # With other executors, the coordinator's warnings about training would not be about the job.
    log = make_log(sys.stderr, level="warning" if executors is make_executor else "error")
    return _complete(_run(simulated, out, show, population, algorithms, log.bind(at="coordinator")))


def _complete(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine to its end. An interrupt cancels it.

    A notebook has a loop of its own, which cannot be entered again, so there it runs in a thread.
    """
    try:
        is_in_a_loop = asyncio.get_running_loop().is_running()
    except RuntimeError:
        is_in_a_loop = False
    if not is_in_a_loop:
        return asyncio.run(coroutine)
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)

    async def outcome() -> Result:
        return await task

    def run_loop() -> Result:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(outcome())

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run_loop).result()
        except KeyboardInterrupt:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(task.cancel)
            raise


async def _run(
    simulated: SimulatedFederation,
    out: Path,
    show: Show,
    population: Population,
    algorithms: AlgorithmFactory,
    log: Log,
) -> tuple[Summary, str]:
    connect_cohort = population.connect_cohort if simulated.on_demand else None
    coordinator = Coordinator(
        simulated.server, log, timers=False, connect_cohort=connect_cohort, algorithms=algorithms
    )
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
