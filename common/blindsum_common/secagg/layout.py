"""The numbers of a plan that follow from the job: threshold, noise, scales and weights.

The coordinator fills them in with this code, and each site runs it again and compares.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from blindsum_common.errors import ProtocolError
from blindsum_common.privacy import padding
from blindsum_common.privacy.query import Parameters, Query, Segment
from blindsum_common.secagg import quantization
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.settings.columns import MAX_ROWS
from blindsum_common.settings.compression import MIN_NOISE_STEPS
from blindsum_common.settings.job import JobSettings
from blindsum_common.settings.privacy import MAX_CLIP, MIN_CLIP
from blindsum_common.v1.sum_pb2 import Plan, SegmentLayout

MAX_UNITS = 10**9
MAX_RANGE = 2.0**120
# The last segment of a sum without noise: for each other one, how many sites overflowed it. A site
# overflows when a value, before weighting, exceeds the range. It then sends random integers.
OVERFLOW = "overflow"

_FINEST_NOISE_STEPS = 1024
# A ring holds this many deviations of a total's noise. One value in 10^18 lies further out.
_DEVIATIONS = 9
# In a vector shorter than this, spare bits cost next to nothing, and show that a total is garbage.
_LEAST_NARROW_LENGTH = 256


class SumTerms(Protocol):
    """What the coordinator and every site know about a job before any of its sums."""

    @property
    def job(self) -> JobSettings: ...

    @property
    def digest(self) -> bytes: ...

    @property
    def queries(self) -> Mapping[str, Query]: ...


def threshold(job: JobSettings, sites: int, *, all_or_nothing: bool = False) -> int:
    """The fewest sites of a roster whose sum may be opened."""
    if not job.masked:
        return job.group_size if job.aggregation.grouped else job.min_sites
    least = max(2 * sites // 3 + 1, (sites + job.privacy.colluders) // 2 + 1, job.min_sites)
    return max(least, sites) if all_or_nothing else least


def honest_sites(job: JobSettings, sites: int, *, all_or_nothing: bool = False) -> int:
    """How many of a roster's sites are counted on to make up one noise between them."""
    if not job.shares_noise_among(sites):
        return 1
    return threshold(job, sites, all_or_nothing=all_or_nothing) - job.privacy.colluders


def suits_all_or_nothing(job: JobSettings, queries: Sequence[Query], lost_runs: int = 0) -> bool:
    """Whether to risk a sum that needs every site, in a job that has lost so many paid runs.

    A dropout then wastes a run, so the queries must have some to spare. Half of those are kept for
    the failures that no threshold survives, such as a restart of the coordinator.
    """
    spare = min(query.spare_runs for query in queries)
    drops_sites = job.training.over_selection and queries[0].update
    return _allows_all_or_nothing(job) and 2 * lost_runs < spare and not drops_sites


def _allows_all_or_nothing(job: JobSettings) -> bool:
    return job.privacy.enabled and job.aggregation.protocol == "masking"


def queries_in(terms: SumTerms, plan: Plan) -> list[Query]:
    """The queries that a plan names. Raises ProtocolError unless they can travel together."""
    names = set(plan.queries)
    if not names or len(names) < len(plan.queries) or not names <= terms.queries.keys():
        raise ProtocolError("the job has no such sum")
    queries = [terms.queries[name] for name in plan.queries]
    if len(queries) > 1 and any(query.update for query in queries):
        raise ProtocolError("a model update travels alone")
    return queries


def input_names(queries: Sequence[Query]) -> list[str]:
    """The public inputs of a sum, in the order in which its plan lists them."""
    return list(dict.fromkeys(name for query in queries for name in query.inputs))


def complete(terms: SumTerms, draft: Plan) -> Plan:
    """The plan that follows from the coordinator's choices in `draft`."""
    job, queries = terms.job, queries_in(terms, draft)
    update = queries[0].update
    plan = Plan(
        number=draft.number,
        queries=draft.queries,
        round=draft.round,
        inputs=draft.inputs,
        roster=draft.roster,
        job_digest=terms.digest,
        colluders=job.privacy.colluders,
        all_or_nothing=draft.all_or_nothing,
        threshold=threshold(job, len(draft.roster), all_or_nothing=draft.all_or_nothing),
    )
    if plan.all_or_nothing and not _allows_all_or_nothing(job):
        raise ProtocolError("only masking under differential privacy can be all or nothing")
    if plan.threshold > len(plan.roster):
        raise ProtocolError(f"a roster of {len(plan.roster)} is below its threshold")
    if update and update.clip is not None:
        plan.clip = draft.clip if update.adaptive_clip else update.clip
        if not MIN_CLIP <= plan.clip <= MAX_CLIP:
            raise ProtocolError("the clip norm is out of range")
    if draft.resolution and any(query.binned for query in queries):
        if not 1 <= draft.resolution <= MAX_RANGE:
            raise ProtocolError("the resolution is out of range")
        plan.resolution = draft.resolution
    if queries[0].noised_by_gate(job.privacy):
        sigmas = draft.noise_multipliers
        if len(sigmas) != len(queries) or not all(0 < sigma < 1e9 for sigma in sigmas):
            raise ProtocolError("the noise multiplier is out of range")
        plan.noise_multipliers.extend(sigmas)
        _share_noise(job, plan, set(draft.unconfirmed))
        _lay_out_noised(job, plan, queries)
    else:
        plan.ranges.extend(draft.ranges)
        _lay_out_exact(job, plan, queries)
    if update:
        if update.compressor.packing == quantization.RING:
            if not 0 <= draft.expected_norm <= MAX_RANGE:
                raise ProtocolError("the expected norm is out of range")
            plan.expected_norm = draft.expected_norm
        quantization.narrow(job, plan, update.compressor.packing)
    return plan


def parameters(job: JobSettings, plan: Plan, query: Query) -> Parameters:
    """The public values of a query's run in this plan, without its inputs."""
    resolution = math.inf
    if query.binned and plan.noise_multipliers:
        noise = _one_share(plan, query) * math.sqrt(shares_added(plan))
        resolution = plan.resolution or resolution_of(job, _declared(plan), len(plan.roster), noise)
    return Parameters(plan.round, plan.clip or math.inf, resolution)


def resolution_of(job: JobSettings, declared: int, sites: int, total_noise: float) -> float:
    """The expected number of validation units, over the noise in the total of a unit vector."""
    held_out = job.training.validation
    return (declared * held_out / (1 - held_out) or sites) / total_noise


def noise_factor(
    job: JobSettings, roster: int, sites: int, unconfirmed: int, *, all_or_nothing: bool = False
) -> float:
    """The noise in a total over so many sites, as a multiple of the noise that was charged.

    They are in sums of `roster` sites each, and the unconfirmed ones add the whole noise.
    """
    honest = honest_sites(job, roster, all_or_nothing=all_or_nothing)
    return math.sqrt(unconfirmed + (sites - unconfirmed) / honest)


def weights(job: JobSettings, plan: Plan) -> dict[str, float]:
    """What each site multiplies its model update by. With noise from the gate that is 1."""
    if plan.noise_multipliers:
        return {keys.site: 1.0 for keys in plan.roster}
    most = max(job.aggregation.max_weight, 1 / len(plan.roster))
    found, weight_left, units_left = {}, 1.0, _declared(plan)
    for keys in sorted(plan.roster, key=lambda keys: -keys.units):
        found[keys.site] = min(most, weight_left * keys.units / units_left) if keys.units else 0.0
        weight_left -= found[keys.site]
        units_left -= keys.units
    return found


def _declared(plan: Plan) -> int:
    return sum(keys.units for keys in plan.roster)


def _share_noise(job: JobSettings, plan: Plan, unconfirmed: set[str]) -> None:
    """The fewest honest sites make up the whole noise, unless every site adds all of it."""
    if job.shares_noise_among(len(plan.roster)):
        plan.unconfirmed.extend(keys.site for keys in plan.roster if keys.site in unconfirmed)
    shared = len(plan.unconfirmed) < len(plan.roster)
    honest = honest_sites(job, len(plan.roster), all_or_nothing=plan.all_or_nothing)
    plan.noise_shares = honest if shared else 1


def _one_share(plan: Plan, query: Query) -> float:
    """The standard deviation of one share of a query's noise, for a sensitivity of 1."""
    sigma = plan.noise_multipliers[list(plan.queries).index(query.name)]
    return sigma / math.sqrt(plan.noise_shares)


def _most_units(job: JobSettings, plan: Plan, query: Query) -> float:
    """A public bound on how many clipped contributions are in a noised total."""
    if not job.privacy.per_example:
        return len(plan.roster)
    if not query.needs_target:  # Sites declare only the units that have one.
        return max(len(plan.roster) * MAX_ROWS, 10 * _declared(plan))
    if query.split == "training":  # The part that sites declare. Each rounds its noisy size.
        noise = math.sqrt(math.fsum(keys.units_noise * keys.units_noise for keys in plan.roster))
        units = padding.most_training_units(_declared(plan) + len(plan.roster), noise)
        return padding.most_sampled(units, query.sample_rate or 1.0)
    odds = job.training.validation / (1 - job.training.validation)
    # A declared size is at least its own noise, so the true one is not ten times as large.
    return 10 * _declared(plan) * (1 + odds if query.split == "all" else max(1.0, odds))


def _lay_out_noised(job: JobSettings, plan: Plan, queries: Sequence[Query]) -> None:
    """Take the narrowest ring in which no honest total wraps around, with its finest grid."""
    deviations, segments = _DEVIATIONS * math.sqrt(shares_added(plan)), []
    for query in queries:
        for it in query.segments(parameters(job, plan, query)):
            noise = _one_share(plan, query) * it.l2_sensitivity / math.sqrt(it.share)
            limit = it.l2_sensitivity * _most_units(job, plan, query) + deviations * noise
            segments.append(_laid_out(it, noise=noise, limit=limit))
    for bits in _ring_widths(job, queries[0], segments[0].length):
        # Each site's rounding can add half a step. Prime fields hold a little less than 32 bits.
        reach = 2 ** (bits - 1) - 1 - len(plan.roster) / 2 if bits < 32 else 2 ** (bits - 2)
        steps = [max(it.noise / _FINEST_NOISE_STEPS, it.limit / max(reach, 1)) for it in segments]
        if all(
            it.noise >= MIN_NOISE_STEPS * step for it, step in zip(segments, steps, strict=True)
        ):
            for segment, step in zip(segments, steps, strict=True):
                segment.step = step
            plan.bits = bits
            plan.segments.extend(segments)
            return
    raise ProtocolError("the noise is too fine for a 64-bit ring")


def _ring_widths(job: JobSettings, query: Query, length: int) -> tuple[int, ...]:
    """The widths that a sum with noise can have. Prime fields and packing start from 32 bits."""
    in_field = job.aggregation.protocol in ("sharing", "homomorphic")
    packed = query.update and query.update.compressor.packing
    return (32, 64) if in_field or packed or length < _LEAST_NARROW_LENGTH else (8, 16, 32, 64)


def _lay_out_exact(job: JobSettings, plan: Plan, queries: Sequence[Query]) -> None:
    segments = [it for query in queries for it in query.segments(parameters(job, plan, query))]
    if len(plan.ranges) != len(segments) or not all(1 <= r <= MAX_RANGE for r in plan.ranges):
        raise ProtocolError("the ranges do not fit the segments")
    sites = len(plan.roster)
    if queries[0].update:  # The sites' weights add up to 1.
        plan.bits, total_weight = 32, 1
    else:  # Statistics are short, so they can afford a wide ring. Without DP they are not clipped.
        plan.bits, total_weight = 64, sites
        segments = [dataclasses.replace(it, l2_sensitivity=math.inf) for it in segments]
    for segment, largest in zip(segments, plan.ranges, strict=True):
        step = _power_of_two(largest * total_weight / 2 ** (plan.bits - 2))
        limit = largest * total_weight + sites * step
        plan.segments.append(_laid_out(segment, step=step, limit=limit))
    plan.segments.append(_laid_out(Segment(OVERFLOW, len(segments)), step=1, limit=sites))


def _laid_out(
    segment: Segment, *, limit: float, noise: float = 0, step: float = 0
) -> SegmentLayout:
    return SegmentLayout(
        name=segment.name,
        length=segment.length,
        l2_sensitivity=segment.l2_sensitivity,
        noise=noise,
        step=step,
        limit=limit,
    )


def _power_of_two(least: float) -> float:
    """The least power of two from `least` upwards. Dividing by one is exact."""
    fraction, exponent = math.frexp(least)
    return least if fraction == 0.5 else math.ldexp(1, exponent)
