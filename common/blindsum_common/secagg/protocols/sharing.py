"""Secure aggregation by packed Shamir sharing (Franklin and Yung 1992) of the vector itself.

A site splits each block into shares and seals one to each site. In unmasking, each site adds up the
shares that the survivors dealt to it, and the server interpolates the total from those sums. The
phases are in `relaying`.

A polynomial of degree t - 1 carries t - c values and c random ones, so c sites learn nothing, and
any t sums of shares give the total. The site at index i holds the value at x = i + 1.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg.fixed_point import ImplausibleTotalError, length
from blindsum_common.secagg.protocols import field
from blindsum_common.secagg.protocols.relaying import ClientScheme, ServerScheme
from blindsum_common.secagg.protocols.sealing import TAG_BYTES, SealedChannels
from blindsum_common.secagg.protocols.uploads import BlockFile, BlockStore
from blindsum_common.transport.network import CHUNK_BYTES
from blindsum_common.v1.sum_pb2 import Plan

# These are the largest primes below 2^32, so a scrambled segment is uniform to 1e-9 in each value.
_PRIMES = (2**32 - 5, 2**32 - 17)


class Scheme:
    """The points and sizes of the sharing, which both sides derive from the plan."""

    def __init__(self, plan: Plan) -> None:
        sites, threshold = len(plan.roster), plan.threshold
        self.primes = field.primes_for(plan, _PRIMES)
        self.holders = tuple(range(1, sites + 1))
        # Even with no colluders, one random value keeps each peer from reading its share.
        self.packed = max(threshold - max(plan.colluders, 1), 1)
        # A polynomial takes the packed values at the first points, and random ones at the rest.
        self.points = tuple(range(sites + 1, sites + 1 + threshold))
        width = field.WORD.itemsize * len(self.primes)
        self.polynomials = min(CHUNK_BYTES // (sites * width), -(-length(plan) // self.packed))
        self.stride = self.packed * self.polynomials  # The number of values in a block.
        self.sealed_bytes = width * self.polynomials + TAG_BYTES

    def split(self, integers: Array) -> Array:
        """Return the shares of a block, indexed by holder, prime field and polynomial."""
        shares = []
        for prime in self.primes:
            random = field.uniform(len(self.points) * self.polynomials - self.stride, prime)
            values = np.concatenate([field.residues(integers, prime), random])
            rows = values.reshape(len(self.points), -1)
            shares.append(field.evaluate(self.points, rows, self.holders, prime))
        return np.stack(shares, axis=1).astype(field.WORD)


class SharingClientScheme(ClientScheme):
    """A site deals shares of its own blocks, and adds up the shares that it is dealt."""

    def __init__(self, plan: Plan, channels: SealedChannels) -> None:
        self._scheme = Scheme(plan)
        self._channels = channels
        self._sites = [keys.site for keys in plan.roster]
        self.stride = self._scheme.stride

    def hide(self, integers: Array, block: int) -> bytes:
        """Seal a share to each site. This site's own comes back too, so it need keep nothing."""
        shares = zip(self._sites, self._scheme.split(integers), strict=True)
        return b"".join(self._channels.seal(site, share.tobytes(), block) for site, share in shares)

    def unmask(self, data: bytes, block: int, survivors: list[str]) -> Array | list[str]:
        """Add up one share from each of the agreed survivors, and from nobody else."""
        scheme, size = self._scheme, self._scheme.sealed_bytes
        if len(data) != size * len(survivors):
            raise ProtocolError("the shares are not those of the survivors")
        total = np.zeros((len(scheme.primes), scheme.polynomials), np.uint64)
        unreadable = []
        for place, site in enumerate(survivors):
            if share := self._channels.unseal(site, data[place * size : (place + 1) * size], block):
                total += np.frombuffer(share, field.WORD).reshape(total.shape)
            else:
                unreadable.append(site)
        if unreadable:
            return unreadable
        return total % np.array(scheme.primes, np.uint64)[:, None]


class SharingServerScheme(ServerScheme):
    """The server passes each sealed share to its holder, and interpolates the holders' sums."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._scheme = Scheme(plan)
        self._index = {keys.site: index for index, keys in enumerate(plan.roster)}
        self._uploads: Sequence[BlockFile] = ()
        self.stride = self._scheme.stride
        self.answer_length = self._scheme.polynomials

    def check_block(self, data: bytes) -> None:
        """Raise ProtocolError unless this is as long as one sealed share for each site."""
        if len(data) != self._scheme.sealed_bytes * len(self._index):
            raise ProtocolError("a chunk of the upload does not fit")

    def prepare(self, uploads: Sequence[BlockFile], store: BlockStore) -> None:
        """Keep the uploads as they are, since sealed shares cannot be added."""
        self._uploads = uploads

    def relayed(self, site: str, block: int) -> bytes:
        """Return the share of this block that each survivor sealed to the site."""
        size = self._scheme.sealed_bytes
        start = size * self._index[site]
        return b"".join(upload.read(block, start, size) for upload in self._uploads)

    def combine(self, answers: Mapping[str, Array]) -> tuple[Array, list[str]]:
        """Interpolate a block. One spare answer detects a wrong one, and two identify it."""
        if (values := self._interpolate(answers)) is not None:
            return values, []
        if len(answers) > self._plan.threshold + 1:
            for suspect in answers:
                others = {site: answer for site, answer in answers.items() if site != suspect}
                if (values := self._interpolate(others)) is not None:
                    return values, [suspect]
        raise ImplausibleTotalError("the sums of shares do not agree")

    def _interpolate(self, answers: Mapping[str, Array]) -> Array | None:
        """Return the block that the first t answers give, or None if the others contradict it."""
        scheme, threshold, parts = self._scheme, self._plan.threshold, []
        points = tuple(self._index[site] + 1 for site in answers)
        wanted = scheme.points[: scheme.packed] + points[threshold:]
        for prime, rows in zip(scheme.primes, np.stack([*answers.values()], axis=1), strict=True):
            found = field.evaluate(points[:threshold], rows[:threshold], wanted, prime)
            if not np.array_equal(found[scheme.packed :], rows[threshold:]):
                return None
            parts.append(found[: scheme.packed].ravel())
        return field.integers(parts, scheme.primes, self._plan)
