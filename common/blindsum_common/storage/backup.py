"""A backup: one zip file of a folder's parts, which says what it is and in which format."""

import contextlib
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from blindsum_common.errors import InputError
from blindsum_common.storage.files import private_folder, replacing, storing

_LABEL = "backup.json"


class Label(BaseModel):
    """The file in a backup that gives its format's version, and what kind of folder it is of."""

    version: Literal[1] = 1
    of: str


@contextlib.contextmanager
def writing_backup(out: Path, of: str) -> Iterator[tuple[zipfile.ZipFile, Path]]:
    """Yield a zip archive to fill and a scratch folder. `out` appears only once it is complete."""
    if out.exists() and out.stat().st_size and _label(out) != of:
        raise InputError(f"{out} exists and is not a {of}'s backup. Name another file with --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(out) as temporary,
        zipfile.ZipFile(temporary, "w", strict_timestamps=False) as archive,
        tempfile.TemporaryDirectory(prefix=".part-", dir=out.parent) as scratch,
    ):
        archive.writestr(_LABEL, Label(of=of).model_dump_json())
        yield archive, Path(scratch)


@contextlib.contextmanager
def restoring(backup: Path, folder: Path, of: str) -> Iterator[Path]:
    """Unpack a backup into a scratch folder, and yield that for the caller to adjust.

    Its files then move to `folder`, which must be empty.
    """
    backup.stat()
    if _label(backup) != of:
        raise InputError(f"{backup} is not a {of}'s backup, or is from a newer Blindsum.")
    if folder.exists() and any(path.name != "lost+found" for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty, and restoring replaces nothing. Name a new one.")
    with (
        storing(folder),
        tempfile.TemporaryDirectory(prefix=".part-", dir=private_folder(folder)) as scratch,
    ):
        try:
            with zipfile.ZipFile(backup) as archive:
                archive.extractall(scratch)
        except (zipfile.BadZipFile, zlib.error, EOFError):
            raise InputError(f"{backup} is damaged. Copy it again, or use another.") from None
        Path(scratch, _LABEL).unlink()
        for path in Path(scratch).rglob("*"):
            path.chmod(0o700 if path.is_dir() else 0o600)
        yield Path(scratch)
        for path in list(Path(scratch).iterdir()):
            shutil.move(path, folder)


def _label(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            return Label.model_validate_json(archive.read(_LABEL)).of
    except (zipfile.BadZipFile, KeyError, ValueError):
        return None
