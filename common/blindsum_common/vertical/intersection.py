"""Private set intersection by Diffie-Hellman (Meadows 1986), in Ed25519's prime-order group.

The label holder runs it with each other party. Both hash their IDs to points and multiply them by a
fresh secret; a point multiplied by both secrets is equal exactly if the ID is.

1. They exchange their blinded IDs, and each blinds the other's again.
2. The holder returns the party's, shuffled. So the party can count the matches, and not place them.
3. Only if there are enough does the party return the holder's. The holder then knows which of its
   IDs that party has.
4. The holder tells each party which of its rows all parties have.

IDs are given as 32-byte digests. They stream in lock step, so no list is ever in flight whole.
"""

import asyncio
import functools
import secrets
from collections.abc import Callable, Sequence

import numpy as np
from blake3 import blake3
from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from blindsum_common.arrays import Array, Indices, strides
from blindsum_common.errors import ProtocolError
from blindsum_common.privacy.randomness import secret_generator
from blindsum_common.vertical.channel import PeerChannel

MAX_IDS = 10_000_000
POINT = np.dtype("V32")
_CHUNK, _LIST_CHUNK = 2048, 65_536


class Blinder:
    """Hashes IDs to curve points, and multiplies points by one fresh secret scalar."""

    def __init__(self, context: bytes) -> None:
        self._context = context
        self._secret = sodium.crypto_core_ed25519_scalar_reduce(secrets.token_bytes(64))

    async def blind(self, ids: Array) -> Array:
        return await asyncio.to_thread(_each, lambda it: self._multiply(self._point(it)), ids)

    async def reblind(self, points: Array) -> Array:
        return await asyncio.to_thread(_each, self._multiply, points)

    def _point(self, digest: bytes) -> bytes:
        """Hash an ID to the sum of two Elligator points, since one alone is not uniform."""
        wide = blake3(digest, key=self._context).digest(64)
        halves = map(sodium.crypto_core_ed25519_from_uniform, (wide[:32], wide[32:]))
        return sodium.crypto_core_ed25519_add(*halves)

    def _multiply(self, point: bytes) -> bytes:
        try:  # libsodium refuses any point outside the prime-order group.
            return sodium.crypto_scalarmult_ed25519_noclamp(self._secret, point)
        except CryptoError:
            raise ProtocolError("a blinded ID is not in the group") from None


async def match(
    ids: Array, channels: Sequence[PeerChannel], context: bytes, require: Callable[[int], None]
) -> Indices:
    """Run the label holder's side of the intersection with every other party.

    Returns, for each party and each of `ids`, the ID's position in that party's secret order, or
    -1. `require` is given the size of the smallest party's table, and raises if that is too small.
    """
    blinder = Blinder(context)
    order = secret_generator().permutation(len(ids))
    sizes = [await _exchange_sizes(channel, len(ids)) for channel in channels]
    require(min(sizes))
    parts = [[np.empty(0, POINT)] for _ in channels]

    async def send(start: int) -> None:
        blinded = await blinder.blind(ids[order[start : start + _CHUNK]])
        for channel, size in zip(channels, sizes, strict=True):
            if start < max(len(ids), size):
                channel.send(blinded)

    await send(0)
    for start in range(0, max(len(ids), *sizes), _CHUNK):
        await send(start + _CHUNK)  # One chunk ahead, so that all parties work at once.
        for channel, size, received in zip(channels, sizes, parts, strict=True):
            if start < max(len(ids), size):
                blinded = await channel.receive(POINT, _in_chunk(size, start))
                received.append(await blinder.reblind(blinded))
    places = np.full((len(channels), len(ids)), -1)
    for channel, found, theirs in zip(channels, places, map(np.concatenate, parts), strict=True):
        await _send_list(channel, theirs[secret_generator().permutation(len(theirs))])
        ours = await _receive_list(channel, len(ids))
        common = functools.partial(np.intersect1d, return_indices=True)
        _, here, there = await asyncio.to_thread(common, ours, theirs)
        found[order[here]] = there
    return places


def announce(ids: Array, places: Indices, channels: Sequence[PeerChannel]) -> Indices:
    """Tell each party which of its rows all parties have, and return the holder's own such rows.

    All get them in the order of the IDs' digests, which says nothing of any table's own order.
    """
    shared = np.flatnonzero((places >= 0).all(axis=0))
    shared = shared[np.argsort(ids[shared])]
    for channel, found in zip(channels, places, strict=True):
        channel.send(found[shared].astype("<u4"))
    return shared


async def answer(
    ids: Array, holder: PeerChannel, context: bytes, require: Callable[[int], None]
) -> Indices:
    """Run a feature party's side of the intersection, and return its rows that all parties have.

    `require` is given the number of IDs shared with the holder, and raises if they are too few.
    """
    blinder = Blinder(context)
    order = secret_generator().permutation(len(ids))
    size = await _exchange_sizes(holder, len(ids))
    parts = [np.empty(0, POINT)]
    for start in range(0, max(size, len(ids)), _CHUNK):
        parts.append(await blinder.reblind(await holder.receive(POINT, _in_chunk(size, start))))
        holder.send(await blinder.blind(ids[order[start : start + _CHUNK]]))
    holders = np.concatenate(parts)
    own = await _receive_list(holder, len(ids))
    require(len(await asyncio.to_thread(np.intersect1d, holders, own)))
    await _send_list(holder, holders)
    places = await holder.receive("<u4")
    if len(np.unique(places[places < len(ids)])) != len(places) or len(places) > size:
        raise ProtocolError("the label holder named rows that cannot be shared")
    return order[places]


async def _exchange_sizes(channel: PeerChannel, own: int) -> int:
    channel.send(np.array([own], "<u8"))
    if (size := int((await channel.receive("<u8", 1))[0])) > MAX_IDS:
        raise ProtocolError(f"{channel.peer} has over the limit of {MAX_IDS:,} IDs")
    return size


async def _send_list(channel: PeerChannel, points: Array) -> None:
    for piece in strides(len(points), size=_LIST_CHUNK):
        channel.send(points[piece])
        await channel.receive("u1", 0)  # Wait for the peer's acknowledgement.


async def _receive_list(channel: PeerChannel, count: int) -> Array:
    parts = [np.empty(0, POINT)]
    for piece in strides(count, size=_LIST_CHUNK):
        parts.append(await channel.receive(POINT, piece.stop - piece.start))
        channel.send(np.empty(0))
    return np.concatenate(parts)


def _in_chunk(size: int, start: int) -> int:
    return min(max(size - start, 0), _CHUNK)


def _each(function: Callable[[bytes], bytes], items: Array) -> Array:
    return np.frombuffer(b"".join(map(function, items.tolist())), POINT)
