"""What the label holder makes of a vertical model's outputs: metrics, or a table of scores."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from blindsum.arrays import Array, Floats
from blindsum.files import replacing
from blindsum.job.spec import Job
from blindsum.job.vertical import VerticalTask
from blindsum.summary import SCORES_FILE
from blindsum.table.preprocessing import Preprocessing
from blindsum_client.tables.cells import spreadsheet_safe
from blindsum_client.training.split_network import split_loss


def measure(job: Job, scale: Preprocessing, outputs: Floats, labels: Floats) -> Floats:
    """In the order of `Job.metric_names`, with NaN where one is undefined."""
    if scale.task.classes is None:
        errors = scale.numbers(outputs) - labels.clip(*scale.task.outcome.bounds)
        return np.array([squared := np.mean(errors**2), math.sqrt(squared)])
    loss = split_loss(torch.from_numpy(outputs), torch.from_numpy(labels).long(), job)
    metrics = [loss.item(), np.mean(outputs.argmax(axis=1) == labels)]
    if outputs.shape[1] == 2:
        from sklearn.metrics import roc_auc_score

        odds, both = outputs[:, 1] - outputs[:, 0], 0 < labels.mean() < 1
        metrics.append(roc_auc_score(labels, odds) if both and np.isfinite(odds).all() else np.nan)
    return np.array(metrics)


def write_scores(
    folder: Path,
    task: VerticalTask,
    scale: Preprocessing,
    ids: Sequence[str],
    outputs: Floats,
    lacking: Array,
) -> None:
    """A line for each of the holder's rows, in order. `lacking` is [feature party, row]."""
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
