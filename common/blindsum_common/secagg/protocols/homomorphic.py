"""Secure aggregation by homomorphic encryption, with TenSEAL's BFV scheme.

One site, the dealer, makes a secret key and seals it to the others. The sites upload ciphertexts,
the server adds them, and the sites decrypt the total. The phases are in `relaying`.

Any site could decrypt any other's upload, and cannot tell an upload from a total. So this protects
only against a server that follows the protocol and colludes with no site.
"""

import functools
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tenseal
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf.message import DecodeError

from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.protocols import field
from blindsum_common.secagg.protocols.aggregator import SumAbortedError
from blindsum_common.secagg.protocols.relaying import ClientScheme, ServerScheme
from blindsum_common.secagg.protocols.sealing import TAG_BYTES, SealedChannels
from blindsum_common.secagg.protocols.uploads import BlockFile, BlockStore
from blindsum_common.v1.sum_pb2 import Opening, Plan, Shares

# With SEAL's default modulus, this degree gives 128-bit security, and room for far more additions
# than there can be sites.
_DEGREE = 4096
# These are the largest primes below 2^32 that are 1 modulo twice the degree, as batching requires.
_PRIMES = (4294828033, 4294729729)
_MOST_BYTES = 256 * 1024  # The limit on a block's ciphertexts, and on the encrypted keys.
_WRAPPING_BYTES = 32
_KEYS_ENTRY = ""  # The entry of `Shares.sealed` that holds the keys. No site can have this name.
_SEAL_ERRORS = (ValueError, RuntimeError, IndexError, DecodeError)


def _new_key(prime: int) -> Any:
    symmetric = tenseal.ENCRYPTION_TYPE.SYMMETRIC
    return tenseal.context(
        tenseal.SCHEME_TYPE.BFV, _DEGREE, prime, encryption_type=symmetric, n_threads=1
    )


@functools.cache
def _keyless(prime: int) -> Any:
    """Return a context that can add but not decrypt. The key that TenSEAL makes is discarded."""
    context = tenseal.context(tenseal.SCHEME_TYPE.BFV, _DEGREE, prime, n_threads=1)
    context.make_context_public()
    return context


def _joined(parts: Sequence[bytes]) -> bytes:
    return Opening(shares=parts).SerializeToString()


def _ciphertexts(data: bytes, contexts: Sequence[Any]) -> list[Any]:
    """Parse a block, which has one ciphertext for each prime field."""
    try:
        parts = zip(contexts, Opening.FromString(data).shares, strict=True)
        vectors = [tenseal.bfv_vector_from(context, part) for context, part in parts]
        for vector in vectors:
            (inner,) = vector.ciphertext()
            if (vector.size(), inner.size(), inner.is_ntt_form()) != (_DEGREE, 2, False):
                raise ValueError("not a fresh ciphertext")
    except _SEAL_ERRORS:
        raise ProtocolError("a ciphertext is malformed") from None
    return vectors


def _dealer(plan: Plan) -> str:
    return plan.roster[plan.number % len(plan.roster)].site


class HomomorphicClientScheme(ClientScheme):
    """A site encrypts its own blocks and decrypts those of the total, with the dealer's keys."""

    stride = _DEGREE

    def __init__(self, plan: Plan, channels: SealedChannels) -> None:
        self._plan = plan
        self._channels = channels
        self._primes = field.primes_for(plan, _PRIMES)
        self._contexts: list[Any] = []

    def deal_keys(self) -> Shares:
        """Make the keys if this site is the dealer, and otherwise send an empty message.

        The keys are large, so they travel once, encrypted under a small key that is sealed to each
        site.
        """
        if self._channels.site != _dealer(self._plan):
            return Shares()
        keys = [
            _new_key(prime).serialize(
                save_secret_key=True,
                save_public_key=False,
                save_galois_keys=False,
                save_relin_keys=False,
            )
            for prime in self._primes
        ]
        wrapping = secrets.token_bytes(_WRAPPING_BYTES)
        sealed = {peer.site: self._channels.seal(peer.site, wrapping) for peer in self._plan.roster}
        sealed[_KEYS_ENTRY] = AESGCM(wrapping).encrypt(bytes(12), _joined(keys), None)
        return Shares(sealed=sealed)

    def take_keys(self, sealed: Mapping[str, bytes]) -> list[str]:
        """Unseal the dealer's keys and try them out. Return the dealer if they do not work."""
        dealer = _dealer(self._plan)
        try:
            wrapping = self._channels.unseal(dealer, sealed.get(dealer, b"")) or b""
            keys = AESGCM(wrapping).decrypt(bytes(12), sealed.get(_KEYS_ENTRY, b""), None)
            parts = zip(Opening.FromString(keys).shares, self._primes, strict=True)
            self._contexts = [tenseal.context_from(key, n_threads=1) for key, _ in parts]
            # Without a trial, wrong keys would fail later and look like this site's fault.
            trial = self.hide(np.ones(_DEGREE, fixed_point.dtype(self._plan)), 0)
            _ciphertexts(trial, [*map(_keyless, self._primes)])
            if (self._decrypt(trial) != 1).any():
                raise ValueError("the keys do not decrypt")
        except (InvalidTag, ProtocolError, *_SEAL_ERRORS):
            return [dealer]
        return []

    def hide(self, integers: Array, block: int) -> bytes:
        """Encrypt a block in each prime field."""
        parts = []
        for context, prime in zip(self._contexts, self._primes, strict=True):
            centred = (field.residues(integers, prime).astype(np.int64) + prime // 2) % prime
            parts.append(tenseal.bfv_vector(context, (centred - prime // 2).tolist()).serialize())
        return _joined(parts)

    def unmask(self, data: bytes, block: int, survivors: list[str]) -> Array:
        """Decrypt a block. A site cannot check that it is the sum of the survivors' blocks."""
        return self._decrypt(data)

    def _decrypt(self, data: bytes) -> Array:
        vectors = zip(_ciphertexts(data, self._contexts), self._primes, strict=True)
        return np.stack([np.array(vector.decrypt()) % prime for vector, prime in vectors])


class HomomorphicServerScheme(ServerScheme):
    """The server passes on the sealed keys, adds ciphertexts, and compares the decryptions."""

    stride = answer_length = _DEGREE
    has_shares_phase = True
    _sums: BlockFile  # The encrypted total, which `prepare` computes.

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._primes = field.primes_for(plan, _PRIMES)
        self._contexts = [*map(_keyless, self._primes)]
        self._sealed: Mapping[str, bytes] = {}

    def take_keys(self, site: str, shares: Shares) -> None:
        """Keep the dealer's sealed keys, and ignore what any other site sends."""
        if site != _dealer(self._plan):
            return
        sizes = {len(shares.sealed.get(keys.site, b"")) for keys in self._plan.roster}
        too_large = len(shares.sealed.get(_KEYS_ENTRY, b"")) > _MOST_BYTES
        if sizes != {_WRAPPING_BYTES + TAG_BYTES} or too_large:
            raise ProtocolError("the sealed keys do not fit the roster")
        self._sealed = shares.sealed

    def keys_for(self, site: str) -> Shares:
        """Return the encrypted keys, with the small key that the dealer sealed to this site."""
        keys = self._sealed.get(_KEYS_ENTRY, b"")
        return Shares(sealed={_dealer(self._plan): self._sealed[site], _KEYS_ENTRY: keys})

    def check_block(self, data: bytes) -> None:
        """Raise ProtocolError unless this is one fresh ciphertext for each prime field."""
        if len(data) > _MOST_BYTES:
            raise ProtocolError("a chunk of the upload does not fit")
        _ciphertexts(data, self._contexts)

    def prepare(self, uploads: Sequence[BlockFile], store: BlockStore) -> None:
        """Add up the survivors' ciphertexts, block by block."""
        self._sums = store.new_file()
        for block in range(len(uploads[0])):
            self._sums.append(self._add(uploads, block))

    def relayed(self, site: str, block: int) -> bytes:
        """Return a block of the encrypted total, which is the same for every site."""
        return self._sums.read(block)

    def combine(self, answers: Mapping[str, Array]) -> tuple[Array, list[str]]:
        """Take the decryption that more than half of the sites agree on."""
        ((common, votes),) = Counter(it.tobytes() for it in answers.values()).most_common(1)
        if 2 * votes <= len(answers):
            raise SumAbortedError("the decryptions do not agree")
        wrong = [site for site, answer in answers.items() if answer.tobytes() != common]
        parts = np.frombuffer(common, np.uint64).reshape(len(self._primes), _DEGREE)
        return field.integers([*parts], self._primes, self._plan), wrong

    def _add(self, uploads: Sequence[BlockFile], block: int) -> bytes:
        totals = _ciphertexts(uploads[0].read(block), self._contexts)
        try:
            for upload in uploads[1:]:
                vectors = _ciphertexts(upload.read(block), self._contexts)
                for total, vector in zip(totals, vectors, strict=True):
                    total.add_(vector)
        except _SEAL_ERRORS:
            raise SumAbortedError("the ciphertexts cannot be added") from None
        return _joined([total.serialize() for total in totals])
