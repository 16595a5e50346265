"""The queries of a job that trains a model: statistics, skew, updates and evaluation."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.compression.base import Compressor
from blindsum_common.errors import InputError
from blindsum_common.metrics import Scorecard
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.privacy.query import (
    UNCLIPPED,
    Batch,
    Block,
    ModelUpdate,
    Parameters,
    Query,
    RowFunction,
    Segment,
    exactly,
    fixed,
    floats,
    free_share,
)
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.histograms import (
    DISTANCES_BOUND,
    Histograms,
    histogram_sizes,
    table_bins,
)
from blindsum_common.tabular.model import TableModel
from blindsum_common.tabular.network import table_manifest
from blindsum_common.tabular.statistics import row_statistics, statistics_shape
from blindsum_common.tasks.table import TableTask

STATISTICS = "statistics"
HISTOGRAMS = "histograms"
DISTANCES = "distances"
TRAINING = "training"
EVALUATION = "evaluation"
FINAL_EVALUATION = "final evaluation"
SCORES = "scores"  # The segment of both evaluations.

# Shares of the budget of the training part. Training itself gets the rest.
_SHARES = {STATISTICS: 0.10, HISTOGRAMS: 0.018, DISTANCES: 0.007}
# A site is in both parts of its own split, so under site privacy evaluation is paid from that too.
_SITE_EVALUATION_SHARE = 0.10
# The share of all evaluation's budget that goes to the final model.
_FINAL_SHARE = 0.7
# The share of training's noise budget that goes to adapting the clip.
_UNCLIPPED_SHARE = 0.05
# A safetensors file's header lists no more than the manifest does.
_MOST_HEADER_BYTES = 6 * 1024 * 1024


def training_queries(job: JobSettings, compressor: Compressor) -> list[Query]:
    """All the queries of a job that trains, or that only assesses its data."""
    queries, table = [], None
    if isinstance(job.task, TableTask):
        table = _TableRows(job.task, job, compressor)
        queries.append(_statistics(job.task))
    if assesses(job):
        queries += _skew(job, table)
    if not job.trains:  # One share is kept back, so that any one of these sums can be repeated.
        share = free_share(job.privacy) / (len(queries) + 1)
        return [dataclasses.replace(query, budget_share=share) for query in queries]
    queries.append(_training(job, compressor, table.descent if table else None))
    return queries + _evaluations(job, compressor, table.scores if table else None)


def assesses(job: JobSettings) -> bool:
    """Whether the job measures how much its sites' data differ."""
    return job.assess != "never" and bool(histogram_sizes(job.task))


def evaluation_rounds(job: JobSettings, compressor: Compressor) -> range:
    """The rounds that an interim evaluation follows. The final one comes on top."""
    training = job.training
    if not training.validation:
        return range(0)
    # Each costs budget, or a download of a model that sites do not otherwise get.
    costly = job.privacy.enabled or compressor.model_input != "model"
    every = training.evaluate_every or math.ceil(training.rounds / (5 if costly else 20))
    return range(every, training.rounds, every)


class _TableRows:
    """What one row of a table adds to the queries that need its model or its bins."""

    def __init__(self, task: TableTask, job: JobSettings, compressor: Compressor) -> None:
        self._task = task
        self._job = job
        self._compressor = compressor
        self._scaled = functools.lru_cache(1)(self._scale)

    def bins(self, rows: Batch) -> Indices:
        columns = [self._task.outcome, *self._task.columns.values()]
        return np.column_stack([*map(table_bins, columns, [rows.target, *rows.values.T])])

    def descent(self, rows: Batch, given: Parameters) -> Sequence[Block]:
        data = given.inputs[self._compressor.model_input]
        return self._model(given).descent(_tensors(self._compressor.trained, data), rows)

    def scores(self, rows: Batch, given: Parameters) -> Sequence[Block]:
        model = self._model(given)
        scores = model.scores(_tensors(self._compressor.manifest, given.inputs["model"]), rows)
        return [Scorecard(self._job, given.resolution).rows(scores)]

    def _model(self, given: Parameters) -> TableModel:
        return self._scaled(given.inputs[STATISTICS].tobytes())

    def _scale(self, statistics: bytes) -> TableModel:
        if self._compressor.manifest != table_manifest(self._task):
            raise InputError("The manifest is not that of the job's network.")
        values = np.frombuffer(statistics, "<f8")
        return TableModel(self._task, self._job, values[1:], float(values[0]))


def _tensors(manifest: Manifest, data: Array) -> dict[str, Array]:
    return {info.name: view for info, view in FlatModel(manifest, data).tensors()}


def _statistics(task: TableTask) -> Query:
    """The moments by which columns are scaled, and counts of the cells that fit the job badly."""
    return Query(
        STATISTICS,
        fixed(Segment(STATISTICS, *statistics_shape(task))),
        lambda rows, _: [row_statistics(task, *rows)],
        budget_share=_SHARES[STATISTICS],
        needs_target=False,
        robust=True,
    )


def _skew(job: JobSettings, table: _TableRows | None) -> list[Query]:
    """The federation's histograms, and then how far each site's own are from those."""
    layout = Histograms(job.task)

    def counts(rows: Batch, _: Parameters) -> Sequence[Block]:
        # A Python task's executor puts each example's bins in the place of a table's values.
        return [layout.rows(table.bins(rows) if table else rows.values.astype(np.int64))]

    def distances(own: Floats, persons: Indices, given: Parameters) -> Floats:
        shares = layout.shares(given.floats(HISTOGRAMS))
        found = layout.distances(own, shares)
        if job.privacy.unit == "site":  # It declares no size, so only it can allow for sampling.
            count = int(persons.sum())
            found -= layout.by_chance(count, shares) / max(count, 1)
        return found

    shape = fixed(Segment(HISTOGRAMS, layout.length, layout.bound))
    return [
        Query(HISTOGRAMS, shape, counts, budget_share=_SHARES[HISTOGRAMS]),
        Query(
            DISTANCES,
            fixed(Segment(DISTANCES, 2, DISTANCES_BOUND)),
            counts,
            budget_share=_SHARES[DISTANCES],
            inputs={HISTOGRAMS: floats(layout.length)},
            row_segments=shape,
            per_site=distances,
        ),
    ]


def _training(job: JobSettings, compressor: Compressor, per_row: RowFunction | None) -> Query:
    """A gradient, or the change from some local steps."""
    privacy, trained = job.privacy, compressor.trained
    adaptive = privacy.enabled and privacy.clip_quantile is not None

    def segments(given: Parameters) -> Sequence[Segment]:
        length = compressor.first_length(given.round)
        if adaptive:
            return [
                Segment("update", length, given.clip, 1 - _UNCLIPPED_SHARE),
                Segment(UNCLIPPED, 1, 0.5, _UNCLIPPED_SHARE),
            ]
        if privacy.unit == "site":
            return [Segment("update", length, given.clip)]
        # Each buffer has its own range: a variance of thousands must not coarsen a small one.
        return [
            Segment("weights", length, math.inf if job.noises_locally else given.clip),
            *(Segment(f"buffer {it.name}", it.size) for it in compressor.manifest.of("buffer")),
        ]

    def gradient(given: Parameters) -> Sequence[Segment]:
        return [Segment("gradient", trained.weight_count + trained.buffer_count, given.clip)]

    return Query(
        TRAINING,
        segments,
        per_row,
        runs=job.rounds_per_site + job.spare_rounds,
        spare_runs=job.spare_rounds,
        sample_rate=privacy.sample_rate if privacy.per_example else 1.0,
        inputs=_model_inputs(job, compressor.manifest)
        | {compressor.model_input: exactly(FlatModel.size(trained))}
        | compressor.inputs,
        per_person="sum",
        row_segments=gradient,
        update=ModelUpdate(
            compressor, privacy.clip, adaptive, job.training.is_local, job.noises_locally
        ),
    )


def _evaluations(
    job: JobSettings, compressor: Compressor, per_row: RowFunction | None
) -> list[Query]:
    """Validation scores between rounds, and with more of the budget for the final model."""
    if not job.training.validation:
        return []

    def segments(given: Parameters) -> Sequence[Segment]:
        card = Scorecard(job, given.resolution)
        return [Segment(SCORES, card.length, card.bound)]

    def with_persons(total: Floats, persons: Indices, given: Parameters) -> Floats:
        Scorecard(job, given.resolution).note_persons(total, persons)
        return total

    manifest, interim = compressor.manifest, len(evaluation_rounds(job, compressor))
    share = _SITE_EVALUATION_SHARE if job.privacy.unit == "site" else 1.0
    final = Query(
        FINAL_EVALUATION,
        segments,
        per_row,
        budget_share=share * _FINAL_SHARE if interim else share,
        split="validation",
        inputs=_model_inputs(job, manifest) | {"model": exactly(FlatModel.size(manifest))},
        per_site=None if job.privacy.per_example else with_persons,
        binned=True,
        reserved=True,
    )
    if not interim:
        return [final]
    rest = share * (1 - _FINAL_SHARE)
    earlier = dataclasses.replace(
        final, name=EVALUATION, budget_share=rest, runs=interim, reserved=False
    )
    return [earlier, final]


def _model_inputs(job: JobSettings, manifest: Manifest) -> dict[str, range]:
    """What a site needs beside the weights in order to run the model.

    `frozen` is a safetensors file of the tensors that are only sent out. `statistics` is their
    opened total, after the standard deviation of its noise.
    """
    inputs = {}
    if frozen := manifest.of("frozen", "local"):
        inputs["frozen"] = range(1, 8 * sum(it.size for it in frozen) + _MOST_HEADER_BYTES)
    if isinstance(job.task, TableTask):
        inputs[STATISTICS] = floats(1 + statistics_shape(job.task)[0])
    return inputs
