"""Building a job's task at a site, checking it, and only then opening the data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blindsum_client.executors.failures import Skipped, failing
from blindsum_client.executors.interface import Failure, Prepared, Setup, WorkError
from blindsum_client.executors.pytorch.checks.coverage import (
    require_dp_compatible,
    require_persons,
    require_task_methods,
)
from blindsum_client.executors.pytorch.model.device import choose_device
from blindsum_client.executors.pytorch.model.loading import TaskCode
from blindsum_client.executors.pytorch.model.narrow import narrow_copy
from blindsum_client.executors.pytorch.model.roles import (
    build_manifest,
    build_model,
    require_same_manifest,
)
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.model.weights import Weights
from blindsum_client.executors.pytorch.parting import part
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.examples import Examples, require_indexing
from blindsum_client.executors.pytorch.training.probe import probe
from blindsum_client.executors.pytorch.yolo.task import Detection
from blindsum_client.executors.units import Parts
from blindsum_client.executors.versions import contents_of, fingerprint_of
from blindsum_common.compression import soft_labels
from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest
from blindsum_common.tasks.api import Task
from blindsum_common.tasks.yolo import YoloTask
from blindsum_common.text import count_of


@dataclass(frozen=True, eq=False)
class OpenedTask:
    """A task with its model built and checked, and its data opened and split."""

    context: TrainingContext
    trained: TrainingContext  # The same, or under `submodel` one with the narrower model.
    parts: Parts
    prepared: Prepared


def open_site(
    setup: Setup,
    job: Job,
    manifest: Manifest,
    code: TaskCode | None,
    alter: Callable[[Any], Any],
    registered: Path | None = None,
) -> OpenedTask:
    """`registered` is the dataset's own path, where `setup.data` may be its snapshot's."""
    device, choice = choose_device(setup.device)
    with seeded(job.seed, device):
        task = _build_task(job, manifest, code, registered)
    with seeded(job.seed, device):
        model, manifest = _checked_model(task, job, manifest)
        model = model.to(device)
    secret = bytes.fromhex(setup.data_key) if code and job.privacy.per_example else None
    with seeded(secret or job.seed, device):
        with failing("data", "Cannot open the dataset"):
            # The fingerprint stored for a job that splits by place leaves out linked subfolders.
            contents = contents_of(setup.data, through_links=not setup.split_by_place)
            dataset: Any = alter(task.data(setup.data))
        with failing("task", "Cannot use the dataset"):
            require_indexing(dataset)
            count = len(dataset)
        parts = part(task, dataset, setup, job, contents)
        units = parts.whole
    if not (count or job.privacy.enabled):
        raise WorkError("data", f"{setup.data} holds no usable examples.")

    skipped = Skipped()
    examples = Examples(dataset, device, skipped, job.privacy.enabled, task)
    context = TrainingContext(job, task, model, Weights(model, manifest), examples, device, skipped)
    trained = context
    with failing("model", "Cannot narrow the model"):
        if (shapes := compressor_for(job, manifest).trained) is not manifest:
            narrow = narrow_copy(model, shapes)
            trained = replace(context, model=narrow, weights=Weights(narrow, shapes))
    with seeded(None, device), torch.enable_grad(), context.guarded():
        broken = probe(context, units)
    report, warnings = [count_of(count, "example")], []
    if job.privacy.unit == "person":
        report[0] += f" of {count_of(len(units), 'person')}"
    if nameless := count - len(units.examples):
        warnings.append(f"No person is named for {count_of(nameless, 'example')}, left out.")
    if not count:
        warnings.append("The dataset has no examples.")
    bound = [*filter(None, [secret])]
    if secret and not setup.split_by_place:  # A task's own generator could change who is held out.
        bound.append(parts.validation.examples.tobytes())
    prepared = Prepared(
        units=len(parts.training),
        fingerprint=fingerprint_of(setup, contents, count, *bound),
        report=report,
        warnings=warnings,
        broken=broken and Failure.of(broken),
        device=choice,
    )
    return OpenedTask(context, trained, parts, prepared)


def _build_task(
    job: Job, manifest: Manifest, code: TaskCode | None, registered: Path | None
) -> Task:
    with failing("import", "Cannot load the task's code"):
        if isinstance(job.task, YoloTask):
            shapes = {info.name: info.shape for info in manifest.tensors}
            return Detection(job.task, shapes, registered)
        if code is None:
            raise InputError("The job came without it.")
        task_class = code.task_class(Task)  # type: ignore[type-abstract]
    with failing("task", "Cannot construct the task"):
        return code.construct(task_class)


def _checked_model(task: Task, job: Job, manifest: Manifest) -> tuple[nn.Module, Manifest]:
    """Build and check the model, and give its manifest, which under `distill` is not the job's."""
    with failing("task", "Cannot build the model"):
        model = build_model(task, job)
    with failing("model", "The model is refused"):
        require_dp_compatible(task, model, job)
        network = build_manifest(model, job)
        if job.compression.method == "distill":
            require_same_manifest(
                soft_labels.distill_manifest(
                    network, *soft_labels.parse_distill_manifest(manifest)
                ),
                manifest,
            )
        else:
            require_same_manifest(network, manifest)
            network = manifest
    with failing("task", "The task does not fit the job"):
        require_task_methods(task, job)
    with failing("persons", "The task does not fit the job"):
        require_persons(task, job)
    return model, network
