"""A Python task's code as it travels: some files, and one hash over them and the options."""

import json
import re
import tokenize
import unicodedata
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from blindsum_common.errors import InputError
from blindsum_common.hashing import digest
from blindsum_common.settings.job import Code

MAX_BUNDLE_BYTES = 2 * 1024 * 1024
MAX_BUNDLE_FILES = 200
# No part ends in a dot, which Windows would drop.
_PART = r"\w[\w.-]{0,99}(?<!\.)"
_PATH = re.compile(f"{_PART}(/{_PART}){{0,9}}")
# Python would import these, but an administrator cannot read them.
_COMPILED = (".pyc", ".pyo", ".pyd", ".so", ".dll", ".dylib")


def read_bundle(task: Code, folder: Path) -> dict[str, bytes]:
    """Read and check the entry file and the others that the job lists, from the job's `folder`."""
    files = {}
    for name in (task.entry_file, *task.files):
        _check_name(name)
        if not (folder / name).is_file():
            raise InputError(
                f"task.entry or task.files names {name}, which is not a file in {folder}. "
                "Paths start from the job file's folder."
            )
        with (folder / name).open("rb") as file:
            files[name] = file.read(MAX_BUNDLE_BYTES + 1)
    check_bundle(task, files)
    return files


def check_bundle(task: Code, files: Mapping[str, bytes]) -> None:
    """Raise InputError unless these are the task's files, with safe names and within limits."""
    if set(files) != {task.entry_file, *task.files}:
        raise InputError("The job's files are not those that task.entry and task.files name.")
    for name, data in files.items():
        _check_name(name)
        if name.lower().endswith(".py") and not _is_utf8_source(data):
            raise InputError(
                f"{name} is not UTF-8, so a site's administrator could read other code than Python "
                "would run. Save it as UTF-8, without a coding line."
            )
    if len(files) > MAX_BUNDLE_FILES or sum(map(len, files.values())) > MAX_BUNDLE_BYTES:
        raise InputError(
            f"The job's code is over the limit of {MAX_BUNDLE_FILES} files or 2 MiB. "
            "Send weights through task.weights, and have sites install large libraries."
        )
    # Where file systems take two names for one, the approved hash would not say which file runs.
    paths = {PurePosixPath(unicodedata.normalize("NFKC", name).casefold()) for name in files}
    if len(paths) < len(files) or any(not paths.isdisjoint(path.parents) for path in paths):
        raise InputError(
            "Two of the job's files, or a file and a folder, have one name (case does not count). "
            "Rename one."
        )


def _is_utf8_source(data: bytes) -> bool:
    lines = iter(data.splitlines(keepends=True))
    try:
        return tokenize.detect_encoding(lines.__next__)[0] in ("utf-8", "utf-8-sig")
    except SyntaxError:
        return False


def _check_name(name: str) -> None:
    if not _PATH.fullmatch(name) or name.lower().endswith(_COMPILED):
        raise InputError(
            f"{name!r} cannot travel with a job. Name a source or data file in or below the job "
            "file's folder, with letters, digits and . _ - only, as in models/unet.py."
        )


def code_hash(task: Code, files: Mapping[str, bytes]) -> str:
    """Hash the task's entry, options and files. A site's administrator approves this hash."""
    contents = [part for name in sorted(files) for part in (name, files[name])]
    return digest("code", task.entry, json.dumps(task.options, sort_keys=True), *contents).hex()


def write_bundle(files: Mapping[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        _check_name(name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
