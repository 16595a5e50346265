"""Where in a batch each example goes, so that no example moves another.

A batched kernel rounds a row differently by its place in the batch and by the batch's size, and
weights can be chosen so that the last bit decides a whole clipped gradient. In batches packed in
order, one added example shifts all that follow, and moves the sum by many times the bound.

So every batch has one public size, and each example draws its slot in it secretly. With or without
any one unit, the others' slots must have the same law. Two ways of drawing give that:

- Independent draws always do, but they fill the slots unevenly, so most of a batch is empty.
- A uniformly random injection into a public number of seats does, since what is left of it without
  one example is again a uniformly random injection. The seats are dealt to the slots in turn, so no
  slot is crowded. This needs a public bound on the number of examples.

If the examples outnumber the seats, they draw independently instead, and nothing fails. The law
then turns on one unit only if the others fill the seats exactly. `privacy/padding.py` bounds the
chance of that, and the accountant pays for it from delta. Each unit is clipped in either case.

An example's result depends on its slot, and not on which of the equal batches it is in. So each
takes the first batch in which its slot is free, and no batch is computed that would be empty.
"""

import math
from collections.abc import Iterator

import numpy as np

from blindsum_common.arrays import Indices
from blindsum_common.privacy.randomness import secret_generator

# In place of a number of seats, where the number of examples has no public bound.
UNBOUNDED = 0
_ANY_SEAT = 2**62


def draw_seats(count: int, seats: int) -> Indices:
    """Return a secret seat for each of `count` examples. They are distinct if there are enough."""
    if 0 < count <= seats:
        return secret_generator().choice(seats, count, replace=False)
    return secret_generator().integers(_ANY_SEAT, size=count)


def batch_size(seats: int, most: int) -> int:
    """Return the size, up to `most`, of the fewest equal batches that hold so many seats."""
    return math.ceil(seats / math.ceil(seats / most))


def fill_batches(drawn: Indices, size: int) -> Iterator[tuple[Indices, Indices]]:
    """Put the examples that have drawn these seats into batches of `size` slots.

    Yields, for each batch, the positions of its examples and the distinct slot of each.
    """
    slots = drawn % size
    by_slot = np.argsort(slots, kind="stable")
    loads = np.bincount(slots, minlength=size)
    firsts = np.cumsum(loads) - loads
    for depth in range(loads.max()):
        taken = np.flatnonzero(loads > depth)
        yield by_slot[firsts[taken] + depth], taken
