"""A site's vectors for assessing skew: its histograms, and their distance from the federation's."""

from collections.abc import Iterator

import numpy as np
import torch

from blindsum.arrays import Floats, Indices
from blindsum.errors import InputError
from blindsum.histograms import Histograms
from blindsum_client.training.clipping import Piece, RowSource, clipped_sum
from blindsum_client.training.failures import TASK_ERRORS
from blindsum_client.training.plain_steps import even_chunks
from blindsum_client.training.units import Units
from blindsum_client.training.workbench import Workbench

_VALUES_AT_ONCE = 2**21


def histograms(bench: Workbench, units: Units, federation: Floats | None) -> Floats:
    """The site's counts, or given the `federation`'s, its distances from them."""
    layout = Histograms(bench.job)

    def rows(indices: Indices) -> Iterator[Piece]:
        for places in even_chunks(np.arange(len(indices)), _VALUES_AT_ONCE // layout.length + 1):
            yield Piece(
                places, torch.from_numpy(layout.rows(_bins(bench, layout, indices[places])))
            )

    source = RowSource(rows, layout.length, torch.device("cpu"))
    vector: Floats = clipped_sum(source, units, layout.bound, mean=True).numpy()
    whole_site = bench.job.privacy.unit == "site"
    if federation is not None:
        vector = layout.distances(vector, shares := layout.shares(federation))
        if whole_site:  # It declares no size, so only it can allow for sampling.
            vector -= layout.by_chance(len(units), shares)
    return vector / (max(len(units), 1) if whole_site else 1)


def _bins(bench: Workbench, layout: Histograms, indices: Indices) -> Indices:
    if (table := bench.examples.table) is not None:
        return table.bins(indices)
    bins = np.full((len(indices), len(layout.names)), -1)
    for row, index in zip(bins, indices.tolist(), strict=True):
        try:  # One at a time, so that no example can change another's bin.
            given = bench.task.histograms(bench.examples.alone(index))
            if absent := [name for name in layout.names if name not in given]:
                raise InputError(f"Task.histograms does not return {absent[0]!r}. Return it.")
            row[:] = [int(given[name]) for name in layout.names]
        except TASK_ERRORS as error:
            row[:] = -1
            bench.tolerate(error, 1)
    return bins
