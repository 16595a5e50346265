"""The engine `ray`: sites' data and training are on a Ray cluster, and their daemons stay here.

There is an actor for each of the cluster's processors, and each site stays with one of them.
"""

import contextlib
import functools
import logging
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from blindsum.simulation import inline
from blindsum.simulation.federation import Show, SimulatedFederation
from blindsum.simulation.misbehaviour import Misbehaviour
from blindsum.simulation.split import Split
from blindsum_client.executors.interface import Prepared, Request, Setup, WorkError
from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import BlindsumError, missing_extra
from blindsum_common.results.summary import Summary
from blindsum_common.storage.files import private_folder
from blindsum_common.tasks.bundle import write_bundle


class WorkerActor:
    """A Ray actor that runs the workers of several sites."""

    def __init__(self, code: Mapping[str, bytes], split: Split | None) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="blindsum-")
        self._root = Path(self._scratch.name)
        self._split = split
        self._workers: dict[str, inline.InlineWorker] = {}
        write_bundle(code, private_folder(self._root / "code"))

    async def open(self, setup: Setup, content: bytes | None) -> None:
        """Create a site's worker on this node.

        `content` is the site's data file. If it is None, the data must be at their path on this
        node.
        """
        folder = private_folder(self._root / setup.site.encode().hex())
        places = {"code": self._root / "code", "state": private_folder(folder / "state")}
        if content is not None:
            places["data"] = private_folder(folder / "data") / setup.data.name
            places["data"].write_bytes(content)
        moved = setup.model_copy(update=places)
        self._workers[setup.site] = inline.InlineWorker(moved, split=self._split)

    async def call(self, site: str, method: str, *arguments: Any) -> Any:
        """Call a site's worker, and return (result, None), or (None, a WorkError's arguments)."""
        try:
            return await getattr(self._workers[site], method)(*arguments), None
        except WorkError as error:
            return None, (error.kind, str(error), error.trace)

    async def leave(self, site: str) -> None:
        """Close a site's worker, if it has one here."""
        if worker := self._workers.pop(site, None):
            await worker.close()

    async def clean(self) -> None:
        """Delete this actor's copies of code, data and state."""
        self._scratch.cleanup()


class RayWorker:
    """A `Worker` that forwards each call to the actor that hosts its site."""

    def __init__(self, setup: Setup, hosts: Sequence[Any], sends_data: bool) -> None:
        self._setup = setup
        self._sends_data = sends_data
        self._host = hosts[zlib.crc32(setup.site.encode()) % len(hosts)]

    async def prepare(self) -> Prepared:
        data = self._setup.data
        content = data.read_bytes() if self._sends_data and data.is_file() else None
        with _ray_errors_as_crashes():
            await self._host.open.remote(self._setup, content)
        prepared: Prepared = await self._call("prepare")
        return prepared

    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        vector: Floats = await self._call("compute", inputs, request, length)
        return vector

    async def commit(self) -> None:
        await self._call("commit")

    async def close(self) -> None:
        with contextlib.suppress(WorkError), _ray_errors_as_crashes():
            await self._host.leave.remote(self._setup.site)

    async def _call(self, method: str, *arguments: Any) -> Any:
        with _ray_errors_as_crashes():
            result, failure = await self._host.call.remote(self._setup.site, method, *arguments)
        if failure:
            raise WorkError(*failure)
        return result


def run(
    simulated: SimulatedFederation, out: Path, show: Show, bad: Misbehaviour, address: str | None
) -> tuple[Summary, str]:
    """Simulate a job on the Ray cluster at `address`, or on a local one.

    Returns the job's last summary, and a message that says what was written to `out`.
    """
    # Ray reads these as it is imported. The second keeps a local cluster on loopback.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
    except ImportError:
        raise missing_extra("The engine ray needs an extra", "ray") from None
    own = not ray.is_initialized()
    try:
        if own and address:
            ray.init(address, logging_level=logging.ERROR)
        elif own:
            with without_api_server():
                # Ray would ask Google's metadata service about a TPU that it found.
                ray.init("local", resources={"TPU": 0}, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise BlindsumError(f"Cannot start or reach Ray: {error}") from None
    data, job = simulated.data, simulated.submission.job
    split = data if isinstance(data, Split) and job.task.executor != "tabular" else None
    actor: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(WorkerActor)
    count = max(min(int(ray.available_resources().get("CPU", 1)), len(data)), 1)
    hosts = [actor.remote(dict(simulated.submission.package.files), split) for _ in range(count)]
    try:
        workers = functools.partial(RayWorker, hosts=hosts, sends_data=split is None)
        return inline.run(simulated, out, show, bad, workers=workers)
    finally:
        ray.wait([host.clean.remote() for host in hosts], num_returns=count, timeout=10)
        for host in hosts:
            ray.kill(host)
        if own:
            ray.shutdown()


@contextlib.contextmanager
def without_api_server() -> Iterator[None]:
    """Keep a head node that starts meanwhile from running Ray's API server.

    That process asks the metadata services of three clouds where it is, even with the dashboard
    and usage reporting off, and Ray has no setting against it. Actors do not need it.
    """
    from ray._private.node import Node

    start = vars(Node).get("start_api_server")
    if start is None:
        raise BlindsumError(
            "This version of Ray cannot be kept from contacting other hosts. Install Ray 2.61, "
            "or start a cluster yourself and name it with --ray-address."
        )
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = start  # type: ignore[method-assign]


@contextlib.contextmanager
def _ray_errors_as_crashes() -> Iterator[None]:
    """Report a failure of Ray as a crash of the site's worker."""
    from ray.exceptions import RayError

    try:
        yield
    except RayError as error:
        raise WorkError("crash", f"Ray lost the site's worker: {error}") from None
