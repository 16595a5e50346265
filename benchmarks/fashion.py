"""Fashion-MNIST for the benchmarks that use it."""

import argparse
from pathlib import Path

import numpy as np
import torch
from harness import EXAMPLES, existing, module
from safetensors.numpy import save_file
from torch.utils.data import TensorDataset

from blindsum_common.arrays import Array

EXAMPLE = EXAMPLES / "fashion-mnist"
files = module(EXAMPLE / "prepare.py")


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument(
        "--data",
        type=existing,
        default="/usr/share/datasets/fashion-mnist",
        help="the folder of Fashion-MNIST's four *-ubyte.gz files (default: %(default)s)",
    )
    return made


def skewed_sites(images: Array, labels: Array, count: int, folder: Path) -> dict[str, Path]:
    """Dirichlet(1) label skew."""
    random, owners = np.random.default_rng(0), np.empty(len(labels), int)
    for label in range(10):
        chosen = labels == label
        owners[chosen] = random.choice(count, chosen.sum(), p=random.dirichlet([1] * count))
    sites = {f"site{n}": folder / f"{n}.safetensors" for n in range(count)}
    for n, path in enumerate(sites.values()):
        save_file({"images": images[owners == n], "labels": labels[owners == n]}, path)
    return sites


def dataset(images: Array, labels: Array) -> TensorDataset:
    return TensorDataset(torch.tensor(images) / 255, torch.tensor(labels))
