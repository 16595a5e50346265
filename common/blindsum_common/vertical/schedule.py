"""Which shared rows make each batch. It follows from the job, so every party works it out."""

import numpy as np

from blindsum_common.arrays import Indices, strides
from blindsum_common.settings.job import JobSettings


def split(job: JobSettings, rows: Indices) -> tuple[Indices, Indices]:
    """Split the shared rows into training and validation rows, by the job's seed alone."""
    shuffled = np.random.default_rng([job.seed, 0]).permutation(rows)
    held_out = int(len(rows) * job.training.validation)
    return shuffled[held_out:], shuffled[:held_out]


def shuffled_batches(job: JobSettings, rows: Indices, round: int) -> list[Indices]:
    return batches(job, np.random.default_rng([job.seed, round]).permutation(rows))


def batches(job: JobSettings, rows: Indices) -> list[Indices]:
    return [rows[piece] for piece in strides(len(rows), size=job.training.batch_size or 1)]
