"""The copy of a site's second record that the coordinator keeps, and shows it on each connection.

It catches a whole folder that was put back from a snapshot. The head is signed, and the list is
sealed with a key of the site's own, so the coordinator can withhold them but not forge them.
"""

import contextlib
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger.entries import Gap
from blindsum_client.privacy.ledger.second_record import DamagedRecordError, Spending
from blindsum_client.privacy.ledger.store import Ledger
from blindsum_common.errors import ProtocolError
from blindsum_common.membership.identity import check_signature
from blindsum_common.storage.audit import Head
from blindsum_common.transport.network import MAX_LEDGER_COPY_BYTES
from blindsum_common.v1.site_pb2 import LedgerCopy

_NONCE_BYTES = 12
_PADDING = 2048


class Echo:
    def __init__(self, folder: MemberFolder, ledger: Ledger) -> None:
        self._ledger = ledger
        self._list = folder.spending
        self._identity = folder.identity().public
        self._box = AESGCM(folder.secret("copy of the ledger"))
        self._sent_head = Head()
        self._sent_list: tuple[int, int, int] | None = None

    def check(self, copy: LedgerCopy) -> Gap | None:
        """The gap that the coordinator's copy shows, if any. Another key's copy shows nothing."""
        head = Head(number=copy.number, hash=copy.hash.hex(), signature=copy.signature.hex())
        try:
            check_signature(self._identity, copy.signature, head.statement, "the head")
        except ProtocolError:
            return None
        spending = None
        with contextlib.suppress(InvalidTag, ValueError):
            nonce, sealed = copy.spending[:_NONCE_BYTES], copy.spending[_NONCE_BYTES:]
            spending = Spending.model_validate_json(self._box.decrypt(nonce, sealed, None))
        return self._ledger.compare(head, spending)

    def forget_sent(self) -> None:
        """For a new session, since the coordinator may have lost the last one's news."""
        self._sent_head, self._sent_list = Head(), None

    def news(self) -> LedgerCopy | None:
        """What the coordinator has not been sent yet. There is nothing before the first release."""
        try:
            head, status = self._ledger.second_record.head(), self._list.stat()
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
            if not head.number or (head, stamp) == (self._sent_head, self._sent_list):
                return None
            spending = self._ledger.second_record.spending() if stamp != self._sent_list else None
        except (DamagedRecordError, FileNotFoundError):  # The ledger's next change deals with it.
            return None
        self._sent_head, self._sent_list = head, stamp
        return LedgerCopy(
            number=head.number,
            hash=bytes.fromhex(head.hash),
            signature=bytes.fromhex(head.signature),
            spending=self._sealed(spending) if spending else b"",
        )

    def _sealed(self, spending: Spending) -> bytes:
        text = spending.without_data().model_dump_json(exclude_defaults=True).encode()
        padded, nonce = text + b" " * (-len(text) % _PADDING), secrets.token_bytes(_NONCE_BYTES)
        if len(padded) + _PADDING > MAX_LEDGER_COPY_BYTES:
            return b"too long"  # It replaces the last list, which would now vouch for too little.
        return nonce + self._box.encrypt(nonce, padded, None)
