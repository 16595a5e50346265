"""What a job should cost each site in bytes, worked out before it starts."""

import math
from dataclasses import dataclass

from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.compression.methods import bitmap_bits
from blindsum_common.compression.patch import dense_patch_bytes
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import FlatModel
from blindsum_common.privacy.query import Parameters
from blindsum_common.results.summary import bytes_text, traffic_text
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.quantization import SPARSE
from blindsum_common.v1.sum_pb2 import Plan, SiteKeys

# Keys, shares and the plan, as measured: for a round, and for each site in a hidden sum.
_ROUND_UP, _ROUND_DOWN, _PEER_UP, _PEER_DOWN, _KEYS = 250, 300, 130, 120, 230
# BFV packs 4,096 values into one ciphertext of about this size. One site sends out the key.
_SLOTS, _CIPHERTEXT_BYTES, _KEY_BYTES = 4096, 88_500, 70_500
_TYPICAL_UNITS = 2000  # At a site. Under DP, a sum's width depends on them.


@dataclass(frozen=True)
class Traffic:
    """Bytes for one site, without TLS."""

    sites: int
    up: float  # In a round of training.
    down: float
    total_up: float
    total_down: float


def expected_traffic(study: Study, sites: int, units: int = _TYPICAL_UNITS) -> Traffic:
    """One site's traffic in a job that trains, if each sum has so many sites of so many units."""
    job, whole = study.job, FlatModel.size(study.manifest)
    # Low-rank factors alternate between two lengths.
    (up, down), (other_up, other_down) = (_round(study, sites, units, it) for it in (1, 2))
    up, down, rounds = (up + other_up) / 2, (down + other_down) / 2, job.rounds_per_site
    once = sum(info.size * info.itemsize for info in study.manifest.of("frozen", "local"))
    if "model" not in study.queries[TRAINING].inputs:  # Then only evaluations need it.
        once += whole * sum(it.runs for it in study.queries.values() if "model" in it.inputs)
    elif study.compressor.sends_patches or down < whole:  # The first model is no patch.
        once += whole
    return Traffic(sites, up, down, rounds * up, rounds * down + once)


def traffic_line(study: Study, traffic: Traffic) -> str:
    plain = study.compressor.plain_bytes if study.job.compression.active else 0
    up, down = (traffic_text(count, plain / count) for count in (traffic.up, traffic.down))
    return (
        f"Traffic for each of {traffic.sites} sites in a sum, roughly: {up} up and {down} down a "
        f"round; {bytes_text(traffic.total_up)} and {bytes_text(traffic.total_down)} in all."
    )


def sum_bytes(study: Study, plan: Plan) -> tuple[float, float]:
    """One site's bytes up and down in a sum of statistics."""
    queries = layout.queries_in(study, plan)
    inputs = {name: sizes.start for query in queries for name, sizes in query.inputs.items()}
    return _exchanged(study.job, plan, sum(inputs.values()))


def _round(study: Study, sites: int, units: int, round: int) -> tuple[float, float]:
    plan, down = _plan(study, sites, units, round), study.compressor.download_bytes(sites, round)
    if study.compressor.sends_dense_patch(plan.bits):
        down = dense_patch_bytes(study.manifest, plan.bits)
    return _exchanged(study.job, plan, down)


def _exchanged(job: Job, plan: Plan, down: float) -> tuple[float, float]:
    """Bytes up and down in a sum whose public inputs take `down` bytes."""
    sites = len(plan.roster)
    length, first = fixed_point.length(plan), plan.segments[0].length
    share = 1 / job.compression.factor
    bits: float = plan.packed_bits or plan.bits
    if plan.packing == SPARSE:
        bits = share * bits + bitmap_bits(share)
    up = (first * bits + (length - first) * plan.bits) / 8
    if job.aggregation.protocol == "sharing":
        packed = max(plan.threshold - max(plan.colluders, 1), 1)
        up, down = up * (sites + 1) / packed, down + up * sites / packed
    elif job.aggregation.protocol == "homomorphic":
        blocks = math.ceil(length / _SLOTS) * plan.bits // 32
        up = blocks * (_CIPHERTEXT_BYTES + 4 * _SLOTS) + _KEY_BYTES / sites
        down += blocks * _CIPHERTEXT_BYTES + _KEY_BYTES
    peers = sites if job.masked and not plan.all_or_nothing else 0
    return (
        up + _ROUND_UP + peers * _PEER_UP,
        down + _ROUND_DOWN + peers * _PEER_DOWN + sites * _KEYS,
    )


def _plan(study: Study, sites: int, units: int, round: int) -> Plan:
    """A typical plan, in which any noise is well above the signal."""
    job = study.job
    draft = Plan(
        queries=[TRAINING],
        round=round,
        roster=[SiteKeys(site=str(number), units=units) for number in range(sites)],
        noise_multipliers=[calibration_of(job).noise[TRAINING]] if job.privacy.enabled else [],
        all_or_nothing=layout.suits_all_or_nothing(job, [study.queries[TRAINING]]),
        clip=job.privacy.clip or 0,
        expected_norm=job.privacy.clip or 1,
    )
    draft.ranges.extend([1] * len(study.queries[TRAINING].segments(Parameters(round))))
    return layout.complete(study, draft)
