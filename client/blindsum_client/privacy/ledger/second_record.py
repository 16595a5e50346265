"""The ledger's second record: two files beside its database, by which it knows what it has lost.

`spending.head` has the audit log's head, and is rewritten for each release before that leaves.
`spending.json` lists the datasets and accounts, and is rewritten when a job is accepted or closed.
A database that lacks either's head has forgotten something, and the list bounds how much.
"""

import dataclasses
import os
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from blindsum_client.datasets.fingerprints import Fingerprint
from blindsum_client.folder import MemberFolder
from blindsum_client.privacy.ledger.entries import Account, Dataset
from blindsum_common.storage.audit import Head
from blindsum_common.storage.files import storing, write_file

# The head is overwritten in place, within one sector, so that a release costs no second flush.
# After a power cut it can be behind the database, which is harmless.
_HEAD_BYTES = 512


class Spending(BaseModel):
    version: Literal[1] = 1
    head: Head
    datasets: list[Dataset]
    accounts: list[Account]  # Without their secrets. An open one may since have spent all it holds.
    fingerprints: dict[str, Fingerprint] = Field(default_factory=dict)

    def without_data(self) -> Self:
        """Only the budgets: no path, column or hash that comes from a dataset's file."""
        datasets = [
            dataclasses.replace(it, path=None, header=None, registration=None)
            for it in self.datasets
        ]
        return self.model_copy(update={"datasets": datasets, "fingerprints": {}})


class DamagedRecordError(Exception):
    """A file of the second record is there, and cannot be read."""


class SecondRecord:
    def __init__(self, folder: MemberFolder) -> None:
        self._list, self._head = folder.spending, folder.spending_head

    def head(self) -> Head:
        try:
            return Head.model_validate_json(self._head.read_bytes())
        except FileNotFoundError:
            return Head()
        except ValidationError:
            raise DamagedRecordError(self._head) from None

    def spending(self) -> Spending | None:
        try:
            return Spending.model_validate_json(self._list.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise DamagedRecordError(self._list) from None

    def save_head(self, head: Head) -> None:
        data = head.model_dump_json().ljust(_HEAD_BYTES).encode()
        try:
            with storing(self._head.parent), self._head.open("r+b", buffering=0) as file:
                if os.fstat(file.fileno()).st_size == _HEAD_BYTES:
                    file.write(data)
                    return
        except FileNotFoundError:
            pass
        write_file(self._head, data)

    def save_spending(self, spending: Spending) -> None:
        write_file(self._list, spending.model_dump_json())
