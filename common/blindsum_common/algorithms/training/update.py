"""The server update: from the totals of a round of training to the next model."""

import math
from dataclasses import replace

import numpy as np

from blindsum_common.algorithms.training import contributions, monitor, optimisers
from blindsum_common.algorithms.training.combining import GroupMeans, Update
from blindsum_common.algorithms.training.state import TrainingState, TrainingStep
from blindsum_common.arrays import Array, Floats, squared_norm, strides
from blindsum_common.compression.base import Compressor
from blindsum_common.compression.patch import apply_patch, make_dense_patch, make_patch
from blindsum_common.errors import BlindsumError
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.secagg.layout import MAX_RANGE
from blindsum_common.settings.job import JobSettings
from blindsum_common.settings.privacy import MAX_CLIP, MIN_CLIP
from blindsum_common.transport.public_input import Patch, PublicInput

# As in Andrew et al. 2021, "Differentially Private Learning with Adaptive Clipping".
_CLIP_RATE = 0.2
# A buffer's range is kept this many times as wide as its largest change so far.
_HEADROOM = 16


def server_update(
    compressor: Compressor, before: TrainingState, step: TrainingStep, aggregate: Aggregate
) -> TrainingState:
    """The state after one more round. If too few groups opened, the model stays as it was."""
    job, progress = compressor.job, before.progress
    signal = progress.signal + monitor.signal_in(aggregate, len(progress.signal))
    progress = progress.but(round=progress.round + 1, step=0.0, signal=signal)
    state = replace(before, progress=progress)
    scored = [(group, 0.0) for group in aggregate.spoiled]
    tolerate = job.aggregation.withstood(len(aggregate.totals), aggregate.impossible)
    if tolerate is None:
        state = replace(state, progress=progress.but(skipped=progress.skipped + 1))
        scored += [(total.survivors, 1.0) for total in aggregate.totals]
    else:
        means = GroupMeans(compressor, aggregate.totals)
        gram = means.gram() if job.aggregation.grouped else None
        if gram is not None:
            scored += zip(means.groups, contributions.group_scores(gram).tolist(), strict=True)
        combined, state = means.combine(gram, tolerate, state)
        mean, memory = means.decompressed(combined, step.codec)
        state = _step(job, replace(state, codec_memory=memory), mean)
        bits = max(total.plan.bits for total in aggregate.totals)
        state = _patched(compressor, before, state, bits, step.random)
    if job.aggregation.grouped:
        state = replace(state, progress=contributions.with_scores(job, state.progress, scored))
    return state


def _step(job: JobSettings, before: TrainingState, mean: Update) -> TrainingState:
    """Apply the server optimiser, a piece at a time, and adapt the clip."""
    manifest, progress = before.model.manifest, before.progress
    split, steps = manifest.weight_count, progress.round - progress.skipped
    model, average, distance = FlatModel(manifest), None, 0.0
    moments: dict[str, Array] = {}
    if progress.round > job.training.rounds * (1 - job.training.average) + 1e-9:
        progress = progress.but(averaged=progress.averaged + 1)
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
        distance = math.hypot(distance, math.sqrt(squared_norm(change)))
        moments = moments or {name: np.empty(split) for name in later}
        for name, values in later.items():
            moments[name][piece] = values
        if average is not None:
            old = 0.0 if before.average is None else before.average[piece]
            average[piece] = old + (model.weights[piece].astype(float) - old) / progress.averaged

    end = split + manifest.buffer_count
    moved = mean(slice(split, end))
    model.buffers[:] = before.model.buffers + moved
    for info, span in manifest.spans("buffer"):
        if info.name.endswith("running_var"):  # Noise and rounding can take it below zero.
            np.maximum(model.buffers[span], 0, out=model.buffers[span])
    progress = progress.but(step=distance, least_ranges=_least_ranges(manifest, moved))

    quantile = job.privacy.clip_quantile
    if quantile is not None and job.privacy.enabled:
        unclipped = min(max(float(mean(slice(end, end + 1))[0]) + 0.5, 0.0), 1.0)
        clip = progress.clip * math.exp(_CLIP_RATE * (quantile - unclipped))
        progress = progress.but(clip=min(max(clip, MIN_CLIP), MAX_CLIP))
    return replace(before, progress=progress, model=model, optimiser=moments, average=average)


def _least_ranges(manifest: Manifest, moved: Floats) -> tuple[float, ...]:
    """Ask for buffers' ranges, which follow the weights', to be widened before they overflow.

    An overflow costs every site the round's training, and a network can have hundreds of buffers.
    """
    changes = (float(np.abs(moved[span]).max(initial=0)) for _, span in manifest.spans("buffer"))
    return 0.0, *(min(_HEADROOM * change, MAX_RANGE) for change in changes)


def _patched(
    compressor: Compressor,
    before: TrainingState,
    after: TrainingState,
    bits: int,
    random: np.random.Generator,
) -> TrainingState:
    """Replace the new model by a near one that sites can get from the old by a small patch.

    If the totals came in a narrow ring, of so many `bits`, the change needs no more than that.
    """
    old, model = before.model, after.model
    if compressor.sends_patches:
        data = make_patch(old, model, compressor.patch_rank, random)
        if len(data) >= len(old.data):
            return replace(after, patches=())
        model = apply_patch(old, data)
    elif compressor.sends_dense_patch(bits):
        data = make_dense_patch(old, model, bits)
    else:
        return replace(after, patches=())
    base = before.patches[-1].digest if before.patches else PublicInput.of("model", old.data).digest
    patches = *before.patches, Patch(base, PublicInput.of("model", model.data).digest, data)
    while sum(len(patch.data) for patch in patches) >= len(old.data):
        patches = patches[1:]
    return replace(after, model=model, patches=patches)
