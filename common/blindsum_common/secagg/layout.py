"""The numbers of a plan that follow from the job: threshold, bounds, noise, scales and weights.

The coordinator fills them in with this code, and each site runs it again and compares.
"""

import math
from dataclasses import dataclass

from blindsum_common.compression.projection import projected_length
from blindsum_common.compression.rotation import padded
from blindsum_common.errors import ProtocolError
from blindsum_common.job.spec import MAX_CLIP, MIN_CLIP, Job
from blindsum_common.job.study import Study
from blindsum_common.metrics import Scorecard
from blindsum_common.secagg import quantization
from blindsum_common.secagg.kinds import (
    DISTANCES,
    EVALUATION,
    FINAL_EVALUATION,
    HISTOGRAMS,
    KIND_NAMES,
    STATISTICS,
    TRAINING,
    Kind,
)
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.settings.compression import MIN_NOISE_STEPS
from blindsum_common.tabular.histograms import DISTANCES_BOUND, Histograms
from blindsum_common.tabular.statistics import statistics_shape
from blindsum_common.tasks.table import TableTask
from blindsum_common.v1.sum_pb2 import Plan, Segment

MAX_UNITS = 10**9
MAX_RANGE = 2.0**120
# The last segment of a sum without noise: for each other one, how many sites overflowed it. A site
# overflows when a value, before weighting, exceeds the range. It then sends `ring.scrambled`.
OVERFLOW = "overflow"
# The last segment under adaptive clipping: a half for an update within the norm, else minus a half.
UNCLIPPED = "unclipped"

_FINEST_NOISE_STEPS = 1024
_UNCLIPPED_SHARE = 0.05


@dataclass(frozen=True)
class Part:
    """A segment before it has noise or a scale."""

    name: str
    length: int
    bound: float = math.inf
    share: float = 1.0  # Of 1/sigma^2: the parts of a sum are together one mechanism.


def threshold(job: Job, sites: int) -> int:
    """The fewest of a roster whose sum may be opened."""
    if not job.masked:
        return job.group_size if job.aggregation.grouped else job.min_sites
    return max(2 * sites // 3 + 1, (sites + job.privacy.colluders) // 2 + 1, job.min_sites)


def honest_sites(job: Job, sites: int) -> int:
    """How many of a roster's sites are counted on to make up one noise between them."""
    return threshold(job, sites) - job.privacy.colluders if job.shares_noise else 1


def is_noised(job: Job, kind: Kind) -> bool:
    """Whether the gate adds noise. Local DP-SGD has had its own, and is weighted instead."""
    return job.privacy.enabled and not (kind == TRAINING and job.noises_locally)


def complete(study: Study, draft: Plan) -> Plan:
    """The plan that follows from the coordinator's choices in `draft`."""
    job = study.job
    plan = Plan(
        number=draft.number,
        kind=draft.kind,
        round=draft.round,
        inputs=draft.inputs,
        roster=draft.roster,
        job_digest=study.digest,
        colluders=job.privacy.colluders,
        threshold=threshold(job, len(draft.roster)),
    )
    if plan.threshold > len(plan.roster):
        raise ProtocolError(f"a roster of {len(plan.roster)} is below its threshold")
    if plan.kind == TRAINING and job.privacy.clip is not None:
        adaptive = job.privacy.enabled and job.privacy.clip_quantile is not None
        plan.clip = draft.clip if adaptive else job.privacy.clip
        if not MIN_CLIP <= plan.clip <= MAX_CLIP:
            raise ProtocolError("the clip norm is out of range")
    if draft.resolution and plan.kind in (EVALUATION, FINAL_EVALUATION):
        if not 1 <= draft.resolution <= MAX_RANGE:
            raise ProtocolError("the resolution is out of range")
        plan.resolution = draft.resolution
    if is_noised(job, plan.kind):
        if not 0 < draft.noise_multiplier < 1e9:
            raise ProtocolError("the noise multiplier is out of range")
        plan.noise_multiplier = draft.noise_multiplier
        _share_noise(job, plan, set(draft.unconfirmed))
        _lay_out_noised(job, plan, parts(study, plan))
    else:
        plan.ranges.extend(draft.ranges)
        _lay_out_exact(plan, parts(study, plan))
    if plan.kind == TRAINING:
        if quantization.tracks_scale(job):
            if not 0 <= draft.expected_norm <= MAX_RANGE:
                raise ProtocolError("the expected norm is out of range")
            plan.expected_norm = draft.expected_norm
        quantization.narrow(job, plan)
    return plan


def parts(study: Study, plan: Plan) -> list[Part]:
    job, manifest = study.job, study.manifest
    if plan.kind == STATISTICS and isinstance(job.task, TableTask):
        length, bound = statistics_shape(job.task)
        return [Part("moments", length, bound if job.privacy.enabled else math.inf)]
    if plan.kind in (HISTOGRAMS, DISTANCES):
        whole = Histograms(job)
        length, bound = (
            (whole.length, whole.bound) if plan.kind == HISTOGRAMS else (2, DISTANCES_BOUND)
        )
        return [Part(KIND_NAMES[plan.kind], length, bound if job.privacy.enabled else math.inf)]
    if plan.kind != TRAINING:
        card = Scorecard(job, resolution(job, plan))
        return [Part("scores", card.length, card.bound)]
    length = first_length(study, plan.round)
    length = padded(length) if job.rotates else length
    if job.privacy.unit == "site":
        if job.privacy.clip_quantile is None:
            return [Part("update", length, plan.clip)]
        return [
            Part("update", length, plan.clip, 1 - _UNCLIPPED_SHARE),
            Part(UNCLIPPED, 1, 0.5, _UNCLIPPED_SHARE),
        ]
    clipped = plan.clip and not job.noises_locally
    # Each buffer has its own range: a variance of thousands must not coarsen a small one.
    return [
        Part("weights", length, plan.clip if clipped else math.inf),
        *(Part(f"buffer {tensor.name}", tensor.size) for tensor in manifest.of("buffer")),
    ]


def first_length(study: Study, round: int) -> int:
    """Of training's first segment, before any rotation. Site privacy clips buffers with weights."""
    buffers = study.manifest.buffer_count if study.job.privacy.unit == "site" else 0
    return projected_length(study.job, study.trained, round) + buffers


def resolution(job: Job, plan: Plan) -> float:
    """Expected validation units over the noise in the total of a unit vector."""
    if not job.privacy.enabled:
        return math.inf
    noise = _share(plan) * math.sqrt(shares_added(plan))
    return plan.resolution or resolution_of(job, _declared(plan), len(plan.roster), noise)


def resolution_of(job: Job, declared: int, sites: int, total_noise: float) -> float:
    held_out = job.training.validation
    return (declared * held_out / (1 - held_out) or sites) / total_noise


def noise_factor(job: Job, roster: int, sites: int, unconfirmed: int) -> float:
    """The noise in a total over so many sites, as a multiple of the noise that was charged.

    They are in sums of `roster` sites each, and the unconfirmed ones add the whole noise.
    """
    return math.sqrt(unconfirmed + (sites - unconfirmed) / honest_sites(job, roster))


def weights(job: Job, plan: Plan) -> dict[str, float]:
    """What each site multiplies its vector by. With noise from the gate that is always 1."""
    if plan.kind != TRAINING or is_noised(job, plan.kind):
        return {keys.site: 1.0 for keys in plan.roster}
    cap = max(job.aggregation.max_weight, 1 / len(plan.roster))
    found, weight_left, units_left = {}, 1.0, _declared(plan)
    for keys in sorted(plan.roster, key=lambda keys: -keys.units):
        found[keys.site] = min(cap, weight_left * keys.units / units_left) if keys.units else 0.0
        weight_left -= found[keys.site]
        units_left -= keys.units
    return found


def _declared(plan: Plan) -> int:
    return sum(keys.units for keys in plan.roster)


def _share_noise(job: Job, plan: Plan, unconfirmed: set[str]) -> None:
    """The fewest honest sites make up the whole noise, unless every site adds all of it."""
    if job.shares_noise:
        plan.unconfirmed.extend(keys.site for keys in plan.roster if keys.site in unconfirmed)
    shared = len(plan.unconfirmed) < len(plan.roster)
    plan.noise_shares = honest_sites(job, len(plan.roster)) if shared else 1


def _share(plan: Plan) -> float:
    """The standard deviation of one share of the noise, for a sensitivity of 1."""
    return plan.noise_multiplier / math.sqrt(plan.noise_shares)


def _most_units(job: Job, plan: Plan) -> float:
    """A public bound on how many clipped contributions are in a noised total."""
    if not job.privacy.per_example:
        return len(plan.roster)
    # Sites declare their training part, and the validation part can be the larger one.
    held_out = job.training.validation if plan.kind in (EVALUATION, FINAL_EVALUATION) else 0.0
    # A declared size is at least its own noise, so the true one is not ten times as large.
    return 10 * _declared(plan) * max(1.0, held_out / (1 - held_out))


def _lay_out_noised(job: Job, plan: Plan, pieces: list[Part]) -> None:
    shares = shares_added(plan)
    units = _most_units(job, plan)
    for bits in (32, 64):
        segments = []
        for part in pieces:
            noise = _share(plan) * part.bound / math.sqrt(part.share)
            limit = part.bound * units + 10 * noise * math.sqrt(shares)
            step = _power_of_two(max(noise / _FINEST_NOISE_STEPS, limit / 2 ** (bits - 2)))
            segments.append(
                Segment(
                    name=part.name,
                    length=part.length,
                    bound=part.bound,
                    noise=noise,
                    step=step,
                    limit=limit,
                )
            )
        if all(segment.noise >= MIN_NOISE_STEPS * segment.step for segment in segments):
            plan.bits = bits
            plan.segments.extend(segments)
            return
    raise ProtocolError("the noise is too fine for a 64-bit ring")


def _lay_out_exact(plan: Plan, pieces: list[Part]) -> None:
    if len(plan.ranges) != len(pieces) or not all(1 <= r <= MAX_RANGE for r in plan.ranges):
        raise ProtocolError("the ranges do not fit the segments")
    sites = len(plan.roster)
    # Training's weights add up to 1. The other sums are short, so they can afford a wide ring.
    plan.bits, total_weight = (32, 1) if plan.kind == TRAINING else (64, sites)
    for part, largest in zip(pieces, plan.ranges, strict=True):
        step = _power_of_two(largest * total_weight / 2 ** (plan.bits - 2))
        limit = largest * total_weight + sites * step
        plan.segments.add(
            name=part.name, length=part.length, bound=part.bound, step=step, limit=limit
        )
    plan.segments.add(name=OVERFLOW, length=len(pieces), bound=math.inf, step=1, limit=sites)


def _power_of_two(least: float) -> float:
    """Dividing by a power of two is exact."""
    fraction, exponent = math.frexp(least)
    return least if fraction == 0.5 else math.ldexp(1, exponent)
