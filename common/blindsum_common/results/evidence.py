"""`evidence.json`: what a report needs beyond a job's summary and rounds."""

from typing import Literal

from pydantic import BaseModel, JsonValue

from blindsum_common.results.summary import Organisation


class Download(BaseModel):
    """One download of a job's results, from the coordinator's audit log."""

    member: str
    time: str


class Evidence(BaseModel):
    """The job's settings, and the coordinator's record of it, that a report cites."""

    version: Literal[1] = 1
    job: dict[str, JsonValue]  # As sites received it, but for the weights of a model to evaluate.
    code_hash: str | None
    weights: int
    coordinator: Organisation
    downloads: list[Download]
    audit_head: dict[str, JsonValue]
