"""Packed Shamir sharing (Franklin and Yung 1992) of the vector itself.

A polynomial of degree t - 1 carries t - c values and c random ones, so c sites learn nothing, and
any t sums of shares give the total. The site at index i holds the value at x = i + 1.
"""

from collections.abc import Mapping

import numpy as np

from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError
from blindsum_common.membership.identity import Identity
from blindsum_common.secagg.fixed_point import ImplausibleTotalError, length
from blindsum_common.secagg.keys import SumKeys
from blindsum_common.secagg.protocols import field
from blindsum_common.secagg.protocols.aggregator import Spool
from blindsum_common.secagg.protocols.relaying import RelayingAggregator, RelayingClient
from blindsum_common.secagg.protocols.sealing_client import TAG_BYTES
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.sum_pb2 import Plan

# The largest below 2^32, so that a scrambled segment is uniform to 1e-9 in each coordinate.
_PRIMES = (2**32 - 5, 2**32 - 17)


class Scheme:
    def __init__(self, plan: Plan) -> None:
        sites, threshold = len(plan.roster), plan.threshold
        self.primes = field.primes_for(plan, _PRIMES)
        self.holders = tuple(range(1, sites + 1))
        # Even with no colluders, one random value keeps each peer from reading its share.
        self.packed = max(threshold - max(plan.colluders, 1), 1)
        self.points = tuple(range(sites + 1, sites + 1 + threshold))  # Values, then random ones.
        width = field.WORD.itemsize * len(self.primes)
        self.polynomials = min(CHUNK_BYTES // (sites * width), -(-length(plan) // self.packed))
        self.stride = self.packed * self.polynomials  # Of a block.
        self.sealed_bytes = width * self.polynomials + TAG_BYTES

    def split(self, integers: Array) -> Array:
        """Shares of a block: [holder, field, polynomial]."""
        shares = []
        for prime in self.primes:
            random = field.uniform(len(self.points) * self.polynomials - self.stride, prime)
            values = np.concatenate([field.residues(integers, prime), random])
            rows = values.reshape(len(self.points), -1)
            shares.append(field.evaluate(self.points, rows, self.holders, prime))
        return np.stack(shares, axis=1).astype(field.WORD)


class SharingClient(RelayingClient):
    def __init__(self, plan: Plan, plan_hash: bytes, keys: SumKeys, identity: Identity) -> None:
        super().__init__(plan, plan_hash, keys, identity)
        self._scheme = Scheme(plan)
        self.stride = self._scheme.stride

    def _deal(self) -> None:
        self._awaits = "survivors"

    def _hide_block(self, integers: Array, block: int) -> bytes:
        """Its own share is sealed too, and comes back with the others, so a site keeps nothing."""
        shares = zip(self._roster, self._scheme.split(integers), strict=True)
        return b"".join(self._seal(site, share.tobytes(), block) for site, share in shares)

    def _open_block(self, data: bytes, block: int) -> Array | list[str]:
        """The sum of exactly the agreed survivors' shares."""
        scheme, size = self._scheme, self._scheme.sealed_bytes
        if len(data) != size * len(self._survivors):
            raise ProtocolError("the shares are not those of the survivors")
        total, bad = np.zeros((len(scheme.primes), scheme.polynomials), np.uint64), []
        for place, site in enumerate(self._survivors):
            if share := self._unseal(site, data[place * size : (place + 1) * size], block):
                total += np.frombuffer(share, field.WORD).reshape(total.shape)
            else:
                bad.append(site)
        return bad or total % np.array(scheme.primes, np.uint64)[:, None]


class SharingAggregator(RelayingAggregator):
    def __init__(self, plan: Plan, spool: Spool) -> None:
        self._scheme = scheme = Scheme(plan)
        super().__init__(plan, spool, scheme.stride, scheme.polynomials)

    def _check_block(self, data: bytes) -> None:
        if len(data) != self._scheme.sealed_bytes * len(self._roster):
            raise ProtocolError("a chunk of the upload does not fit")

    def _relayed(self, site: str, block: int) -> bytes:
        size = self._scheme.sealed_bytes
        start = size * self._index[site]
        return b"".join(self._hidden[dealer].read(block, start, size) for dealer in self.survivors)

    def _combine(self, answers: Mapping[str, Array]) -> Array:
        """One answer to spare shows that one is wrong, and two show which."""
        suspects = [*answers] if len(answers) > self.plan.threshold + 1 else []
        for suspect in [None, *suspects]:
            block = self._interpolate({s: it for s, it in answers.items() if s != suspect})
            if block is not None:
                if suspect is not None:
                    self._expose(suspect)
                return block
        raise ImplausibleTotalError("the sums of shares do not agree")

    def _interpolate(self, answers: Mapping[str, Array]) -> Array | None:
        scheme, threshold, parts = self._scheme, self.plan.threshold, []
        points = tuple(self._index[site] + 1 for site in answers)
        wanted = scheme.points[: scheme.packed] + points[threshold:]
        for prime, rows in zip(scheme.primes, np.stack([*answers.values()], axis=1), strict=True):
            found = field.evaluate(points[:threshold], rows[:threshold], wanted, prime)
            if not np.array_equal(found[scheme.packed :], rows[threshold:]):
                return None
            parts.append(found[: scheme.packed].ravel())
        return field.integers(parts, scheme.primes, self.plan)
