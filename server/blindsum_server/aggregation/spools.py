"""Files that hold uploads until their sum is safe from dropouts."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import IO

_IN_MEMORY = 1024 * 1024


class Spools:
    """One job's. A file serves sum after sum, since new pages cost more than the writing does."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._idle: list[IO[bytes]] = []

    def take(self, expected_bytes: int) -> IO[bytes]:
        """A file at its start. What lies beyond the last write is left from earlier sums."""
        if expected_bytes <= _IN_MEMORY:
            return io.BytesIO()
        file = self._idle.pop() if self._idle else tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        return _Borrowed(io.FileIO(file.fileno(), "r+", closefd=False), file, self._idle)

    def close(self) -> None:
        """Give their disk space back."""
        while self._idle:
            self._idle.pop().close()


class _Borrowed(io.BufferedRandom):
    def __init__(self, raw: io.FileIO, owner: IO[bytes], idle: list[IO[bytes]]) -> None:
        raw.seek(0)
        super().__init__(raw)
        self._owner, self._idle = owner, idle

    def close(self) -> None:
        if not self.closed:
            with contextlib.suppress(OSError):
                super().close()
            self._idle.append(self._owner)
