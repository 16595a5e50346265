"""The one source of noise and of secret samples. The job's seed never reaches it."""

import secrets

import numpy as np
from randomgen import AESCounter

KEY_BYTES = 16


def secret_generator() -> np.random.Generator:
    """Return a NumPy generator over AES-CTR, under a fresh key from the operating system."""
    return keyed_generator(secrets.token_bytes(KEY_BYTES))


def keyed_generator(key: bytes) -> np.random.Generator:
    """Return a NumPy generator over AES-CTR, under the given key.

    It is for secret draws that must come out the same after a restart, such as the validation
    split.
    """
    return np.random.Generator(AESCounter(key=int.from_bytes(key, "little")))
