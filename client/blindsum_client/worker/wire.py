"""The lines of JSON between daemon and worker. Vectors cross by memory-mapped files."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from blindsum_client.executors.interface import Failure, Message, Prepared, Request, Setup


class Call(Message):
    """The daemon's request that the worker run one of its methods."""

    method: Literal["prepare", "compute", "commit"]
    setup: Setup | None = None
    files: list[Path] = Field(default_factory=list)  # For inputs, and for the result.
    inputs: dict[str, int] = Field(default_factory=dict)  # New inputs' sizes, in file order.
    request: Request | None = None
    length: int = 0


class Reply(Message):
    """The worker's answer to a call. It is empty after a successful `compute` or `commit`."""

    prepared: Prepared | None = None
    failure: Failure | None = None
