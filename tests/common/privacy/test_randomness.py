"""Secret randomness is AES under the operating system's key, whatever else is seeded."""

import random

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from blindsum_common.privacy.randomness import keyed_generator, secret_generator


def test_seeding_everything_does_not_repeat_the_noise():
    draws = []
    for _ in range(2):
        random.seed(0)
        np.random.seed(0)
        draws.append(secret_generator().normal(size=100))
    assert (draws[0] != draws[1]).all()


def test_the_bits_are_aes_of_a_counter_under_the_whole_key():
    key = bytes(range(1, 17))
    counters = b"".join(count.to_bytes(16, "little") for count in range(300))
    expected = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
    assert keyed_generator(key).bit_generator.random_raw(600).astype("<u8").tobytes() == expected
