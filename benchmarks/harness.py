"""What the accuracy benchmarks share: running a job, scoring its model, printing a table."""

import argparse
import contextlib
import csv
import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import blindsum
from blindsum_common.algorithms.training import algorithm
from blindsum_common.algorithms.training.state import TrainingState
from blindsum_common.results.summary import MODEL_FILE, ROUNDS_FILE, RoundRecord, Summary

JOBS = Path(__file__).parent / "jobs"
EXAMPLES = Path(__file__).parent.parent / "examples"


@dataclass(frozen=True)
class Run:
    summary: Summary
    rounds: list[RoundRecord]
    weights: dict[str, Tensor]

    def model(self, task: blindsum.Task) -> nn.Module:
        model = task.model()
        model.load_state_dict(self.weights)
        return model


def simulate(job: Path, sites: Mapping[str, Path], overrides: Mapping[str, Any]) -> Run:
    with scratch() as out:
        return read_run(blindsum.simulate(job, sites, out, overrides=overrides, quiet=True), out)


def read_run(summary: Summary, out: Path) -> Run:
    lines = (out / ROUNDS_FILE).read_text(encoding="utf-8").splitlines()
    weights = {name: tensor.clone() for name, tensor in load_file(out / MODEL_FILE).items()}
    return Run(summary, [RoundRecord.model_validate_json(line) for line in lines], weights)


@contextlib.contextmanager
def watching(see: Callable[[dict[str, Tensor]], None]) -> Iterator[None]:
    """Show `see` the coordinator's model after each round of a simulation.

    A job's own validation rows are drawn secretly and afresh, so two jobs never share them.
    """
    server_update = algorithm.server_update

    def watched(*arguments: Any) -> TrainingState:
        after = server_update(*arguments)
        see({info.name: torch.tensor(values) for info, values in after.model.tensors()})
        return after

    with mock.patch.object(algorithm, "server_update", watched):
        yield


@torch.no_grad()
def accuracy(task: blindsum.Task, model: nn.Module, data: Dataset[Any]) -> float:
    model.eval()
    hits = [task.metrics(model, batch)["accuracy"] for batch in DataLoader(data, 500)]
    return torch.cat(hits).double().mean().item()


def module(path: Path) -> ModuleType:
    """Import a file by its path, since every job calls its own task.py."""
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="blindsum-benchmark-") as folder:
        yield Path(folder)


def write_rows(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def existing(text: str) -> Path:
    """The type of an option that says where data are."""
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist; see docs/benchmarks/accuracy.md")
    return Path(text)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")
