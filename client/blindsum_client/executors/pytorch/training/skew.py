"""A site's vectors for assessing skew: its histograms, and their distance from the federation's."""

from collections.abc import Iterator

import numpy as np
import torch

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.training.clipping import Piece, RowSource, clipped_sum
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.plain_steps import even_chunks
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats, Indices
from blindsum_common.errors import InputError
from blindsum_common.tabular.histograms import Histograms

_VALUES_AT_ONCE = 2**21


def histograms(context: TrainingContext, units: Units, federation: Floats | None) -> Floats:
    """The site's counts, or given the `federation`'s, its distances from them."""
    layout = Histograms(context.job)

    def rows(indices: Indices) -> Iterator[Piece]:
        for places in even_chunks(np.arange(len(indices)), _VALUES_AT_ONCE // layout.length + 1):
            yield Piece(
                places, torch.from_numpy(layout.rows(_bins(context, layout, indices[places])))
            )

    source = RowSource(rows, layout.length, torch.device("cpu"))
    vector: Floats = clipped_sum(source, units, layout.bound, mean=True).numpy()
    whole_site = context.job.privacy.unit == "site"
    if federation is not None:
        vector = layout.distances(vector, shares := layout.shares(federation))
        if whole_site:  # It declares no size, so only it can allow for sampling.
            vector -= layout.by_chance(len(units), shares)
    return vector / (max(len(units), 1) if whole_site else 1)


def _bins(context: TrainingContext, layout: Histograms, indices: Indices) -> Indices:
    if (table := context.examples.table) is not None:
        return table.bins(indices)
    bins = np.full((len(indices), len(layout.names)), -1)
    for row, index in zip(bins, indices.tolist(), strict=True):
        try:  # One at a time, so that no example can change another's bin.
            given = context.task.histograms(context.examples.alone(index))
            if absent := [name for name in layout.names if name not in given]:
                raise InputError(f"Task.histograms does not return {absent[0]!r}. Return it.")
            row[:] = [int(given[name]) for name in layout.names]
        except TASK_ERRORS as error:
            row[:] = -1
            context.tolerate(error, 1)
    return bins
