"""From the totals of a round of training to the next model."""

import dataclasses
import itertools
import math

import numpy as np

from blindsum_common.algorithms.training import contributions, monitor, optimisers
from blindsum_common.algorithms.training.coding import Coding
from blindsum_common.algorithms.training.combining import Means, Update
from blindsum_common.arrays import Array, Floats, squared_norm, strides
from blindsum_common.errors import BlindsumError
from blindsum_common.job.spec import MAX_CLIP, MIN_CLIP, Job
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.secagg.kinds import TRAINING
from blindsum_common.secagg.layout import MAX_RANGE
from blindsum_server.aggregation.collector import Aggregate
from blindsum_server.storage.checkpoint import Checkpoint

# As in Andrew et al. 2021, "Differentially Private Learning with Adaptive Clipping".
_CLIP_RATE = 0.2
# A narrow ring's scale follows the totals up at once, but down no faster than this.
_NORM_DECAY = 0.8
# A buffer's range is kept this many times as wide as its largest change so far.
_HEADROOM = 16


def advance(job: Job, before: Checkpoint, aggregate: Aggregate, coding: Coding) -> Checkpoint:
    """The checkpoint after one more round. `before` stays as it is, whatever happens."""
    after = dataclasses.replace(before, progress=before.progress.model_copy(deep=True))
    progress, grouped = after.progress, job.aggregation.grouped
    progress.round += 1
    for site in itertools.chain(aggregate.survivors, *aggregate.spoiled):
        progress.rounds_done[site] = progress.rounds_done.get(site, 0) + 1
    progress.step = 0.0
    monitor.note_signal(progress, aggregate)
    scored = [(group, 0.0) for group in aggregate.spoiled]
    tolerate = job.aggregation.withstood(len(aggregate.totals), aggregate.impossible)
    if tolerate is None:
        progress.skipped += 1
        scored += [(total.survivors, 1.0) for total in aggregate.totals]
    else:
        means = Means(job, aggregate.totals, coding.compared)
        gram = means.gram() if grouped else None
        if gram is not None:
            scored += zip(means.groups, contributions.group_scores(gram).tolist(), strict=True)
        length = sum(segment.length for segment in aggregate.totals[0].plan.segments)
        update = means.update(gram, tolerate, after)
        _step(job, before, after, coding.decode(update, length, after))
        coding.patch(after)
        norm = max(aggregate.norm, _NORM_DECAY * progress.expected_norm)
        progress.expected_norm = min(norm, MAX_RANGE)
    if grouped:
        contributions.record(job, progress, scored)
    return after


def _step(job: Job, before: Checkpoint, after: Checkpoint, mean: Update) -> None:
    manifest, progress = before.model.manifest, after.progress
    split, steps = manifest.weight_count, progress.round - progress.skipped
    model, average = FlatModel(manifest), None
    state: dict[str, Array] = {}
    if progress.round > job.training.rounds * (1 - job.training.average) + 1e-9:
        progress.averaged += 1
        average = np.empty(split)
    for piece in strides(split):
        earlier = {name: values[piece] for name, values in before.optimiser.items()}
        with np.errstate(over="ignore", invalid="ignore"):
            model.weights[piece], later = optimisers.step(
                job.training, steps, before.model.weights[piece], mean(piece), earlier
            )
        if not np.isfinite(model.weights[piece]).all():
            raise BlindsumError("training has diverged. Lower the learning rate")
        change = np.subtract(model.weights[piece], before.model.weights[piece], dtype=float)
        progress.step = math.hypot(progress.step, math.sqrt(squared_norm(change)))
        state = state or {name: np.empty(split) for name in later}
        for name, values in later.items():
            state[name][piece] = values
        if average is not None:
            old = 0.0 if before.average is None else before.average[piece]
            average[piece] = old + (model.weights[piece].astype(float) - old) / progress.averaged

    end = split + manifest.buffer_count
    moved = mean(slice(split, end))
    model.buffers[:] = before.model.buffers + moved
    _leave_room(progress.ranges.get(TRAINING, []), manifest, moved)
    for info, span in manifest.spans("buffer"):
        if info.name.endswith("running_var"):  # Noise and rounding can take it below zero.
            np.maximum(model.buffers[span], 0, out=model.buffers[span])

    quantile = job.privacy.clip_quantile
    if quantile is not None and job.privacy.enabled:
        unclipped = min(max(float(mean(slice(end, end + 1))[0]) + 0.5, 0.0), 1.0)
        clip = progress.clip * math.exp(_CLIP_RATE * (quantile - unclipped))
        progress.clip = min(max(clip, MIN_CLIP), MAX_CLIP)

    after.model, after.optimiser, after.average = model, state, average


def _leave_room(ranges: list[float], manifest: Manifest, moved: Floats) -> None:
    """Widen buffers' ranges, which follow the weights', before they overflow.

    An overflow costs every site the round's training, and a network can have hundreds of buffers.
    """
    for index, (_, span) in enumerate(manifest.spans("buffer") if ranges else (), 1):
        wanted = _HEADROOM * float(np.abs(moved[span]).max(initial=0))
        ranges[index] = min(max(ranges[index], wanted), MAX_RANGE)
