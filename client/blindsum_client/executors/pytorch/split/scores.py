"""The label holder turns a vertical model's outputs into metrics, or into a table of scores."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from blindsum_client.executors.pytorch.split.network import split_loss
from blindsum_common.arrays import Array, Floats, strides
from blindsum_common.job.spec import Job
from blindsum_common.metrics import Scorecard
from blindsum_common.results.summary import SCORES_FILE
from blindsum_common.storage.files import replacing
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.reading.cells import spreadsheet_safe
from blindsum_common.tasks.vertical import VerticalTask

_ROWS_AT_ONCE = 8192


def measure(job: Job, scale: Preprocessing, outputs: Floats, labels: Floats) -> Floats:
    """Return each of `Job.metric_names` and the ends of its interval, or NaN if it is withheld.

    The metrics come from a noiseless `Scorecard`, so they and their intervals are defined as in
    every other job.
    """
    if scale.task.classes is None:
        low, high = scale.task.outcome.bounds
        squared = ((scale.numbers(outputs) - labels.clip(low, high)) / (high - low)) ** 2
        values = {"loss": squared, "squared_error": squared}
    else:
        given = torch.from_numpy(outputs), torch.from_numpy(labels).long()
        loss = split_loss(*given, job, reduction="none").numpy()
        values = {"loss": loss, "log_loss": loss, "correct": outputs.argmax(axis=1) == labels}
        values |= {"score": outputs[:, 1] - outputs[:, 0], "positive": labels}
    card = Scorecard(job, math.inf)
    total = np.zeros(card.length)
    for piece in strides(len(labels), size=_ROWS_AT_ONCE):
        total += card.rows({name: column[piece] for name, column in values.items()}).sum(axis=0)
    found = card.read(total, 0.0).values()
    return np.ravel(
        [[np.nan] * 3 if it.value is None else [it.value, it.low, it.high] for it in found]
    )


def write_scores(
    folder: Path,
    task: VerticalTask,
    scale: Preprocessing,
    ids: Sequence[str],
    outputs: Floats,
    lacking: Array,
) -> None:
    """Write a line for each of the label holder's rows, in order.

    `lacking[party, row]` is true if that feature party does not have the row, which gets no score.
    """
    classes, parties = [*task.outcome.groups], np.array(task.feature_parties)
    chances = torch.from_numpy(outputs).softmax(dim=1).numpy()
    numbers = None if classes else scale.numbers(outputs)
    with (
        replacing(folder / SCORES_FILE) as path,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        header = [task.id, "prediction", *(f"p_{name}" for name in classes), "missing_at"]
        writer.writerow(map(spreadsheet_safe, header))
        for row, name in enumerate(ids):
            if missing := " ".join(parties[lacking[:, row]]):
                cells = [""] * (1 + len(classes))
            elif numbers is None:
                cells = [classes[chances[row].argmax()], *(f"{p:.6g}" for p in chances[row])]
            else:
                cells = [f"{numbers[row]:.9g}"]
            writer.writerow(map(spreadsheet_safe, [name, *cells, missing]))
