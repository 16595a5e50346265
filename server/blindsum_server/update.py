"""From an opened training total to the next model. Only public numbers divide the total."""

import dataclasses
import math

import numpy as np

from blindsum.arrays import Array, Floats, strides
from blindsum.errors import BlindsumError
from blindsum.job.spec import MAX_CLIP, MIN_CLIP, Job
from blindsum.manifest import FlatModel
from blindsum.sums import layout, ring
from blindsum_server import optimisers
from blindsum_server.checkpoint import Checkpoint
from blindsum_server.totals import Total

# As in Andrew et al. 2021, "Differentially Private Learning with Adaptive Clipping".
_CLIP_RATE = 0.2


def advance(job: Job, before: Checkpoint, total: Total) -> Checkpoint:
    """The checkpoint after one more round. `before` stays as it is, whatever happens."""
    manifest, progress = before.model.manifest, before.progress.model_copy(deep=True)
    progress.round += 1
    for site in total.survivors:
        progress.rounds_done[site] = progress.rounds_done.get(site, 0) + 1
    divisor, split = _divisor(job, total), manifest.weight_count

    def mean(span: slice) -> Floats:
        values = ring.reals(total.integers, total.plan, span)
        values /= divisor
        return values

    model, average = FlatModel(manifest), None
    state: dict[str, Array] = {}
    if progress.round > job.training.rounds * (1 - job.training.average) + 1e-9:
        progress.averaged += 1
        average = np.empty(split)
    for piece in strides(split):
        earlier = {name: values[piece] for name, values in before.optimiser.items()}
        with np.errstate(over="ignore", invalid="ignore"):
            model.weights[piece], later = optimisers.step(
                job.training, progress.round, before.model.weights[piece], mean(piece), earlier
            )
        if not np.isfinite(model.weights[piece]).all():
            raise BlindsumError("training has diverged. Lower the learning rate")
        state = state or {name: np.empty(split) for name in later}
        for name, values in later.items():
            state[name][piece] = values
        if average is not None:
            old = 0.0 if before.average is None else before.average[piece]
            average[piece] = old + (model.weights[piece].astype(float) - old) / progress.averaged

    end = split + manifest.buffer_count
    model.buffers[:] = before.model.buffers + mean(slice(split, end))
    for info, span in manifest.spans("buffer"):
        if info.name.endswith("running_var"):  # Noise and rounding can take it below zero.
            np.maximum(model.buffers[span], 0, out=model.buffers[span])

    quantile = job.privacy.clip_quantile
    if quantile is not None and total.plan.segments[-1].name == layout.UNCLIPPED:
        unclipped = min(max(float(mean(slice(end, end + 1))[0]) + 0.5, 0.0), 1.0)
        clip = progress.clip * math.exp(_CLIP_RATE * (quantile - unclipped))
        progress.clip = min(max(clip, MIN_CLIP), MAX_CLIP)

    return dataclasses.replace(
        before, progress=progress, model=model, optimiser=state, average=average
    )


def _divisor(job: Job, total: Total) -> float:
    if not layout.is_noised(job, total.plan.kind):
        weights = layout.weights(job, total.plan)
        return sum(weights[site] for site in total.survivors) or 1.0
    if job.privacy.per_example and job.privacy.sample_rate:
        units = sum(keys.units for keys in total.plan.roster if keys.site in total.survivors)
        return job.privacy.sample_rate * max(units, 1)
    return len(total.survivors)
