"""The copy of a site's second record that the coordinator keeps, and returns on each connection.

It reveals that the site's whole folder was rolled back to a snapshot. The audit log's head is
signed, and the list of spending is encrypted with a key of the site's own, so the coordinator can
withhold them but not forge them.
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
from blindsum_common.storage.audit import AuditHead
from blindsum_common.transport.network import MAX_LEDGER_COPY_BYTES
from blindsum_common.v1.site_pb2 import LedgerCopy

_NONCE_BYTES = 12
_PADDING = 2048


class RemoteLedgerCopy:
    """Sends the coordinator a copy of the site's spending, and checks the ledger against it."""

    def __init__(self, folder: MemberFolder, ledger: Ledger) -> None:
        self._ledger = ledger
        self._spending_file = folder.spending
        self._identity = folder.identity().public
        self._cipher = AESGCM(folder.secret("copy of the ledger"))
        self._sent_head = AuditHead()
        self._sent_stamp: tuple[int, int, int] | None = None

    def check(self, copy: LedgerCopy) -> Gap | None:
        """Compare the ledger with the coordinator's copy, and return the gap that this opens.

        Returns None if nothing is missing, or if the copy was not signed by this site's key.
        """
        head = AuditHead(number=copy.number, hash=copy.hash.hex(), signature=copy.signature.hex())
        try:
            check_signature(self._identity, copy.signature, head.statement, "the head")
        except ProtocolError:
            return None
        spending = None
        with contextlib.suppress(InvalidTag, ValueError):
            nonce, sealed = copy.spending[:_NONCE_BYTES], copy.spending[_NONCE_BYTES:]
            spending = Spending.model_validate_json(self._cipher.decrypt(nonce, sealed, None))
        return self._ledger.compare(head, spending)

    def forget_sent(self) -> None:
        """Make `news` send everything again, since the last session's may not have been saved."""
        self._sent_head, self._sent_stamp = AuditHead(), None

    def news(self) -> LedgerCopy | None:
        """Return what the coordinator has not been sent yet, and count it as sent.

        Returns None if nothing has changed, or if the audit log is still empty.
        """
        try:
            head, status = self._ledger.second_record.head(), self._spending_file.stat()
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
            if not head.number or (head, stamp) == (self._sent_head, self._sent_stamp):
                return None
            spending = self._ledger.second_record.spending() if stamp != self._sent_stamp else None
        except (DamagedRecordError, FileNotFoundError):  # The ledger's next change deals with it.
            return None
        self._sent_head, self._sent_stamp = head, stamp
        return LedgerCopy(
            number=head.number,
            hash=bytes.fromhex(head.hash),
            signature=bytes.fromhex(head.signature),
            spending=self._sealed(spending) if spending else b"",
        )

    def _sealed(self, spending: Spending) -> bytes:
        """Encrypt the list of spending, padded so that its length says little of its contents."""
        text = spending.without_data().to_json(exclude_defaults=True).encode()
        padded = text + b" " * (-len(text) % _PADDING)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        if len(padded) + _PADDING > MAX_LEDGER_COPY_BYTES:
            # This replaces the coordinator's last list, which would now understate the spending.
            return b"too long"
        return nonce + self._cipher.encrypt(nonce, padded, None)
