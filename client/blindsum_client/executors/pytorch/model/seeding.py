"""The generators that a task draws on for shuffling, dropout and augmentation."""

import contextlib
import random
import secrets
from collections.abc import Iterator

import numpy as np
import torch

from blindsum_client.executors.pytorch.model.generators import TaskGenerators, fill_twister
from blindsum_common.hashing import digest
from blindsum_common.privacy.randomness import KEY_BYTES


@contextlib.contextmanager
def seeded(
    seed: int | bytes | None, device: torch.device, own: TaskGenerators | None = None
) -> Iterator[None]:
    """Seed torch, NumPy, `random` and a task's `own` generators, and put back what they held.

    Bytes are a secret seed, and None is a fresh one. Record and person privacy need the secret:
    with a known stream of dropout masks, or a known shuffle, removing one example would change
    the contribution of every later one in a known way.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    seed = secrets.token_bytes(KEY_BYTES) if seed is None else seed
    entropy = int.from_bytes(digest("entropy", seed)) if isinstance(seed, bytes) else seed
    on_gpu = device.type == "cuda"
    try:
        with torch.random.fork_rng(devices=[device] if on_gpu else []):
            random.seed(entropy)
            np.random.seed(np.random.SeedSequence(entropy).generate_state(8))
            torch.default_generator.manual_seed(entropy % 2**64)
            if on_gpu:
                torch.cuda.manual_seed(entropy % 2**64)
            if isinstance(seed, bytes):
                fill_twister(torch.default_generator, seed)
            with own.seeded(seed) if own else contextlib.nullcontext():
                yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
