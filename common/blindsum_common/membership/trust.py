"""Which peers a site has confirmed, and the fingerprint by which it confirms all at once.

The coordinator is the certificate authority, so it can invent sites. A site therefore counts on a
peer's noise only if its administrator has confirmed that peer's identity key by another channel.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from blindsum_common.hashing import digest
from blindsum_common.membership.identity import fingerprint
from blindsum_common.v1.site_pb2 import ConfirmedPeers
from blindsum_common.v1.sum_pb2 import SiteKeys

# A site's name, and the fingerprint of its identity key.
Peer = tuple[str, str]
# The coordinator writes the list of sites, so its fingerprint must resist collisions. That takes
# more bytes than a key's fingerprint, which need only resist second preimages.
FEDERATION_BYTES = 24


@dataclass(frozen=True)
class Confirmed:
    """The peers with which one site will share noise."""

    peers: frozenset[Peer] = frozenset()
    everyone: bool = False

    @classmethod
    def parse(cls, message: ConfirmedPeers) -> Self:
        return cls(_interned(frozenset(message.fingerprints.items())), message.everyone)

    def message(self) -> ConfirmedPeers:
        return ConfirmedPeers(fingerprints=dict(self.peers), everyone=self.everyone)

    def count_strangers(self, own: Peer, sites: frozenset[Peer]) -> int:
        """How many of these sites, other than itself, the site has not confirmed."""
        if self.everyone:
            return 0
        strangers = _difference(sites, self.peers)
        return len(strangers) - 1 if own in strangers else len(strangers)


def peer_of(keys: SiteKeys) -> Peer:
    return keys.site, fingerprint(keys.identity)


def federation_fingerprint(federation_id: bytes, sites: Mapping[str, str]) -> str:
    """One hash of every site's name and fingerprint, for administrators to compare."""
    parts = [part for site in sorted(sites.items()) for part in site]
    return digest("list of sites", federation_id, *parts)[:FEDERATION_BYTES].hex("-", 2)


@functools.lru_cache(8)
def _interned(peers: frozenset[Peer]) -> frozenset[Peer]:
    """Return one shared copy of equal sets, since most sites confirm the same list."""
    return peers


@functools.lru_cache(8)
def _difference(sites: frozenset[Peer], confirmed: frozenset[Peer]) -> frozenset[Peer]:
    """Return the sites that are not confirmed.

    It is cached, since computing it for every site would take time quadratic in their number.
    """
    return sites - confirmed
