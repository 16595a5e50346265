"""Where in a batch each example goes, so that no example moves another.

A batched kernel rounds a row differently by its place in the batch and by the batch's size, and
weights can be chosen so that the last bit decides a whole clipped gradient. In batches packed in
order, one added example shifts all that follow, and moves the sum by many times the bound.

So every batch has one size, and each example draws its slot in it secretly and independently. With
or without any one unit, the others' rows then have the same law. The price is the empty slots.
"""

from collections.abc import Iterator

import numpy as np

from blindsum_common.arrays import Indices
from blindsum_common.privacy.randomness import secret_generator


def assign_random_slots(count: int, size: int) -> Iterator[tuple[Indices, Indices]]:
    """Spread `count` examples over batches of `size` slots, by secret, independent draws.

    Yields, for each batch, the positions of its examples and the distinct slot of each.
    """
    slots = secret_generator().integers(size, size=count)
    by_slot = np.argsort(slots, kind="stable")
    loads = np.bincount(slots, minlength=size)
    firsts = np.cumsum(loads) - loads
    for depth in range(loads.max()):
        taken = np.flatnonzero(loads > depth)
        yield by_slot[firsts[taken] + depth], taken
