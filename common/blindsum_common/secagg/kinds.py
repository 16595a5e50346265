"""Short names for the kinds of sum, and the public inputs of each."""

from typing import TypeAlias

from blindsum_common.job.study import Study
from blindsum_common.tasks.table import TableTask
from blindsum_common.v1 import sum_pb2

Kind: TypeAlias = "sum_pb2.SumKind.ValueType"

STATISTICS = sum_pb2.SUM_KIND_STATISTICS
TRAINING = sum_pb2.SUM_KIND_TRAINING
EVALUATION = sum_pb2.SUM_KIND_EVALUATION
FINAL_EVALUATION = sum_pb2.SUM_KIND_FINAL_EVALUATION
HISTOGRAMS = sum_pb2.SUM_KIND_HISTOGRAMS
DISTANCES = sum_pb2.SUM_KIND_DISTANCES

KIND_NAMES = {
    HISTOGRAMS: "histograms",
    DISTANCES: "distances",
    STATISTICS: "statistics",
    TRAINING: "training",
    EVALUATION: "evaluation",
    FINAL_EVALUATION: "final evaluation",
}


def kinds_of(study: Study) -> list[Kind]:
    """The kinds of sum that a job consists of."""
    job = study.job
    wanted = {
        STATISTICS: isinstance(job.task, TableTask),
        HISTOGRAMS: job.assesses,
        DISTANCES: job.assesses,
        TRAINING: job.trains,
        EVALUATION: bool(job.evaluation_rounds),
        FINAL_EVALUATION: bool(job.training.validation),
    }
    return [kind for kind, needed in wanted.items() if needed]


def input_names(study: Study, kind: Kind) -> list[str]:
    """The public inputs of a sum.

    `model` is a FlatModel, `frozen` a safetensors file of the tensors that are only sent out, and
    `statistics` the opened moments as float64, after the standard deviation of their noise.
    `submodel` is a FlatModel of `Study.trained`, and `projection` is for `read_projection`.
    `histograms` is their opened total, as float64.
    """
    if kind in (STATISTICS, HISTOGRAMS, DISTANCES):
        return ["histograms"] * (kind == DISTANCES)
    narrow = kind == TRAINING and study.job.compression.method == "submodel"
    wanted = {
        "frozen": bool(study.manifest.of("frozen", "local")),
        "statistics": isinstance(study.job.task, TableTask),
        "model": not narrow,
        "submodel": narrow,
        "projection": kind == TRAINING and study.job.projects,
    }
    return [name for name, needed in wanted.items() if needed]
