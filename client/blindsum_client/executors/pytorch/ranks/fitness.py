"""Checking that training on several ranks would compute the same as training on one."""

import secrets

import numpy as np
from blake3 import blake3

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.checks.coverage import has_batch_norm, overrides
from blindsum_client.executors.pytorch.model.batches import contents, form
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.opening import OpenedTask
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_common.tasks.python import PythonTask

# About how many examples to compare when no privacy guarantee depends on the comparison.
_SPOT_CHECKS = 256


def single_rank_reason(context: TrainingContext) -> str | None:
    """Return the reason why the job must train on one rank, or None if it can use several."""
    job, model = context.job, context.model
    if not isinstance(job.task, PythonTask):
        return "it is not a Python task"
    if job.compression.method in ("submodel", "distill"):
        return f"it uses {job.compression.method}"
    if job.privacy.per_example:  # Record and person DP refuse or freeze all of the below.
        return None
    if job.training.is_local and overrides(context.task, "train"):
        return "it has its own Task.train"
    if has_batch_norm(model) or not dict(model.named_buffers()).keys().isdisjoint(
        model.state_dict()
    ):
        return "its model has BatchNorm or buffers"
    if any(getattr(layer, "sparse", False) is True for layer in model.modules()):
        return "its model has sparse gradients"
    return None


def data_digest(opened: OpenedTask, seed: int) -> str:
    """Hash the examples, so that ranks can check that each index names the same example.

    Otherwise one record could be sampled under two indices, and move a sum by twice the bound. A
    hash of the files would miss a task that lists them in another order in each process. `seed` is
    a secret of the ranks, since a dataset may keep what it draws on first being read.
    """
    context, hasher = opened.context, blake3()
    indices = np.sort(opened.parts.whole.examples)
    hasher.update(len(indices).to_bytes(8, "little"))
    if not context.job.privacy.per_example:
        indices = indices[:: len(indices) // _SPOT_CHECKS + 1]
    with seeded(seed, context.device, context.generators):
        for index in indices.tolist():
            try:
                example = context.examples.alone(index)
            except TASK_ERRORS:
                example = None
            try:
                parts = [ascii(form(example)).encode(), *contents(example)]
            except TASK_ERRORS:  # What cannot be compared counts as different.
                parts = [secrets.token_bytes(16)]
            hasher.update(ascii((index, *map(len, parts))).encode() + b"".join(parts))
    return hasher.hexdigest()
