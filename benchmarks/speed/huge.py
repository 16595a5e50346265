"""One tensor above 2 GiB: submitted, sent to a site, masked, summed and fetched, all over TLS."""

import asyncio
import sys
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import safetensors.numpy
from blake3 import blake3
from ours import COMMAND
from trial import HERE, Trial

from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.results import write_results
from blindsum.simulation.federation import SimulatedFederation
from blindsum_client.daemon.run import Connection
from blindsum_client.daemon.site import Site
from blindsum_client.executors.interface import Prepared, Request
from blindsum_common.arrays import Array, Floats, strides
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest, TensorInfo
from blindsum_common.results.summary import MODEL_FILE
from blindsum_common.runtime.log import make_log


class Adding:
    """In place of a worker, for which torch would need several more copies. It adds 1."""

    received = b""

    async def prepare(self) -> Prepared:
        return Prepared(units=1, fingerprint="", report=[], warnings=[])

    async def compute(self, inputs: Mapping[str, Array], request: Request, length: int) -> Floats:
        self.received = blake3(inputs["model"].data).digest()
        return np.broadcast_to(1.0, length)

    async def commit(self) -> None:
        pass

    async def close(self) -> None:
        pass


def round_trip(trial: Trial) -> float:
    """The seconds from submission to the fetched model. Raises if a bit of it is wrong."""
    job = Job.model_validate(
        {
            "name": "huge",
            "dataset": "huge",
            "task": {"kind": "python", "entry": "task.py:Step", "options": {"size": 1}},
            "training": {"algorithm": "fedavg", "rounds": 1, "validation": 0},
            "privacy": {"unit": "none", "colluders": 0},
            "aggregation": {"min_sites": 1},
        }
    )
    simulated, worker = SimulatedFederation(trial.folder, job, HERE, {"site": HERE}), Adding()
    tensor = TensorInfo(name="vector", shape=(trial.size,), dtype="float32", role="weight")
    simulated.submission.package.manifest = Manifest(tensors=(tensor,)).model_dump_json()
    first = np.random.default_rng(0).random(trial.size, np.float32)
    trial.port = simulated.server.settings.port
    trial.start([*COMMAND, "server", "run", simulated.server.path], server=True)
    remote, began = CoordinatorClient(simulated.analyst.path), time.monotonic()
    job_id = remote.submit(
        replace(simulated.submission, weights=safetensors.numpy.save({"vector": first}))
    )

    async def serve() -> None:
        folder, log = simulated.sites["site"], make_log(sys.stderr, level="warning")
        site = Site(folder, lambda _: worker, log)
        dialling = asyncio.create_task(Connection(folder, site, log, asyncio.Event()).keep())
        await asyncio.to_thread(list, remote.watch(job_id))
        dialling.cancel()
        await site.close()

    asyncio.run(serve())
    write_results(out := trial.folder / "results", remote.fetch(job_id))
    seconds, last = time.monotonic() - began, safetensors.numpy.load_file(out / MODEL_FILE)
    if worker.received != blake3(first.view(np.uint8).data).digest() or not all(
        np.array_equal(last["vector"][piece], first[piece] + 1) for piece in strides(trial.size)
    ):
        raise RuntimeError("The tensor changed on its way.")
    return seconds
