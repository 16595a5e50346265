"""Listing what a dataset's folder holds, including what lies behind symbolic links."""

import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Listing:
    """A folder's contents at any depth. A subfolder with several paths is listed under one."""

    folders: list[Path] = field(default_factory=list)  # Each comes after its parent.
    files: list[Path] = field(default_factory=list)  # In order.
    aliases: dict[Path, Path] = field(default_factory=dict)  # From another path to the listed one.


def list_folder(root: Path) -> Listing:
    """List a folder. Links to the folders around it, and unreadable subfolders, are not entered."""
    listing, listed, around = Listing(), dict[Path, Path](), root.resolve().parents
    pending = deque([root])
    while pending:
        folder = pending.popleft()
        if (real := folder.resolve()) in around:
            continue
        if real in listed:
            listing.aliases[folder] = listed[real]
            continue
        listed[real] = folder
        listing.folders.append(folder)
        _, subfolders, others = next(os.walk(folder), ("", list[str](), list[str]()))
        listing.files.extend(folder / name for name in others if (folder / name).is_file())
        for inner in sorted(folder / name for name in subfolders):
            if inner.is_symlink():  # Links wait, so that a subfolder is listed under its own path.
                pending.append(inner)
            else:
                pending.appendleft(inner)
    listing.files.sort()
    return listing


def files_in(path: Path) -> list[Path]:
    """Return a folder's files at any depth, in order, or else the one file that `path` is."""
    return list_folder(path).files if path.is_dir() else [path]
