"""The log: one readable line an event, or one JSON object."""

import contextlib
import datetime
from typing import Any, TextIO, TypeAlias

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from blindsum_common.text import printable

Log: TypeAlias = FilteringBoundLogger


class _Writer(structlog.WriteLogger):
    def msg(self, message: str) -> None:
        with contextlib.suppress(OSError):  # A full disk loses lines, and stops nothing.
            super().msg(message)

    info = warning = error = msg


def make_log(stream: TextIO, *, json: bool = False, level: str = "info") -> Log:
    """Return a logger that writes readable lines, or JSON objects, to `stream`.

    An event's text should be complete by itself. Its fields repeat the facts for machines.
    """
    processors: list[Processor] = [structlog.processors.format_exc_info]
    if json:
        processors += [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(),
        ]
    else:
        processors.append(_readable)
    log: Log = structlog.wrap_logger(
        _Writer(stream),
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
    ).bind()
    return log


def _readable(_: Any, level: str, event: EventDict) -> str:
    prefix = "".join(f"[{event[key]}] " for key in ("at", "job") if key in event)
    flag = "" if level == "info" else f"{level}: "
    now = f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S}"
    lines = [f"{now} {prefix}{flag}{event['event']}"]
    lines += [f"    {line}" for line in event.get("exception", "").splitlines()]
    return "\n".join(map(printable, lines))
