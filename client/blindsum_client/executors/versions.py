"""Telling one version of a dataset from another, so that a job sees the same one throughout."""

from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from blindsum_client.datasets.listing import files_in
from blindsum_client.executors.interface import Setup
from blindsum_common.hashing import digest


class Stamp(NamedTuple):
    """What changes when a file is written or replaced, and can be had without reading it."""

    size: int
    modified_ns: int
    inode: int


def stamp_of(path: Path) -> Stamp | None:
    """A file's stamp, or None if it is absent or out of reach."""
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ino)


def fingerprint_of(setup: Setup, contents: bytes, count: int, *more: bytes) -> str:
    """A hash that changes whenever the examples, or their order, may have."""
    registration = setup.registration
    form = registration and registration.form
    named = form.columns if form and not form.header_lines else []
    loose = ["loose IDs"] if setup.person and registration and registration.loose_ids else []
    return digest("dataset", contents, count, *named, *loose, *more).hex()


def contents_of_table(setup: Setup) -> bytes:
    """A hash of a table's file or folder. A query has none, and its rows come with a `digest`."""
    return b"" if setup.registration and setup.registration.is_query else contents_of(setup.data)


def contents_of(path: Path, *, through_links: bool = True) -> bytes:
    """A hash of a file's bytes, or of the names, sizes and times of a folder's files."""
    hasher = blake3()
    if path.is_dir():
        files = files_in(path) if through_links else sorted(filter(Path.is_file, path.rglob("*")))
        for file in files:
            status, name = file.stat(), file.relative_to(path).as_posix()
            hasher.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
    else:
        with path.open("rb") as stream:
            while block := stream.read(2**20):
                hasher.update(block)
    return hasher.digest()
