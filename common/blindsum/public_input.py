"""Something that all sites of a sum compute from, such as the model, known by its digest."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from blake3 import blake3

from blindsum.arrays import Array


@dataclass(frozen=True, eq=False)
class PublicInput:
    name: str
    data: Array  # Bytes, which nobody changes afterwards.
    digest: bytes

    @classmethod
    def of(cls, name: str, array: Array) -> Self:
        data = array.view(np.uint8)
        return cls(name, data, blake3(data.data).digest())
