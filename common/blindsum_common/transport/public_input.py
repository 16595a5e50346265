"""Something that all sites of a sum compute from, such as the model, known by its digest."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from blake3 import blake3

from blindsum_common.arrays import Array


@dataclass(frozen=True)
class Patch:
    """Turns the model whose digest is `base` into the one whose digest is `digest`."""

    base: bytes
    digest: bytes
    data: bytes


@dataclass(frozen=True, eq=False)
class PublicInput:
    name: str
    data: Array  # Bytes, which nobody changes afterwards.
    digest: bytes
    patches: tuple[Patch, ...] = ()  # Each leads to the next, and the last to `data`.

    @classmethod
    def of(cls, name: str, array: Array, patches: tuple[Patch, ...] = ()) -> Self:
        data = array.view(np.uint8)
        digest = blake3(data.data).digest()
        return cls(name, data, digest, patches if patches and patches[-1].digest == digest else ())

    def patches_from(self, held: bytes | None) -> tuple[Patch, ...]:
        """Those that lead here from what a site holds, if any do."""
        bases = [patch.base for patch in self.patches]
        return self.patches[bases.index(held) :] if held in bases else ()
