"""Masks are AES-256-CTR streams, which are added to a vector or subtracted from it in chunks."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from blindsum_common.arrays import STRIDE, Array
from blindsum_common.secagg.keys import derive
from blindsum_common.v1.sum_pb2 import SiteKeys

_ZEROS = memoryview(bytes(4 * STRIDE))


class Mask:
    """A stream of random integers with a sign. Each use goes on where the last one stopped."""

    def __init__(self, key: bytes, sign: int) -> None:
        self.sign = sign
        # A key serves one stream only, so the counter can start at zero.
        self.cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()


def self_mask(plan: bytes, owner: SiteKeys, seed: bytes, sign: int) -> Mask:
    """Return the mask that a site's seed gives. The site adds it and the server subtracts it."""
    return Mask(derive(seed, "self mask", plan, owner, owner), sign)


def pair_mask(plan: bytes, owner: SiteKeys, peer: SiteKeys, secret: bytes) -> Mask:
    """Return the mask that `owner` applies for `peer`, who applies it with the opposite sign.

    `secret` is known to those two alone.
    """
    if owner.identity < peer.identity:
        return Mask(derive(secret, "pair mask", plan, owner, peer), 1)
    return Mask(derive(secret, "pair mask", plan, peer, owner), -1)


def apply_masks(masks: Iterable[Mask], integers: Array) -> None:
    """Mask the next stretch of a vector, in place."""
    masks = list(masks)
    stride = len(_ZEROS) // integers.itemsize
    scratch = bytearray(min(integers.nbytes, len(_ZEROS)) + 16)
    for start in range(0, len(integers), stride):
        chunk = integers[start : start + stride]
        stream = np.frombuffer(scratch, chunk.dtype, len(chunk))
        for mask in masks:
            mask.cipher.update_into(_ZEROS[: chunk.nbytes], scratch)
            (np.add if mask.sign > 0 else np.subtract)(chunk, stream, out=chunk)
