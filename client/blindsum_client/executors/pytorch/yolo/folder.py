"""A site's YOLO-format folder: its data.yaml, its training images and their label files.

Ultralytics' own reader is not used. It writes caches into the folder, unpickles them, rewrites
damaged images, and runs a data.yaml's `download` entry.
"""

from pathlib import Path
from typing import Any

import numpy as np

from blindsum_client.datasets.listing import files_in
from blindsum_common.arrays import Singles
from blindsum_common.errors import InputError
from blindsum_common.tasks.yolo import YoloTask, class_key
from blindsum_common.text import nearest

DESCRIPTION = "data.yaml"
_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_TOLERANCE = 0.01  # Labelling tools round, so a box may reach this far past the image.


class YoloFolder:
    """A site's images and label files, with its classes matched by name to the job's."""

    def __init__(self, path: Path, spec: YoloTask, registered: Path | None = None) -> None:
        """If `path` is a snapshot, `registered` is the folder that its data.yaml may name."""
        described = _read_description(path)
        # For each of the site's class numbers, the job's, or None if the job ignores it.
        self.classes = _match_classes(described.get("names"), spec)
        self.files = _list_files(path, described.get("train", "images/train"), registered or path)

    def boxes(self, labels: Path) -> Singles:
        """Read a label file as rows of the job's class, left, top, right and bottom.

        Coordinates are fractions of the image.
        """
        if not labels.exists():
            return np.zeros((0, 5), np.float32)  # A background image.
        rows = []
        for number, line in enumerate(labels.read_text(encoding="utf-8-sig").splitlines(), 1):
            try:
                rows += self._box([float(word) for word in line.split()])
            except ValueError as error:
                raise InputError(f"{labels}, line {number}: {error}.") from None
        return np.array(list(dict.fromkeys(rows)), np.float32).reshape(-1, 5)

    def _box(self, values: list[float]) -> list[tuple[float, ...]]:
        """Convert one line of a label file to a list of one box, or of none if it is ignored."""
        if not values:
            return []
        own, *place = values
        if own not in self.classes:
            raise ValueError(f"{DESCRIPTION} names no class {own:g}")
        if not all(-_TOLERANCE <= value <= 1 + _TOLERANCE for value in place):
            raise ValueError("coordinates must be fractions of the image, from 0 to 1")
        if len(place) == 4:
            x, y, width, height = place
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(place) >= 6 and len(place) % 2 == 0:  # A polygon.
            corners = min(place[::2]), min(place[1::2]), max(place[::2]), max(place[1::2])
        else:
            raise ValueError("expected a class, then centre x, centre y, width and height")
        left, top, right, bottom = (min(max(value, 0.0), 1.0) for value in corners)
        agreed = self.classes[int(own)]
        if agreed is None or right <= left or bottom <= top:
            return []
        return [(agreed, left, top, right, bottom)]


def _read_description(path: Path) -> dict[str, Any]:
    import yaml

    file = path / DESCRIPTION
    if not file.is_file():
        raise InputError(f"{path} is not a folder with a {DESCRIPTION}. Register that folder.")
    try:
        # Every value stays text, so that a class named "no" or "010" keeps its name.
        described = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(described, dict):
        raise InputError(f"{file} should have the keys names and train.")
    return described


def _match_classes(names: object, spec: YoloTask) -> dict[int, int | None]:
    """Map each of the site's class numbers to the job's, or to None if the job ignores it."""
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not (
        isinstance(names, dict)
        and names
        and all(key.isdecimal() and isinstance(name, str) for key, name in names.items())
    ):
        raise InputError(f"{DESCRIPTION} must list its classes, as in names: [cat, dog].")
    agreed: dict[str, int | None] = {class_key(name): n for n, name in enumerate(spec.classes)}
    agreed |= dict.fromkeys(map(class_key, spec.ignore))
    for name in names.values():
        if class_key(name) not in agreed:
            guess = nearest(name, spec.classes)
            raise InputError(
                f"{DESCRIPTION} names the class {name!r}, which the job does not. Rename it"
                + (f", perhaps to {guess!r}" if guess else "")
                + ", or have the job list it in task.classes or task.ignore."
            )
    return {int(key): agreed[class_key(name)] for key, name in names.items()}


def _list_files(root: Path, train: object, registered: Path) -> list[tuple[Path, Path]]:
    """Return the path of each training image, with the path where its labels would be."""
    files: dict[Path, Path] = {}
    for entry in train if isinstance(train, list) else [train]:
        # Exports often write ../train/images for a folder that lies beside data.yaml.
        given = Path(str(entry).removeprefix("../"))
        if given.is_relative_to(registered):
            given = given.relative_to(registered)
        parts = list(given.parts)
        images = root.joinpath(*parts)
        inside = ".." not in parts and images.is_relative_to(root)
        if not (inside and "images" in parts and images.is_dir()):
            raise InputError(
                f"{DESCRIPTION} gives train as {entry!r}. Name a folder inside {root} with "
                '"images" in its path, such as images/train.'
            )
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
        if not (labels := root.joinpath(*parts)).is_dir():
            raise InputError(f"{labels} is missing. It should hold the labels of {images}.")
        for image in files_in(images):
            if image.suffix.lower() in _SUFFIXES and not image.name.startswith("."):
                files[image] = labels / image.relative_to(images).with_suffix(".txt")
    return list(files.items())
