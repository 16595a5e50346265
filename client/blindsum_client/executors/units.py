"""Units of privacy: grouping examples by person, Poisson samples, and padding."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.privacy.padding import most_sampled
from blindsum_common.privacy.query import Split
from blindsum_common.privacy.randomness import secret_generator

# In place of an example's index: one that is computed on like any other, and counts for nothing.
BLANK = -1


@dataclass(frozen=True)
class Padding:
    """The public shape of the work on some units, whatever their true number and sizes."""

    units: int = 0  # Zero for no padding.
    examples_each: int = 1

    def of_sample(self, rate: float) -> "Padding":
        return Padding(most_sampled(self.units, rate), self.examples_each)


NO_PADDING = Padding()


@dataclass(frozen=True, eq=False)
class Units:
    """Examples, grouped by unit of privacy. Unit k owns `examples[starts[k] : starts[k + 1]]`."""

    examples: Indices
    starts: Indices
    weights: Floats | None = None  # After padding: how many examples each one stands for.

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

    def where(self, wanted: Array) -> Self:
        """The units for which `wanted` is true."""
        return self.select(np.flatnonzero(wanted))

    @property
    def firsts(self) -> Indices:
        """Each unit's first example."""
        return self.examples[self.starts[:-1]]

    def sample(self, rate: float, padding: Padding = NO_PADDING) -> Self:
        """A fresh, secret Poisson sample. `padding` is that of all the units.

        A uniform subset of binomial size has the law of a coin for each unit, and costs less.
        """
        secret = secret_generator()
        size = secret.binomial(len(self), rate)
        chosen = np.sort(secret.choice(len(self), size, replace=False, shuffle=False))
        if not padding.units:
            return self.select(chosen)
        return self._padded(chosen, padding.of_sample(rate))

    def _padded(self, chosen: Indices, padding: Padding) -> Self:
        """The chosen units and some blank ones, in a secret order, each with equally many examples.

        The order is a uniformly random injection into a public number of places, so the others'
        places have the same law whether one unit or a blank is there. A batched kernel rounds a
        row by its place, and that cannot then tie one unit's vector to another's presence.

        A unit with more examples gives an evenly spaced sample of its own, from a secret start,
        with weights that keep its sum and its mean unbiased. So a large unit takes no longer.
        """
        count, each = max(padding.units, len(chosen)), padding.examples_each
        sizes, starts = np.zeros((2, count, 1), np.int64)
        slots = secret_generator().permutation(count)[: len(chosen)]
        starts[slots, 0] = self.starts[chosen]
        sizes[slots, 0] = self.starts[chosen + 1] - self.starts[chosen]
        span, steps = np.maximum(sizes, each), np.arange(each)
        places = (secret_generator().integers(span) + steps * span // each) % span
        real = places < sizes
        examples = np.full(real.shape, BLANK)
        examples[real] = self.examples[(starts + places)[real]]
        weights = real * (span / each)
        return type(self)(examples.ravel(), np.arange(count + 1) * each, weights.ravel())

    def chunks(self, size: int) -> Iterator[Self]:
        """Runs of whole units with up to `size` examples. A larger unit comes alone."""
        first = 0
        while first < len(self):
            fitting = int(np.searchsorted(self.starts, self.starts[first] + size, "right")) - 1
            last = max(fitting, first + 1)
            starts = self.starts[first : last + 1]
            own = slice(starts[0], starts[-1])
            weights = None if self.weights is None else self.weights[own]
            yield type(self)(self.examples[own], starts - starts[0], weights)
            first = last


@dataclass(frozen=True, eq=False)
class Parts:
    """A site's units, split between training and validation."""

    whole: Units
    training: Units
    validation: Units

    @classmethod
    def by_coins(cls, units: Units, coins: Floats, held_out: float) -> Self:
        return cls(units, units.where(coins >= held_out), units.where(coins < held_out))

    def of(self, split: Split) -> Units:
        """The units that a query of this split reads."""
        return {"training": self.training, "validation": self.validation, "all": self.whole}[split]


def _starts(sizes: Indices) -> Indices:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes)])


def _number(person: object, numbers: dict[Hashable, int]) -> int:
    try:
        return numbers.setdefault(by_value(person), len(numbers))
    except (TypeError, ValueError):
        return -1


def by_value(person: Any) -> Hashable:
    """A key that is equal for all of one person's rows, or ValueError.

    Tensors, NaN and plain objects hash by identity, which would make each row its own person.
    """
    if hasattr(person, "tolist"):
        person = person.tolist()
    if isinstance(person, list | tuple):
        return tuple(None if part is None else by_value(part) for part in person)
    kind: Any = type(person)
    if person is None or person != person or kind.__eq__ is object.__eq__:
        raise ValueError("this names no person")
    key: Hashable = person
    return key
