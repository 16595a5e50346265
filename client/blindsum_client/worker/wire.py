"""The lines of JSON between daemon and worker. Vectors cross by memory-mapped files."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from blindsum_client.work import FailureKind, Message, Prepared, Request, Setup, WorkError


class Call(Message):
    method: Literal["prepare", "compute", "commit"]
    setup: Setup | None = None
    files: list[Path] = Field(default_factory=list)  # For inputs, and for the result.
    inputs: dict[str, int] = Field(default_factory=dict)  # Sizes of the new ones, end to end.
    request: Request | None = None
    length: int = 0


class Failure(Message):
    kind: FailureKind
    message: str
    trace: str
    columns: list[str]

    @classmethod
    def of(cls, error: WorkError) -> Self:
        message, trace = (
            text[-20_000:].encode(errors="backslashreplace").decode()
            for text in (str(error), error.trace)
        )
        return cls(kind=error.kind, message=message, trace=trace, columns=error.columns)


class Reply(Message):
    prepared: Prepared | None = None
    failure: Failure | None = None
