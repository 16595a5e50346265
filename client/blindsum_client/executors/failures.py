"""Turning whatever a task raises into a kind, and a message for the site's administrator."""

import contextlib
import logging
import traceback
from collections.abc import Iterator

from blindsum_client.executors.interface import FailureKind, WorkError
from blindsum_common.errors import BlindsumError
from blindsum_common.text import count_of, printable

# A task that calls sys.exit has failed like any other.
TASK_ERRORS = (Exception, SystemExit)
_ALLOCATOR_WORDS = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # Torch's.
        return True
    return isinstance(error, RuntimeError) and any(
        words in str(error).lower() for words in _ALLOCATOR_WORDS
    )


def summary(error: BaseException) -> str:
    if isinstance(error, BlindsumError):
        return str(error)
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")


def trace_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


@contextlib.contextmanager
def failing(kind: FailureKind, context: str) -> Iterator[None]:
    """Turn whatever goes wrong inside into a WorkError of this kind, unless it is one already."""
    try:
        yield
    except WorkError:
        raise
    except BlindsumError as error:
        raise WorkError(kind, f"{context}: {error}") from error
    except TASK_ERRORS as error:
        if is_out_of_memory(error):
            message = f"{context}: out of memory. Free some, or ask for a smaller model or batch."
            raise WorkError("memory", message, trace_of(error)) from error
        raise WorkError(kind, f"{context}: {summary(error)}", trace_of(error)) from error


class Skipped:
    """Examples that were left out of a vector. Only the site's own log hears of them."""

    def __init__(self) -> None:
        self.count = 0
        self.first: BaseException | None = None
        self._traced = False

    def add(self, error: BaseException, count: int = 1) -> None:
        self.count += count
        if self.first is None:
            # The frames would keep a whole chunk's tensors alive.
            traceback.clear_frames(error.__traceback__)
            self.first = error

    def clear(self) -> None:
        self.count, self.first = 0, None

    def log(self, site: str) -> None:
        """Log one line about the examples that were left out, with a traceback the first time."""
        if self.first is None:
            return
        line = (
            f"{site} left out {count_of(self.count, 'example')}: {printable(summary(self.first))}"
        )
        trace = "" if self._traced else "\n" + trace_of(self.first).rstrip()
        logging.getLogger(__name__).warning("%s%s", line, trace)
        self._traced = True
