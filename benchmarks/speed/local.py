"""What a site does by itself: private gradients beside Opacus, and loading large tables."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from networks import Images
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from blindsum.jobs.submission import Submission
from blindsum_client.executors.interface import LocalNoise, Request, Setup
from blindsum_client.executors.pytorch.executor import TorchExecutor
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.job.kinds import queries_of
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.privacy.calibration import calibrate
from blindsum_common.privacy.padding import most_training_units

HERE = Path(__file__).parent
BATCH, STEPS, TURNS = 256, 10, 5
MODES = ("hooks", "ew", "functorch", "ghost")


def gradient_step(network: str) -> dict[str, float]:
    """Seconds for a step of DP-SGD on one thread, by Blindsum and by each of Opacus's modes."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    task = Images(network)
    with tempfile.TemporaryDirectory() as folder:
        runs = {"Blindsum": _ours(network, len(task.data(Path())), Path(folder))}
        runs |= {mode: _opacus(task.model(), task.data(Path()), mode) for mode in MODES}
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(TURNS + 1):
            for name, run in runs.items():
                began = time.process_time()
                run()
                times[name].append((time.process_time() - began) / STEPS)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def _ours(network: str, count: int, folder: Path) -> Callable[[], None]:
    job = Job.model_validate(
        {
            "name": "step",
            "dataset": "step",
            "task": {
                "kind": "python",
                "entry": "networks.py:Images",
                "options": {"network": network},
            },
            "training": {"algorithm": "fedavg", "batch_size": BATCH, "validation": 0},
        }
    )
    package = Submission.build(job, HERE).package
    places = {"code": HERE, "state": folder, "data": folder, "person": None, "data_key": "00" * 16}
    executor = TorchExecutor(
        Setup(site="a", job=package.job, manifest=package.manifest, split_key="00" * 16, **places)
    )
    executor.prepare()
    model = FlatModel(Manifest.model_validate_json(package.manifest))
    model.weights[:] = np.random.default_rng(0).normal(0, 0.03, len(model.weights))
    executor.load("model", model.data)
    noise = LocalNoise(sigma=1, rate=BATCH / count, steps=STEPS, expected_units=BATCH)
    # The bound that a site's gate would derive, had it declared its true size.
    queries = queries_of(executor.job, executor.manifest)
    most = most_training_units(count, calibrate(executor.job, [*queries.values()]).count_noise)
    request = Request(query=TRAINING, round=1, clip=1, local_noise=noise, padded_units=most)
    return lambda: executor.compute(request, np.empty(len(model.weights)))


def _opacus(model: nn.Module, data: TensorDataset, mode: str) -> Callable[[], None]:
    loss: Any = nn.CrossEntropyLoss()
    model, optimizer, *rest, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        criterion=loss,
        data_loader=DataLoader(data, BATCH),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )

    def run() -> None:
        for _, (images, labels) in zip(range(STEPS), loader, strict=False):
            optimizer.zero_grad()
            (rest[0] if rest else loss)(model(images), labels).backward()
            optimizer.step()

    return run


def table_loading(rows: int, unit: str = "person") -> dict[str, float]:
    """Time a worker on a registered table of made-up rows, under person or record privacy.

    Gives the CPU seconds to `load` it, of `read_csv` on the same columns, and of the worker's whole
    `prepare`, each the median of three fresh processes; and the `megabytes` that loading adds.
    """
    command = [sys.executable, HERE / "loading.py", str(rows), unit]
    figures: dict[str, float] = json.loads(subprocess.check_output(command))
    return figures
