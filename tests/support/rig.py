"""Executors as a daemon would set them up, around a table or a task given as source text."""

import itertools
import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from blindsum.models.initial import initial_model
from blindsum_client.datasets.registration import Registration
from blindsum_client.executors.factory import make_executor
from blindsum_client.executors.interface import Request, Setup
from blindsum_common.algorithms.training.queries import FINAL_EVALUATION, STATISTICS, TRAINING
from blindsum_common.job.kinds import queries_of
from blindsum_common.job.spec import Job
from blindsum_common.metrics import Scorecard
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.tabular.network import initial_tensors, table_manifest
from blindsum_common.tabular.settling.settle import settle
from blindsum_common.tabular.statistics import statistics_shape

PRELUDE = """\
import sys, time
import torch
from torch import nn
from torch.nn import functional as F
import blindsum

class Rows(list):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        if row == "unreadable":
            raise OSError("cannot read this example")
        if row == "exit":
            sys.exit(3)
        return row

class Base(blindsum.Task):
    def model(self):
        model = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model
    def data(self, path):
        return Rows(torch.load(path))
    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - batch[1]).square()

class T(Base):
    pass
"""
PLAIN = {"unit": "none"}
SITE = {"unit": "site"}
RECORD = {"unit": "record", "sample_rate": 1.0}
PERSON = {"unit": "person", "sample_rate": 1.0}
TABLE_TASK = {"target": "y", "classes": [0, 1], "columns": {"x": {"min": -4, "max": 4}}}


def line(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 2, generator=generator)
    return [(row.clone(), row @ torch.tensor([2.0, -3.0])) for row in x]


def separable(count):
    """A table for `TABLE_TASK`, with three rows for each person."""
    x = np.random.default_rng(0).normal(size=count)
    return "who,x,y\n" + "".join(f"p{i // 3},{v:.3f},{int(v > 0)}\n" for i, v in enumerate(x))


def as_bytes(data):
    return np.frombuffer(data, np.uint8)


@dataclass
class Site:
    job: Job
    manifest: Manifest
    tensors: dict
    setup: Setup

    def start(self):
        self.executor = make_executor(self.setup)
        self.queries = queries_of(self.job, self.manifest)
        self.prepared = self.executor.prepare()
        if sent := self.manifest.of("frozen", "local"):
            frozen = {info.name: self.tensors[info.name] for info in sent}
            self.executor.load("frozen", as_bytes(safetensors.torch.save(frozen)))
        arrays = {name: tensor.double().numpy() for name, tensor in self.tensors.items()}
        self.flat = FlatModel.from_tensors(self.manifest, arrays)
        self.send()
        return self

    def send(self):
        self.executor.load("model", as_bytes(self.flat.data.tobytes()))

    def send_statistics(self, total, noise):
        self.executor.load(STATISTICS, as_bytes(np.append(float(noise), total).tobytes()))

    def compute(self, query, round=1, clip=1.0, noise=None, padded_units=0):
        request = Request(
            query=query,
            round=round,
            clip=clip,
            resolution=100,
            local_noise=noise,
            padded_units=padded_units,
        )
        out = np.full(self.queries[query].computed_length(request.parameters({})), np.nan)
        self.executor.compute(request, out)
        return out

    def train(self, round=1, clip=1.0, noise=None, padded_units=0):
        return self.compute(TRAINING, round, clip, noise, padded_units)

    @property
    def card(self):
        return Scorecard(self.job, 100)

    def evaluate(self, round=1):
        return self.compute(FINAL_EVALUATION, round)

    def metrics(self, round=1):
        found = self.card.read(self.evaluate(round), 0.0)
        return {name: math.nan if e.value is None else e.value for name, e in found.items()}


class Rig:
    def __init__(self, root: Path):
        self.root = root
        self._numbers = itertools.count()

    def folder(self):
        folder = self.root / str(next(self._numbers))
        folder.mkdir()
        return folder

    def job(self, body="", privacy=PLAIN, task=None, files=None, **training):
        """`body` holds methods of the task, or whole classes that end with one named T."""
        folder, body = self.folder(), textwrap.dedent(body)
        if "class T(" not in body:
            body = textwrap.indent(body, "    ")
        for name, text in {"task.py": PRELUDE + body, **(files or {})}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        spec = {"kind": "python", "entry": "task.py:T", "files": list(files or {})} | (task or {})
        raw = {"name": "test", "dataset": "data", "task": spec, "privacy": privacy}
        return Job.model_validate(raw | {"training": {"validation": 0} | training}), folder

    def plan(self, rows, body="", privacy=PLAIN, name="a", **more):
        job, folder = self.job(body, privacy, **more)
        manifest, data = initial_model(job, folder)
        torch.save(rows, folder / "rows.pt")
        return self.around(job, manifest, safetensors.torch.load(data), folder / "rows.pt", name)

    def site(self, *args, **more):
        return self.plan(*args, **more).start()

    def table(self, text, privacy, task=TABLE_TASK, **training):
        """A started site, whose statistics are so noisy that the job's bounds scale the columns."""
        raw = {"name": "t", "dataset": "d", "task": task, "privacy": privacy}
        job = Job.model_validate(raw | {"training": {"validation": 0} | training})
        tensors = {name: torch.from_numpy(it) for name, it in initial_tensors(job.task, 0).items()}
        (path := self.folder() / "rows.csv").write_text(text)
        site = self.around(job, table_manifest(job.task), tensors, path).start()
        site.send_statistics(np.zeros(statistics_shape(job.task)[0]), noise=1e9)
        return site

    def around(self, job, manifest, tensors, data, name="a"):
        registration = None
        if job.task.kind == "table":
            registration = Registration(form=settle(data).form)
        setup = Setup(
            site=name,
            job=job.model_dump_json(),
            manifest=manifest.model_dump_json(),
            code=data.parent,
            state=data.parent / "state",
            data=data,
            person="who" if job.privacy.unit == "person" else None,
            registration=registration,
            data_key="0e" * 16,
            split_key="0f" * 16,
        )
        return Site(job, manifest, tensors, setup)
