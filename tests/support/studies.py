"""Small jobs and their data, for tests of whole federations."""

import csv
import textwrap

import numpy as np
from safetensors.numpy import save_file

TABLE_JOB = """
name = "outcome"
dataset = "clinic"

[task]
target = "outcome"
classes = ["well", "ill"]

[task.columns]
age = { min = 0, max = 100 }
marker = { min = -5, max = 5 }
sex = { categories = ["F", "M"] }

[training]
rounds = 4
"""

# One weight vector whose gradient for an example is minus that example.
VECTOR_TASK = """
import numpy as np
import torch

import blindsum


class Mine(blindsum.Task):
    def __init__(self, width):
        self.width = width

    def model(self):
        model = torch.nn.Linear(self.width, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def data(self, path):
        return torch.utils.data.TensorDataset(torch.from_numpy(np.load(path)).float())

    def loss(self, model, batch):
        return -model(batch[0])[:, 0]
"""

CLASSIFIER_TASK = """
import torch
from safetensors.torch import load_file
from torch import nn

import blindsum


class Mine(blindsum.Task):
    def model(self):
        return nn.Sequential(nn.Linear(24, 96), nn.ReLU(), nn.Linear(96, 3))

    def data(self, path):
        site = load_file(path)
        return torch.utils.data.TensorDataset(site["x"], site["y"])

    def persons(self, dataset, column):
        return [index // 2 for index in range(len(dataset))]

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
"""


def blobs(rows, seed):
    """Three classes in 24 dimensions, which a line nearly separates."""
    labels = np.random.default_rng(seed).integers(3, size=rows)
    centres = np.random.default_rng(0).normal(size=(3, 24))
    points = centres[labels] + np.random.default_rng([seed, 1]).normal(size=(rows, 24))
    return points.astype(np.float32), labels


def classifier_study(folder, names="abc", code=CLASSIFIER_TASK):
    """With unlabelled inputs in the file `public`."""
    for seed, name in enumerate(names):
        save_file(dict(zip("xy", blobs(120, seed), strict=True)), folder / name)
    save_file({"inputs": blobs(200, 99)[0]}, folder / "public")
    return python_job(folder, code), {name: folder / name for name in names}


def write_table(path, rows=200, seed=0, without=None):
    rng = np.random.default_rng(seed)
    marker = rng.normal(size=rows)
    columns = {
        "patient": [f"p{seed}-{i // 2}" for i in range(rows)],
        "age": rng.integers(20, 90, rows),
        "marker": marker.round(3),
        "sex": rng.choice(["F", "M"], rows),
        "outcome": np.where(marker + 0.4 * rng.normal(size=rows) > 0, "ill", "well"),
    }
    columns.pop(without, None)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def table_study(folder, names="abc", rows=200):
    """The job file, and each site's table."""
    (folder / "job.toml").write_text(TABLE_JOB)
    sites = {n: write_table(folder / f"{n}.csv", rows, seed) for seed, n in enumerate(names)}
    return folder / "job.toml", sites


def python_job(folder, code, more=""):
    (folder / "task.py").write_text(textwrap.dedent(code))
    head = 'name = "custom"\ndataset = "clinic"\n[task]\nkind = "python"\nentry = "task.py:Mine"\n'
    (folder / "job.toml").write_text(head + textwrap.dedent(more))
    return folder / "job.toml"


def vector_study(folder, rows_by_site):
    """After one round, the weights are the mean of the sites' rows."""
    width = len(next(iter(rows_by_site.values()))[0])
    more = f"""
        options = {{ width = {width} }}
        [training]
        rounds = 1
        validation = 0
        server_optimizer = "sgd"
        server_learning_rate = 1
    """
    for name, rows in rows_by_site.items():
        np.save(folder / f"{name}.npy", np.asarray(rows, np.float64))
    return python_job(folder, VECTOR_TASK, more), {n: folder / f"{n}.npy" for n in rows_by_site}


VERTICAL_JOB = """
name = "credit"
dataset = "customers"

[training]
rounds = 4
batch_size = 32
learning_rate = 0.02

[task]
kind = "vertical"
id = "id"
target = "default"
classes = ["no", "yes"]
label_holder = "bank"
hidden = [8, 4]
parties.bank.columns.a = { min = -5, max = 5 }
parties.insurer.columns.b = { min = -5, max = 5 }
parties.retailer.columns.c = { min = -5, max = 5 }
"""


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def vertical_study(folder, count=400, first=0):
    """Each party has one column and a shuffled 90% of the customers. The bank's says little."""
    random = np.random.default_rng(first)
    values = random.normal(size=(count, 3)).round(3)
    labels = np.where(values @ [0.2, 1, 1] + 0.3 * random.normal(size=count) > 0, "yes", "no")
    sites = {}
    for at, (name, column) in enumerate({"bank": "a", "insurer": "b", "retailer": "c"}.items()):
        chosen = random.permutation(count)[: count * 9 // 10]
        rows = [[f"customer{first + n}", values[n, at], labels[n]] for n in chosen]
        table = [row[: 2 + (name == "bank")] for row in [["id", column, "default"], *rows]]
        sites[name] = write_rows(folder / f"{name}{first}.csv", table)
    (folder / "job.toml").write_text(VERTICAL_JOB)
    return folder / "job.toml", sites
