"""An ordered, encrypted stream of messages between two parties, for one attempt at a job."""

import asyncio
import itertools
from collections.abc import Callable

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import DTypeLike

from blindsum_common.arrays import Array, strides
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg.keys import JobKeys, derive
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.sum_pb2 import SiteKeys

_MAX_WAITING_BYTES = 128 * 1024 * 1024
_MORE, _LAST = b"\0", b"\1"


class PeerChannel:
    """One party's end of an AES-GCM channel to a peer, which the coordinator relays.

    Each nonce is a counter, so a fragment that is dropped, repeated or reordered makes decryption
    fail.
    """

    def __init__(
        self, keys: JobKeys, peer: SiteKeys, plan_hash: bytes, post: Callable[[bytes], None]
    ) -> None:
        secret = keys.secret_with(peer)
        own = keys.public
        self.peer = peer.site
        self._out = AESGCM(derive(secret, "channel", plan_hash, own, peer))
        self._in = AESGCM(derive(secret, "channel", plan_hash, peer, own))
        self._sent, self._delivered = itertools.count(), itertools.count()
        self._post = post
        self._fragments: asyncio.Queue[bytes] = asyncio.Queue()
        self._waiting_bytes = 0

    def send(self, array: Array) -> None:
        """Encrypt and post an array in fragments. An empty array is sent as one empty fragment."""
        data = array.tobytes()
        for piece in [*strides(len(data), size=CHUNK_BYTES)] or [slice(0, 0)]:
            fragment = (_LAST if piece.stop == len(data) else _MORE) + data[piece]
            self._post(self._out.encrypt(next(self._sent).to_bytes(12), fragment, None))

    def deliver(self, sealed: bytes) -> None:
        """Decrypt a fragment that has arrived from the peer, and queue it for `receive`."""
        try:
            fragment = self._in.decrypt(next(self._delivered).to_bytes(12), sealed, None)
        except InvalidTag:
            raise ProtocolError(f"a message from {self.peer} does not unseal") from None
        self._waiting_bytes += len(sealed)
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            raise ProtocolError(f"{self.peer} sent more than it was asked for")
        self._fragments.put_nowait(fragment)

    async def receive(self, dtype: DTypeLike, count: int | None = None) -> Array:
        """Wait for the next message, which must hold `count` values if that is given."""
        fragments = [await self._fragments.get()]
        while fragments[-1][:1] != _LAST:
            fragments.append(await self._fragments.get())
        self._waiting_bytes -= sum(len(fragment) + 16 for fragment in fragments)
        data = b"".join(fragment[1:] for fragment in fragments)
        found, odd = divmod(len(data), np.dtype(dtype).itemsize)
        if odd or count not in (None, found):
            raise ProtocolError(f"a message from {self.peer} has the wrong length")
        return np.frombuffer(data, dtype)
