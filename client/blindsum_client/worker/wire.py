"""The lines of JSON between daemon and worker. Vectors cross by memory-mapped files."""

from pathlib import Path
from typing import Literal

from blindsum_client.work import FailureKind, Message, Prepared, Request, Setup


class Call(Message):
    method: Literal["prepare", "load", "compute", "commit"]
    setup: Setup | None = None
    request: Request | None = None
    name: str = ""
    file: Path | None = None
    length: int = 0


class Failure(Message):
    kind: FailureKind
    message: str
    trace: str
    columns: list[str]


class Reply(Message):
    prepared: Prepared | None = None
    failure: Failure | None = None
