"""The ledger's second record: two files beside its database, which reveal lost entries.

`spending.head` has the audit log's head, and is rewritten before each release leaves the site.
`spending.json` lists the datasets and accounts, and is rewritten when a job is accepted or closed.
A database that lacks the head in either file has lost entries, and the list bounds their cost.
"""

import dataclasses
import os
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from blindsum_client.datasets.fingerprints import DatasetFingerprint
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger.entries import Account, Dataset
from blindsum_common.storage.audit import AuditHead
from blindsum_common.storage.files import storing, write_file

# The head is overwritten in place, within one sector, so that a release costs no second flush.
# After a power cut it can be behind the database, which is harmless.
_HEAD_BYTES = 512


class Spending(BaseModel):
    """The list of a ledger's datasets and accounts, as of one head of its audit log."""

    version: Literal[1] = 1
    head: AuditHead
    datasets: list[Dataset]
    accounts: list[Account]  # Without their secrets. An open one may since have spent all it holds.
    fingerprints: dict[str, DatasetFingerprint] = Field(default_factory=dict)

    def to_json(self, *, exclude_defaults: bool = False) -> str:
        """Serialise the list with its fields' stored names, the only ones that are read back."""
        return self.model_dump_json(by_alias=True, exclude_defaults=exclude_defaults)

    def without_data(self) -> Self:
        """Return a copy with no path, column name or hash that comes from a dataset's file."""
        datasets = [
            dataclasses.replace(it, path=None, header=None, registration=None)
            for it in self.datasets
        ]
        return self.model_copy(update={"datasets": datasets, "fingerprints": {}})


class DamagedRecordError(Exception):
    """A file of the second record is there, and cannot be read."""


class SecondRecord:
    """Reads and writes `spending.head` and `spending.json`."""

    def __init__(self, folder: MemberFolder) -> None:
        self._spending_file = folder.spending
        self._head_file = folder.spending_head

    def head(self) -> AuditHead:
        try:
            return AuditHead.model_validate_json(self._head_file.read_bytes())
        except FileNotFoundError:
            return AuditHead()
        except ValidationError:
            raise DamagedRecordError(self._head_file) from None

    def has_head(self, head: AuditHead) -> bool:
        """Whether the file holds exactly what `save_head` writes for this head."""
        try:
            return self._head_file.read_bytes() == _padded(head)
        except FileNotFoundError:
            return False

    def spending(self) -> Spending | None:
        try:
            return Spending.model_validate_json(self._spending_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise DamagedRecordError(self._spending_file) from None

    def save_head(self, head: AuditHead) -> None:
        data = _padded(head)
        try:
            with storing(self._head_file.parent), self._head_file.open("r+b", buffering=0) as file:
                if os.fstat(file.fileno()).st_size == _HEAD_BYTES:
                    file.write(data)
                    return
        except FileNotFoundError:
            pass
        write_file(self._head_file, data)

    def save_spending(self, spending: Spending) -> None:
        write_file(self._spending_file, spending.to_json())


def _padded(head: AuditHead) -> bytes:
    return head.model_dump_json().ljust(_HEAD_BYTES).encode()
