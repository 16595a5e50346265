"""The work that every contender does: each site adds a fixed vector to the model, and no more.

So a round's time is all protocol. Peers import this in their own environments.
"""

import os
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
SPREAD = 0.01


def setting(name: str) -> int:
    return int(os.environ[f"SPEED_{name.upper()}"])


def folder() -> Path:
    return Path(os.environ["SPEED_FOLDER"])


def step_of(site: int, size: int) -> Vector:
    return np.random.default_rng(site).standard_normal(size, np.float32) * np.float32(SPREAD)


def mean_step(sites: int, size: int) -> Vector:
    return sum(step_of(site, size) for site in range(sites)) / np.float32(sites)


def first_model() -> Vector:
    return np.zeros(setting("size"), np.float32)


def round_closed() -> None:
    with (folder() / "closed").open("a") as file:
        file.write(f"{time.time()}\n")


def keep_model(model: Vector, rounds: int) -> None:
    """For the check that a contender really averaged. It ends the run."""
    np.save(folder() / "part.npy", model / np.float32(rounds))
    (folder() / "part.npy").replace(folder() / "step.npy")
