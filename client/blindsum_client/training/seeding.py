"""The global generators that a task draws on for shuffling, dropout and augmentation."""

import contextlib
import random
import secrets
from collections.abc import Iterator

import numpy as np
import torch

from blindsum.hashing import digest

# Where the 624 words of the Mersenne Twister lie in the state of torch's CPU generator.
_TWISTER_WORDS = slice(3, 3 + 624)


def round_seed(seed: int, site: str, kind: int, round: int) -> int:
    return int.from_bytes(digest("shuffling", seed, site, kind, round)[:8], "little") >> 1


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed torch, NumPy and `random`, and put back what they held. None means a secret seed.

    Record and person privacy need the secret: with a known stream of dropout masks, removing one
    example would hand every later one a different, known mask.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    entropy = secrets.randbits(256) if seed is None else seed
    on_gpu = device.type == "cuda"
    try:
        with torch.random.fork_rng(devices=[device] if on_gpu else []):
            random.seed(entropy)
            np.random.seed(np.random.SeedSequence(entropy).generate_state(8))
            torch.default_generator.manual_seed(entropy % 2**64)
            if on_gpu:
                torch.cuda.manual_seed(entropy % 2**64)
            if seed is None:
                _fill_twister()
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _fill_twister() -> None:
    """Torch's CPU generator uses only 32 bits of a seed, which are few enough to search."""
    state = torch.get_rng_state()
    words = state.numpy().view(np.uint64)[_TWISTER_WORDS]
    words[:] = np.frombuffer(secrets.token_bytes(4 * len(words)), np.uint32)
    torch.set_rng_state(state)
