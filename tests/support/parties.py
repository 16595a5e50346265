"""Sealed channels between parties, joined in memory."""

import asyncio

import numpy as np
from blake3 import blake3

from blindsum_common.secagg.keys import JobKeys
from blindsum_common.vertical import intersection
from blindsum_common.vertical.channel import PeerChannel
from support.in_memory_sum import Authority

CONTEXT = bytes(32)


def joined(carry=lambda sealed: [sealed]):
    """The two ends of a channel. `carry` says what arrives for each fragment that is sent."""
    authority, ends = Authority(), []
    keys = [JobKeys(authority.enrol(name), authority.federation, CONTEXT) for name in "ab"]
    for own in 0, 1:

        def post(sealed, to=1 - own):
            for fragment in carry(sealed):
                ends[to].deliver(fragment)

        ends.append(PeerChannel(keys[own], keys[1 - own].public, CONTEXT, post))
    return ends


def digests(ids):
    data = b"".join(blake3(str(name).encode()).digest() for name in ids)
    return np.frombuffer(data, intersection.POINT)


def intersect(holder, *others, require=lambda count: None):
    """Whether each other party has each of the holder's IDs, and every party's shared rows."""

    async def lead(channels):
        places = await intersection.match(
            ids := digests(holder), channels, CONTEXT, lambda size: None
        )
        return places >= 0, intersection.announce(ids, places, channels)

    async def run():
        near, far = zip(*(joined() for _ in others), strict=True)
        answers = map(
            intersection.answer,
            map(digests, others),
            far,
            [CONTEXT] * len(far),
            [require] * len(far),
        )
        (has, rows), *rest = await asyncio.gather(lead(near), *answers)
        return has, [rows, *rest]

    return asyncio.run(run())
