"""Settings that cannot be paired. Each refusal names the nearest setting that works."""

from typing import TYPE_CHECKING

from blindsum_common.compression import soft_labels, submodel
from blindsum_common.compression.projection import matrices
from blindsum_common.errors import InputError
from blindsum_common.model.manifest import Manifest
from blindsum_common.settings.compression import FULL_WIDTH, bits_for, least_reach
from blindsum_common.tasks.table import TableTask

if TYPE_CHECKING:
    from blindsum_common.job.spec import Job

_QUANTIZE = 'compression.method = "quantize"'


def settings_problem(job: "Job") -> str | None:
    """What can be told from the job file alone."""
    return _protocol_problem(job) or _method_problem(job) or _width_problem(job)


def require_working_rule(job: "Job") -> None:
    """For a job that is being submitted. One that is already stored is not held to this."""
    given = job.aggregation
    if given.rule != "mean" and not given.tolerate:
        raise InputError(
            f"With aggregation.tolerate = 0, {given.rule} is asked to withstand nobody, and may "
            'run on one group. Set it to 1 or more, or use aggregation.rule = "mean".'
        )


def require_model(job: "Job", manifest: Manifest) -> None:
    method, rank = job.compression.method, job.compression.rank
    if method == "submodel":
        submodel.layers(manifest)
    elif method == "distill":
        soft_labels.require(manifest)
    elif method == "sign" and job.privacy.unit == "site" and manifest.of("buffer"):
        raise InputError(
            "Under site privacy a model's buffers are clipped with its weights, and cannot be "
            f"voted on. Use {_QUANTIZE}."
        )
    elif method == "lowrank" and not any(shape for *_, shape in matrices(manifest, rank)):
        sides = [min(shape) for *_, shape in matrices(manifest, 1) if shape]
        remedy = f"compression.rank = {max(sides) // 2}" if sides else 'compression.method = "topk"'
        raise InputError(f"No matrix of this model has a rank above {rank}. Use {remedy}.")


def _protocol_problem(job: "Job") -> str | None:
    given, protocol = job.compression, job.aggregation.protocol
    if protocol in ("sharing", "homomorphic") and (job.rotates or given.method == "sign"):
        return (
            f'aggregation.protocol = "{protocol}" sends elements of a large field, however few '
            'bits a value has. Use "masking", or compression.method = "topk" without bits'
        )
    moving = job.rotates or given.method in ("topk", "lowrank", "submodel")
    if job.aggregation.rule == "foolsgold" and moving:
        return (
            "foolsgold compares updates across rounds, but this compression changes their "
            'coordinates in each. Use aggregation.rule = "multi_krum"'
        )
    return None


def _method_problem(job: "Job") -> str | None:
    method, training = job.compression.method, job.training
    if method == "sign" and job.shares_noise and not job.noises_locally:
        return (
            "the sign of a site's share of the noise does not give differential privacy. Set "
            f'privacy.noise_mode = "full", or keep shared noise with {_QUANTIZE}'
        )
    if method in ("submodel", "distill") and (training.keep_local or training.keep_optimizer_state):
        return (
            f"{method} gives each site another network in each round, so nothing can be kept. "
            'Remove training.keep_local and keep_optimizer_state, or use the method "topk"'
        )
    if method != "distill":
        return None
    if isinstance(job.task, TableTask):
        return f'distill needs task.kind = "python". For a table, use {_QUANTIZE}'
    if not training.is_local:
        return 'distill needs a teacher trained at each site: set training.algorithm = "fedavg"'
    if job.compression.public is None:
        return "distill needs compression.public: a safetensors file of unlabelled inputs"
    return None


def _width_problem(job: "Job") -> str | None:
    bits = job.compression.bits
    if bits is None or bits == FULL_WIDTH or not (job.masked and job.rotates):
        return None
    sites, noised = roster_size(job), job.privacy.enabled and not job.noises_locally
    if bits >= (least := bits_for(least_reach(sites, noised))):
        return None
    return (
        f"a ring of {bits} bits cannot hold the {'noise' if noised else 'rounding'} of {sites} "
        f"masked sites. Set compression.bits = {least}"
    )


def roster_size(job: "Job", enrolled: int = 0) -> int:
    """The sites in one sum of training, if all that are named, or else enrolled, take part."""
    if job.aggregation.grouped:
        return job.group_size
    cohort = job.cohort_size(len(job.sites) if job.sites else enrolled)
    return cohort // job.group_count(cohort)
