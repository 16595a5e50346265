"""The snapshot of a file or folder that a task opens for itself: a mirror of copies and links.

The smallest files are copied, up to `COPIED_BYTES` in all. The rest are hard links, which outlast
a file that is deleted or replaced, or else symbolic links, which only hide files that are added.

A Python task gets the registered path for as long as that holds the accepted version, since its
code may rely on where that is. `Watch` notices when it no longer does.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from blindsum_client.datasets.listing import Listing, files_in, list_folder
from blindsum_client.datasets.registration import Registration
from blindsum_client.executors.interface import Setup, WorkError
from blindsum_client.executors.snapshots import not_kept
from blindsum_client.executors.versions import contents_of, stamp_of
from blindsum_common.errors import StorageError
from blindsum_common.hashing import digest
from blindsum_common.storage.files import private_folder, storing, write_file

COPIED_BYTES = 1 << 30
# A watch on more files than this takes only about this share of the time.
_ALWAYS_WATCHED, _WATCH_SHARE = 2000, 0.05


class Watch:
    """Notices that files have changed under a task, which may read them at any time."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._stamps = {file: stamp_of(file) for file in files}
        self._due = 0.0

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Raise WorkError after some work if any has changed, so that a new worker repeats it."""
        try:
            yield
        finally:
            self._check()

    def _check(self) -> None:
        began = time.monotonic()
        if len(self._stamps) > _ALWAYS_WATCHED and began < self._due:
            return
        for file, stamp in self._stamps.items():
            if stamp_of(file) != stamp:
                raise WorkError("crash", f"{file} changed while the task had it open.")
        self._due = began + (time.monotonic() - began) / _WATCH_SHARE


@dataclass(frozen=True, eq=False)
class FilesVersion:
    """Where a task finds the version of its data that the job accepted."""

    setup: Setup  # With that path, and the registration that it had then.
    registered: Path  # Where the data were then.
    watch: Watch = field(default_factory=Watch)
    warnings: list[str] = field(default_factory=list)


class _Record(BaseModel):
    version: Literal[1] = 1
    path: Path
    person: str | None
    registration: Registration | None
    contents: str
    copies: str  # A hash of the bytes of the files that were copied.


def accepted_files(setup: Setup, *, prefer_mirror: bool) -> FilesVersion:
    """Find the version that the job accepted, first making its snapshot if it has accepted none.

    If that version is nowhere, this gives the registered path, and the daemon pauses the job.
    """
    folder = setup.snapshot
    if folder is None:
        return FilesVersion(setup, setup.data)
    warnings = []
    if setup.accepted is None and _load(folder) is None:
        try:
            _save(folder, setup)
        except (StorageError, OSError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            warnings.append(not_kept(error))
    registered, watched = setup.data, None
    if record := _load(folder):
        mirror = folder / "mirror" / record.path.name
        setup = setup.model_copy(
            update={"person": record.person, "registration": record.registration}
        )
        unchanged = not prefer_mirror and _holds(setup.data, record)
        if not unchanged and _restore(folder, mirror, record):
            setup, registered = setup.model_copy(update={"data": mirror}), record.path
            watched = [mirror / name for name in _names(folder / "linked")]
    if prefer_mirror:  # A built-in task's time must not depend on the number of files.
        return FilesVersion(setup, registered, Watch(), warnings)
    watch = Watch(files_in(setup.data) if watched is None else watched)
    return FilesVersion(setup, registered, watch, warnings)


def _save(folder: Path, setup: Setup) -> None:
    source = setup.data
    listing = list_folder(source) if source.is_dir() else Listing(files=[source])
    if {*folder.resolve().parents} & {it.resolve() for it in listing.folders}:
        raise StorageError(f"{source} holds the site's own folder.")
    shutil.rmtree(folder, ignore_errors=True)
    mirror = private_folder(private_folder(folder) / "mirror") / source.name
    contents, room = contents_of(source), COPIED_BYTES
    copied, linked = list[Path](), list[Path]()
    with storing(folder):
        for inner in listing.folders:
            private_folder(mirror / inner.relative_to(source))
        for alias, inner in listing.aliases.items():
            place, target = (mirror / it.relative_to(source) for it in (alias, inner))
            place.symlink_to(os.path.relpath(target, place.parent), target_is_directory=True)
        for size, file in sorted((it.stat().st_size, it) for it in listing.files):
            name = file.relative_to(source)
            room -= size
            if room >= 0 and os.access(file, os.R_OK):
                shutil.copy2(file, mirror / name)
                (mirror / name).chmod(0o600)
                copied.append(name)
            else:
                _link(file, mirror / name)
                linked.append(name)
    if contents_of(source) != contents:
        raise WorkError("data", f"{source} changed while it was copied.")
    if contents_of(mirror) != contents:
        raise StorageError(f"The disk that holds {folder} does not keep the times of files.")
    for list_name, names in ("copied", copied), ("linked", linked):
        write_file(folder / list_name, b"\0".join(map(os.fsencode, names)))
    record = _Record(
        path=source,
        person=setup.person,
        registration=setup.registration,
        contents=contents.hex(),
        copies=_hash_of_copies(folder, mirror),
    )
    write_file(folder / "files.json", record.model_dump_json())


def _link(file: Path, place: Path) -> None:
    try:
        place.hardlink_to(file.resolve())
    except OSError:  # It is on another file system, or belongs to another user.
        place.symlink_to(file.resolve())


def _load(folder: Path) -> _Record | None:
    try:
        return _Record.model_validate_json((folder / "files.json").read_bytes())
    except (OSError, ValueError):
        return None


def _restore(folder: Path, mirror: Path, record: _Record) -> bool:
    """Make the mirror ready for a task, and return whether it holds the accepted version."""
    try:
        listed = {mirror / name for it in ("copied", "linked") for name in _names(folder / it)}
        # An earlier worker's task may have added files. Nothing is deleted through a link.
        for added in {*mirror.rglob("*")} - listed:
            if not (added.is_dir() and added.resolve().is_relative_to(mirror.resolve())):
                added.unlink()
        if not _holds(mirror, record) or _hash_of_copies(folder, mirror) != record.copies:
            return False
    except OSError:
        return False
    with contextlib.suppress(OSError):  # A task may open what lies beside its dataset.
        for sibling in record.path.parent.iterdir():
            if not os.path.lexists(place := mirror.parent / sibling.name):
                place.symlink_to(sibling)
    return True


def _holds(path: Path, record: _Record) -> bool:
    try:
        return contents_of(path).hex() == record.contents
    except OSError:
        return False


def _hash_of_copies(folder: Path, mirror: Path) -> str:
    hashes = (contents_of(mirror / name) for name in _names(folder / "copied"))
    return digest("copies", b"".join(hashes)).hex()


def _names(listing: Path) -> list[str]:
    return [os.fsdecode(name) for name in listing.read_bytes().split(b"\0") if name]
