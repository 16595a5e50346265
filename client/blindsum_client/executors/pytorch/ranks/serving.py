"""The main loop of ranks other than 0: open the data, and compute what rank 0 asks for."""

from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from blindsum_client.executors.pytorch.model.loading import TaskCode
from blindsum_client.executors.pytorch.opening import open_site
from blindsum_client.executors.pytorch.ranks import wire
from blindsum_client.executors.pytorch.ranks.fitness import data_digest
from blindsum_client.executors.pytorch.ranks.share import RankGradients
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest
from blindsum_common.tasks.bundle import write_bundle
from blindsum_common.tasks.python import PythonTask


def serve(line: bytes, folder: Path) -> NoReturn:
    """Join the process group that the greeting in `line` describes, and serve it for ever.

    `folder` is created only if the greeting carries the task's code, which is then written there.
    """
    greeting = wire.RankSettings.model_validate_json(line)
    setup, rank, place = greeting.setup, greeting.rank, greeting.store
    job, manifest = Job.model_validate_json(setup.job), Manifest.model_validate_json(setup.manifest)
    if not isinstance(job.task, PythonTask):
        raise InputError("Only Python tasks train on several ranks.")
    store = dist.FileStore(str(place)) if isinstance(place, Path) else dist.TCPStore(*place)
    if greeting.code:
        folder.mkdir(mode=0o700)
        write_bundle({name: bytes.fromhex(data) for name, data in greeting.code.items()}, folder)
    code = TaskCode(job.task, folder if greeting.code else setup.code)
    with code.active():
        opened = open_site(setup, job, manifest, code, lambda dataset: dataset)
        context = opened.context
        share = RankGradients(context)
        store.set(wire.ready_key(rank), data_digest(opened, greeting.seed))
        wire.join(store, rank, setup.ranks.size, context.device)
        while True:
            order = wire.receive(wire.RankRequest, 0)
            share.synchronise(order)
            context.skipped.clear()
            total, outcome = share.compute(order)
            context.skipped.log(f"Rank {rank} of {setup.site}")
            wire.send(outcome, 0)
            dist.reduce(total, 0)
