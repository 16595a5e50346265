"""Every fuzz target by name. A target takes bytes, and may raise only the product's own errors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from blindsum_common.errors import BlindsumError
from fuzz import files, wire


class Target(NamedTuple):
    feed: Callable[[bytes], None]
    seeds: Callable[[], Iterable[bytes]]  # Inputs that it accepts.


TARGETS = {
    "package": Target(wire.package, wire.package_seeds),
    "plan": Target(wire.plan, wire.plan_seeds),
    "instruction": Target(wire.instruction, wire.instruction_seeds),
    "contribution": Target(wire.contribution, wire.contribution_seeds),
    "frames": Target(wire.frames, wire.frames_seeds),
    "job": Target(files.job, files.job_seeds),
    "expression": Target(files.expression, files.expression_seeds),
    "invite": Target(files.invite, files.invite_seeds),
    "table": Target(files.table, files.table_seeds),
    "workbook": Target(files.workbook, files.workbook_seeds),
    "parquet": Target(files.table, files.parquet_seeds),
}


def attempt(name: str, data: bytes) -> BlindsumError | None:
    """The product's refusal, or None if it accepted the input."""
    try:
        TARGETS[name].feed(data)
    except BlindsumError as error:
        return error
    return None
