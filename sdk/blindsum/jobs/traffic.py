"""What a job should cost each site in bytes, worked out before it starts."""

import math
from dataclasses import dataclass

from blindsum_common.compression import projection
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import FlatModel
from blindsum_common.results.summary import bytes_text, traffic_text
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.kinds import TRAINING
from blindsum_common.secagg.quantization import SPARSE
from blindsum_common.settings.compression import MIN_NOISE_STEPS
from blindsum_common.v1.sum_pb2 import Plan, SiteKeys

# Keys, shares and the plan, as measured: for a round, and for each site in a hidden sum.
_ROUND_UP, _ROUND_DOWN, _PEER_UP, _PEER_DOWN, _KEYS = 450, 300, 150, 120, 260
# BFV packs 4,096 values into one ciphertext of about this size. One site sends out the key.
_SLOTS, _CIPHERTEXT_BYTES, _KEY_BYTES = 4096, 88_500, 70_500
# What a weight's change takes in a patch, once deflated.
_LEVEL_BITS, _SIGN_BITS = 6.5, 1.7


@dataclass(frozen=True)
class Traffic:
    """Bytes for one site, without TLS."""

    sites: int
    up: float  # In a round of training.
    down: float
    total_up: float
    total_down: float


def expected_traffic(study: Study, sites: int) -> Traffic:
    """`sites` is the size of a sum's roster."""
    job, whole = study.job, FlatModel.size(study.manifest)
    # Low-rank factors alternate between two lengths.
    (up, down), (other_up, other_down) = (_round(study, sites, round) for round in (1, 2))
    up, down, rounds = (up + other_up) / 2, (down + other_down) / 2, job.rounds_per_site
    once = sum(info.size * info.itemsize for info in study.manifest.of("frozen", "local"))
    if job.compression.method == "submodel":
        once += whole * (len(job.evaluation_rounds) + bool(job.training.validation))
    elif job.compression.method != "none":
        once += whole
    return Traffic(sites, up, down, rounds * up, rounds * down + once)


def traffic_line(study: Study, traffic: Traffic) -> str:
    plain = study.plain_bytes * study.job.compression.active
    up, down = (traffic_text(count, plain / count) for count in (traffic.up, traffic.down))
    return (
        f"Traffic for each of {traffic.sites} sites in a sum, roughly: {up} up and {down} down a "
        f"round; {bytes_text(traffic.total_up)} and {bytes_text(traffic.total_down)} in all."
    )


def _round(study: Study, sites: int, round: int) -> tuple[float, float]:
    job, manifest = study.job, study.manifest
    plan = _plan(study, sites, round)
    length, first = fixed_point.length(plan), plan.segments[0].length
    share = 1 / job.compression.factor
    bits: float = plan.packed_bits or plan.bits
    if plan.packing == SPARSE:
        bits = share * bits + _bitmap_bits(share)
    up, down = (first * bits + (length - first) * plan.bits) / 8, _model(study, sites, round)
    if job.projects and job.compression.method == "topk":
        down += manifest.weight_count * _bitmap_bits(share) / 8
    elif job.projects:
        down += 2 * projection.projected_length(job, manifest, round + 1)
    if job.aggregation.protocol == "sharing":
        packed = max(plan.threshold - max(plan.colluders, 1), 1)
        up, down = up * (sites + 1) / packed, down + up * sites / packed
    elif job.aggregation.protocol == "homomorphic":
        blocks = math.ceil(length / _SLOTS) * plan.bits // 32
        up = blocks * (_CIPHERTEXT_BYTES + 4 * _SLOTS) + _KEY_BYTES / sites
        down += blocks * _CIPHERTEXT_BYTES + _KEY_BYTES
    peers = sites * job.masked
    return (
        up + _ROUND_UP + peers * _PEER_UP,
        down + _ROUND_DOWN + peers * _PEER_DOWN + sites * _KEYS,
    )


def _plan(study: Study, sites: int, round: int) -> Plan:
    """A typical one, in which any noise is well above the signal."""
    draft = Plan(
        kind=TRAINING,
        round=round,
        roster=[SiteKeys(units=1)] * sites,
        noise_multiplier=MIN_NOISE_STEPS,
        clip=study.job.privacy.clip or 0,
        expected_norm=study.job.privacy.clip or 1,
    )
    draft.ranges.extend([1] * len(layout.parts(study, draft)))
    return layout.complete(study, draft)


def _model(study: Study, sites: int, round: int) -> float:
    """The model, or the patch that takes its place."""
    job, manifest, method = study.job, study.manifest, study.job.compression.method
    if method in ("none", "submodel"):
        return FlatModel.size(study.trained)
    bits, memoryless = _LEVEL_BITS, job.training.server_optimizer == "sgd"
    if memoryless and method == "sign":
        bits = _SIGN_BITS
    elif memoryless and method == "topk":
        # Sites' own largest values overlap by about half.
        share = min((max(sites / 2, 1) if job.own_topk else 1) / job.compression.factor, 1)
        bits = share * _LEVEL_BITS + _bitmap_bits(share)
    elif memoryless and method == "lowrank":
        both = sum(projection.projected_length(job, manifest, round + n) for n in (0, 1))
        bits = 16 * both / manifest.weight_count
    return manifest.weight_count * bits / 8 + 8 * manifest.buffer_count


def _bitmap_bits(share: float) -> float:
    """For each place in a deflated bitmap with this share set: a little over its entropy."""
    return -1.1 * sum(p * math.log2(p) for p in (share, 1 - share) if p)
