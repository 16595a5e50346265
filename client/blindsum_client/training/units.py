"""Units of privacy: grouping examples by person, the validation split, and Poisson samples."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from blindsum.arrays import Indices
from blindsum.privacy.randomness import keyed_generator, secret_generator


@dataclass(frozen=True, eq=False)
class Units:
    """Unit k owns `examples[starts[k] : starts[k + 1]]`."""

    examples: Indices
    starts: Indices

    @classmethod
    def of_records(cls, count: int) -> Self:
        return cls(np.arange(count), np.arange(count + 1))

    @classmethod
    def of_persons(cls, persons: Iterable[object]) -> Self:
        numbers: dict[Hashable, int] = {}
        owners = np.fromiter((_number(person, numbers) for person in persons), np.int64)
        known = np.flatnonzero(owners >= 0)
        order = np.argsort(owners[known], kind="stable")
        return cls(known[order], _starts(np.bincount(owners[known])))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.starts)

    def select(self, chosen: Indices) -> Self:
        sizes = self.starts[chosen + 1] - self.starts[chosen]
        starts = _starts(sizes)
        places = np.arange(starts[-1]) + np.repeat(self.starts[chosen] - starts[:-1], sizes)
        return type(self)(self.examples[places], starts)

    def split(self, key: bytes, share: float) -> tuple[Self, Self]:
        """Training and validation, by an independent coin for each unit."""
        held_out = keyed_generator(key).random(len(self)) < share
        return self.select(np.flatnonzero(~held_out)), self.select(np.flatnonzero(held_out))

    def sample(self, rate: float) -> Self:
        """A fresh, secret Poisson sample.

        A uniform subset of binomial size has the law of a coin for each unit, and costs less.
        """
        secret = secret_generator()
        size = secret.binomial(len(self), rate)
        return self.select(np.sort(secret.choice(len(self), size, replace=False, shuffle=False)))

    def chunks(self, size: int) -> Iterator[Self]:
        """Runs of whole units with up to `size` examples. A larger unit comes alone."""
        first = 0
        while first < len(self):
            fitting = int(np.searchsorted(self.starts, self.starts[first] + size, "right")) - 1
            last = max(fitting, first + 1)
            starts = self.starts[first : last + 1]
            yield type(self)(self.examples[starts[0] : starts[-1]], starts - starts[0])
            first = last


def _starts(sizes: Indices) -> Indices:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes)])


def _number(person: object, numbers: dict[Hashable, int]) -> int:
    try:
        return numbers.setdefault(_by_value(person), len(numbers))
    except (TypeError, ValueError):
        return -1


def _by_value(person: Any) -> Hashable:
    """A key that is equal for all of one person's rows, or ValueError.

    Tensors, NaN and plain objects hash by identity, which would make each row its own person.
    """
    if hasattr(person, "tolist"):
        person = person.tolist()
    if isinstance(person, list | tuple):
        return tuple(None if part is None else _by_value(part) for part in person)
    kind: Any = type(person)
    if person is None or person != person or kind.__eq__ is object.__eq__:
        raise ValueError("this names no person")
    key: Hashable = person
    return key
