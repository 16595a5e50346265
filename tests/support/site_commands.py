"""The command line, called in this process, on a site's folder that has no coordinator."""

import contextlib
import functools
import io
import json
import shutil
from typing import NamedTuple
from unittest import mock

import numpy as np
import safetensors.numpy
import typer.main

from blindsum.cli.main import app
from blindsum.simulation.federation import enrol
from blindsum.site import checking
from blindsum_client.datasets.reading import read_registered
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import MODEL_FILE, PREPROCESSING_FILE
from blindsum_common.tabular.network import initial_tensors
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.statistics import row_statistics
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store


class Done(NamedTuple):
    status: int
    out: str
    err: str


@functools.cache
def _command():
    return typer.main.get_command(app)


def attempt(*words):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(checking, "_check_connection", return_value=True),
    ):
        try:
            status = _command().main([*map(str, words)], "blindsum", standalone_mode=False) or 0
        except InputError as error:
            status = 2
            err.write(f"Error: {error}\n")
    return Done(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def run(*words, status=0):
    """All that a command printed."""
    done = attempt(*words)
    assert done.status == status, done.out + done.err
    return done.out + done.err


def enrolled(root):
    """A site's folder, to be copied."""
    server = ServerFolder(root / "coordinator")
    server.create(["127.0.0.1"], 1)
    engine = open_store(server)
    folder = enrol(Registry(server, engine), root / "site", "north", "site")
    engine.dispose()
    Ledger(folder.ledger).close()
    return folder.path


class Site:
    """Its dataset is called clinic."""

    def __init__(self, template, root):
        self.root, self.path = root, shutil.copytree(template, root / "site")

    def add(self, path, *flags, status=0, name="clinic"):
        return run("client", "add", self.path, name, path, "--epsilon=10", *flags, status=status)

    def update(self, path, *flags, status=0):
        return run("client", "update", self.path, "clinic", path, *flags, status=status)

    def check(self, job, status=0):
        return run("client", "check", self.path, "--job", job, status=status)

    def ledger(self):
        return contextlib.closing(Ledger(MemberFolder(self.path).ledger))

    @property
    def dataset(self):
        with self.ledger() as ledger:
            budget = ledger.budget("clinic")
        return budget and budget.dataset

    def rows(self, task):
        """As a job reads them."""
        dataset = self.dataset
        path = self.root / dataset.path
        return read_registered(path, dataset.registration, task, person=dataset.person)


def write_job(folder, target, classes, **columns):
    """Each column is given as its bounds, a tuple, or as its categories, a list."""
    spell = functools.partial(json.dumps, ensure_ascii=False)
    lines = ['name = "study"', 'dataset = "clinic"', "[task]", f"target = {spell(target)}"]
    lines += [f"classes = {spell(classes)}", "[task.columns]"]
    for name, kind in columns.items():
        if isinstance(kind, tuple):
            lines.append(f"{spell(name)} = {{ min = {kind[0]}, max = {kind[1]} }}")
        else:
            lines.append(f"{spell(name)} = {{ categories = {spell(kind)} }}")
    (path := folder / "job.toml").write_text("\n".join(lines), encoding="utf-8")
    return path, load_job(path).task


def write_model(folder, task):
    """A results folder with fixed weights, whose predictions tell any two rows apart."""
    random = np.random.default_rng(0)
    bounds = [(0, 0) if it.groups else it.bounds for it in task.columns.values()]
    values = random.uniform(*zip(*bounds, strict=True), (50, len(bounds)))
    total = row_statistics(task, values, np.arange(50.0) % 2).sum(axis=0)
    (folder / MODEL_FILE).parent.mkdir(parents=True)
    preprocessing = Preprocessing.from_statistics(task, total, 1e-3)
    (folder / PREPROCESSING_FILE).write_text(preprocessing.model_dump_json(), encoding="utf-8")
    shapes = {name: tensor.shape for name, tensor in initial_tensors(task, 0).items()}
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / MODEL_FILE)
    return folder
