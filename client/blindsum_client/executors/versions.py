"""Telling one version of a dataset from another, so that a job sees the same one throughout."""

from pathlib import Path

from blake3 import blake3

from blindsum_client.executors.interface import Setup
from blindsum_common.hashing import digest


def fingerprint_of(setup: Setup, contents: bytes, count: int, *more: bytes) -> str:
    """A hash that changes whenever the examples, or their order, may have."""
    registration = setup.registration
    form = registration and registration.form
    named = form.columns if form and not form.header_lines else []
    loose = ["loose IDs"] if setup.person and registration and registration.loose_ids else []
    return digest("dataset", contents, count, *named, *loose, *more).hex()


def contents_of(path: Path) -> bytes:
    """A hash of a file's bytes, or of the names, sizes and times of a folder's files."""
    hasher = blake3()
    if path.is_dir():
        for file in sorted(filter(Path.is_file, path.rglob("*"))):
            status, name = file.stat(), file.relative_to(path).as_posix()
            hasher.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
    else:
        with path.open("rb") as stream:
            while block := stream.read(2**20):
                hasher.update(block)
    return hasher.digest()
