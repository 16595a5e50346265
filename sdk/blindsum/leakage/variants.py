"""The jobs that the check runs in place of the one that was written."""

from typing import Any

from blindsum_common.compression.methods import compressor_for
from blindsum_common.job.spec import Job
from blindsum_common.secagg.quantization import SPARSE

_NEGLIGIBLE_LEARNING_RATE = 1e-9


def unprotected(job: Job) -> Job:
    """Return the job with no noise, clipping, secure aggregation or compression."""
    raw = job.model_dump(exclude={"compression"})
    if job.privacy.per_example and not job.training.is_local:
        # A step that was tuned for clipped gradients can diverge on whole ones.
        del raw["training"]["server_optimizer"], raw["training"]["server_learning_rate"]
    bare = {"privacy": {"unit": "none"}, "aggregation": {"protocol": "none", "min_sites": 1}}
    return Job.model_validate(raw | bare)


def with_frozen_model(job: Job, **training: Any) -> Job:
    """Return the job with the same clipping and noise, but a model that hardly moves.

    So no test can make the model diverge. Where the coordinator would see each site's upload, each
    site becomes a group of its own, so that a total is one upload. `training` overrides other
    settings.
    """
    raw = job.model_dump()
    raw["training"] |= {
        "server_learning_rate": _NEGLIGIBLE_LEARNING_RATE,
        "patience": None,
        **training,
    }
    if not (job.masked or compressor_for(job).packing == SPARSE):
        raw["aggregation"] |= {"group_size": 1, "suspend_after": None}
    return Job.model_validate(raw)
