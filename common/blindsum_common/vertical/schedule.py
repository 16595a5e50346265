"""Which shared rows make each batch. It follows from the job, so every party works it out."""

import numpy as np

from blindsum_common.arrays import Indices, strides
from blindsum_common.job.spec import Job


def split(job: Job, rows: Indices) -> tuple[Indices, Indices]:
    """Rows to train on, and rows to validate on. No label has a say in it."""
    shuffled = np.random.default_rng([job.seed, 0]).permutation(rows)
    held_out = int(len(rows) * job.training.validation)
    return shuffled[held_out:], shuffled[:held_out]


def shuffled_batches(job: Job, rows: Indices, round: int) -> list[Indices]:
    return batches(job, np.random.default_rng([job.seed, round]).permutation(rows))


def batches(job: Job, rows: Indices) -> list[Indices]:
    return [rows[piece] for piece in strides(len(rows), size=job.training.batch_size or 1)]
