"""The lines of JSON between daemon and worker. Vectors cross in shared memory."""

from typing import Literal

from pydantic import Field

from blindsum_client.executors.interface import Failure, Message, Prepared, Request, Setup


class Segment(Message):
    """A piece of shared memory."""

    name: str
    size: int


class Call(Message):
    """The daemon's request that the worker run one of its methods."""

    method: Literal["prepare", "compute", "commit"]
    setup: Setup | None = None
    channel: int | None = None  # On Unix, the inherited socket that brings shared memory.
    segments: tuple[Segment | None, Segment | None] = None, None  # For inputs, and the result.
    inputs: dict[str, int] = Field(default_factory=dict)  # New inputs' sizes, in their order.
    request: Request | None = None
    length: int = 0


class Reply(Message):
    """The worker's answer to a call. It is empty after a successful `compute` or `commit`."""

    prepared: Prepared | None = None
    failure: Failure | None = None
