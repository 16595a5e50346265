"""Public arrays that the coordinator supplies for the sites to compute from, such as the model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from blake3 import blake3

from blindsum_common.arrays import Array


@dataclass(frozen=True, eq=False)
class Patch:
    """Turns the model whose digest is `base` into the one whose digest is `digest`."""

    base: bytes
    digest: bytes
    data: Array  # Bytes.


@dataclass(frozen=True, eq=False)
class PublicInput:
    """A named public array, as bytes, which is identified by its digest."""

    name: str
    data: Array  # Bytes, which nobody changes afterwards.
    digest: bytes
    patches: tuple[Patch, ...] = ()  # Each leads to the next, and the last to `data`.

    @classmethod
    def of(cls, name: str, array: Array, patches: tuple[Patch, ...] = ()) -> Self:
        """Wrap an array without copying it. `patches` are kept only if they lead to its digest."""
        data = array.view(np.uint8)
        digest = blake3(data.data).digest()
        return cls(name, data, digest, patches if patches and patches[-1].digest == digest else ())

    def patches_from(self, held: bytes | None) -> tuple[Patch, ...]:
        """Return the patches that lead here from the digest that a site holds, if any do."""
        bases = [patch.base for patch in self.patches]
        return self.patches[bases.index(held) :] if held in bases else ()
