"""`evidence.json`: what a report needs beyond a job's summary and rounds."""

from typing import Literal

from pydantic import BaseModel, JsonValue

from blindsum_common.results.summary import Organisation


class Download(BaseModel):
    member: str
    time: str


class Evidence(BaseModel):
    version: Literal[1] = 1
    job: dict[str, JsonValue]  # As sites received it.
    code_hash: str | None
    weights: int
    coordinator: Organisation
    downloads: list[Download]
    audit_head: dict[str, JsonValue]
