"""Writing files so that a crash leaves the old one or the new one, never a part."""

import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from blindsum_common.errors import BlindsumError, StorageError

_BLOCK = 256 * 1024

# Windows refuses to replace a file while another process, such as a virus scanner, has it open.
_REPLACE_PAUSES = (0.01, 0.1, 0.5, 2.0) if os.name == "nt" else ()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which then atomically and durably replaces `path`.

    The new file is readable by its owner only.
    """
    with storing(path.parent), _replacing(path) as temporary:
        yield temporary


@contextlib.contextmanager
def storing(folder: Path | str) -> Iterator[None]:
    """Turn the OSError of a full or failing disk into a StorageError that names `folder`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EIO):
            raise StorageError(
                f"Cannot write to {folder}: {error.strerror}. Check its disk and its mount."
            ) from None
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StorageError(f"The disk that holds {folder} is full. Free some space.") from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".part-")
    os.close(descriptor)
    temporary = Path(name)
    try:
        yield temporary
        temporary.chmod(0o600)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _replace(source: Path, target: Path) -> None:
    for pause in _REPLACE_PAUSES:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)


def write_file(path: Path, data: bytes | str) -> None:
    """Write a file atomically and durably, readable by its owner only."""
    with replacing(path) as temporary:
        temporary.write_bytes(data.encode() if isinstance(data, str) else data)


def require_room(folder: Path, size: int) -> None:
    """Raise StorageError unless a folder's disk takes at least this many more bytes."""
    with storing(folder), tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(size // _BLOCK + 1):
            file.write(bytes(_BLOCK))


def private_folder(path: Path) -> Path:
    """Create a folder that only its owner can open, unless it exists, and return its path."""
    with storing(path):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


@contextlib.contextmanager
def exclusive(folder: Path, what: str) -> Iterator[None]:
    """Lock a folder against a second process. The lock is released if its holder dies."""
    from filelock import FileLock, Timeout  # A site's worker starts sooner without it.

    try:
        held = FileLock(folder / "run.lock").acquire(timeout=0)
    except Timeout:
        raise BlindsumError(f"Another {what} is running on {folder}. Stop it first.") from None
    with held:
        yield
