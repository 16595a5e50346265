"""A sum of BFV ciphertexts, by TenSEAL. One site makes the key, and seals it to the others.

The coordinator adds, and the sites decrypt. Any one site could decrypt any other's upload, and
cannot tell a total from one, so this holds only against a coordinator that follows the protocol.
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
from blindsum_common.membership.identity import Identity
from blindsum_common.secagg import fixed_point
from blindsum_common.secagg.keys import SumKeys
from blindsum_common.secagg.protocols import field
from blindsum_common.secagg.protocols.aggregator import Spool, SumAbortedError
from blindsum_common.secagg.protocols.relaying import RelayingAggregator, RelayingClient
from blindsum_common.secagg.protocols.sealing_client import TAG_BYTES
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Opening, Plan, Shares

# With SEAL's default modulus for this degree: 128-bit security, and room for far more additions
# than there can be sites.
_DEGREE = 4096
# The largest below 2^32 that are 1 modulo twice the degree, as packing needs.
_PRIMES = (4294828033, 4294729729)
_MOST_BYTES = 256 * 1024  # Of a block's ciphertexts, or of the keys.
_WRAPPING_BYTES = 32
_SEAL_ERRORS = (ValueError, RuntimeError, IndexError, DecodeError)


def _new_key(prime: int) -> Any:
    symmetric = tenseal.ENCRYPTION_TYPE.SYMMETRIC
    return tenseal.context(
        tenseal.SCHEME_TYPE.BFV, _DEGREE, prime, encryption_type=symmetric, n_threads=1
    )


@functools.cache
def _keyless(prime: int) -> Any:
    """The parameters alone. TenSEAL makes a key with them, which is nobody's and is dropped."""
    context = tenseal.context(tenseal.SCHEME_TYPE.BFV, _DEGREE, prime, n_threads=1)
    context.make_context_public()
    return context


def _joined(parts: Sequence[bytes]) -> bytes:
    return Opening(shares=parts).SerializeToString()


def _ciphertexts(data: bytes, contexts: Sequence[Any]) -> list[Any]:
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


class HomomorphicClient(RelayingClient):
    def __init__(self, plan: Plan, plan_hash: bytes, keys: SumKeys, identity: Identity) -> None:
        super().__init__(plan, plan_hash, keys, identity)
        self.stride = _DEGREE
        self._primes = field.primes_for(plan, _PRIMES)

    def _deal(self) -> Contribution:
        """The keys are large, so they travel once, under a small one sealed to each site."""
        sealed = {}
        if self._own.site == _dealer(self.plan):
            only_secret = {"save_secret_key": True, "save_public_key": False}
            only_secret |= {"save_galois_keys": False, "save_relin_keys": False}
            keys = _joined([_new_key(prime).serialize(**only_secret) for prime in self._primes])
            wrapping = secrets.token_bytes(_WRAPPING_BYTES)
            sealed = {site: self._seal(site, wrapping) for site in self._roster}
            sealed[""] = AESGCM(wrapping).encrypt(bytes(12), keys, None)
        return Contribution(number=self.plan.number, shares=Shares(sealed=sealed))

    def _take_shares(self, sealed: Mapping[str, bytes]) -> Contribution | None:
        dealer = _dealer(self.plan)
        try:
            wrapping = self._unseal(dealer, sealed.get(dealer, b"")) or b""
            keys = Opening.FromString(
                AESGCM(wrapping).decrypt(bytes(12), sealed.get("", b""), None)
            )
            parts = zip(keys.shares, self._primes, strict=True)
            self._contexts = [tenseal.context_from(key, n_threads=1) for key, _ in parts]
            # Otherwise keys of the wrong kind would fail later, and look like this site's fault.
            trial = self._hide_block(np.ones(_DEGREE, fixed_point.dtype(self.plan)), 0)
            _ciphertexts(trial, [*map(_keyless, self._primes)])
            if (self._open_block(trial, 0) != 1).any():
                raise ValueError("the keys do not decrypt")
        except (InvalidTag, ProtocolError, *_SEAL_ERRORS):
            return self._complaint([dealer])
        self._awaits = "survivors"
        return None

    def _hide_block(self, integers: Array, block: int) -> bytes:
        parts = []
        for context, prime in zip(self._contexts, self._primes, strict=True):
            centred = (field.residues(integers, prime).astype(np.int64) + prime // 2) % prime
            parts.append(tenseal.bfv_vector(context, (centred - prime // 2).tolist()).serialize())
        return _joined(parts)

    def _open_block(self, data: bytes, block: int) -> Array:
        vectors = zip(_ciphertexts(data, self._contexts), self._primes, strict=True)
        return np.stack([np.array(vector.decrypt()) % prime for vector, prime in vectors])


class HomomorphicAggregator(RelayingAggregator):
    def __init__(self, plan: Plan, spool: Spool) -> None:
        super().__init__(plan, spool, _DEGREE, _DEGREE)
        self.phase = "shares"
        self._primes = field.primes_for(plan, _PRIMES)
        self._contexts = [*map(_keyless, self._primes)]
        self._sealed: Mapping[str, bytes] = {}

    def _take(self, site: str, contribution: Contribution) -> bool:
        if self.phase != "shares":
            return super()._take(site, contribution)
        if site == _dealer(self.plan):
            self._sealed = sealed = contribution.shares.sealed
            sizes = {len(sealed.get(name, b"")) for name in self._roster}
            if sizes != {_WRAPPING_BYTES + TAG_BYTES} or len(sealed.get("", b"")) > _MOST_BYTES:
                raise ProtocolError("the sealed keys do not fit the roster")
        return True

    def _next_phase(self) -> dict[str, Instruction]:
        if self.phase == "shares":
            self.phase = "upload"
            return {site: self._keys_for(site) for site in self.present}
        if self.phase == "agreement":
            self._sums = self._blocks("sum")
            for block in range(len(self._spans)):
                self._sums.append(self._sum(block))
        return super()._next_phase()

    def _keys_for(self, site: str) -> Instruction:
        sealed = {_dealer(self.plan): self._sealed[site], "": self._sealed.get("", b"")}
        return Instruction(number=self.plan.number, shares=Shares(sealed=sealed))

    def _sum(self, block: int) -> bytes:
        blocks = (self._hidden[site].read(block) for site in self.survivors)
        totals = _ciphertexts(next(blocks), self._contexts)
        try:
            for data in blocks:
                for total, vector in zip(totals, _ciphertexts(data, self._contexts), strict=True):
                    total.add_(vector)
        except _SEAL_ERRORS:
            raise SumAbortedError("the ciphertexts cannot be added") from None
        return _joined([total.serialize() for total in totals])

    def _check_block(self, data: bytes) -> None:
        if len(data) > _MOST_BYTES:
            raise ProtocolError("a chunk of the upload does not fit")
        _ciphertexts(data, self._contexts)

    def _relayed(self, site: str, block: int) -> bytes:
        return self._sums.read(block)

    def _combine(self, answers: Mapping[str, Array]) -> Array:
        """Every site decrypts the same block, and most must agree."""
        ((common, votes),) = Counter(it.tobytes() for it in answers.values()).most_common(1)
        if 2 * votes <= len(answers):
            raise SumAbortedError("the decryptions do not agree")
        for site in [site for site, it in answers.items() if it.tobytes() != common]:
            self._expose(site)
        parts = np.frombuffer(common, np.uint64).reshape(self._answer_shape)
        return field.integers([*parts], self._primes, self.plan)
