"""A folder as a dataset whose examples all have one shape, so that any of them make a batch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from blindsum_client.executors.pytorch.yolo.folder import YoloFolder
from blindsum_common.arrays import Singles
from blindsum_common.errors import InputError
from blindsum_common.tasks.yolo import STRIDE, YoloTask

GREY = 114  # What Ultralytics pads with.
NO_BOX = -1  # The class of a row that only fills space.


class Example(NamedTuple):
    """One padded image and its boxes. In a batch, each field has one more dimension in front."""

    pixels: torch.Tensor  # [3, size, size] bytes, with the image in the top left corner.
    extent: torch.Tensor  # The image's height and width there.
    boxes: torch.Tensor  # [rows, 5]: class, left, top, right and bottom, in pixels.
    labelled: torch.Tensor  # For each of the job's classes, 1 if this site labels it.


class YoloImages(Dataset[Example]):
    """The dataset of a YOLO folder.

    An image or label file that cannot be read raises only when its example is asked for.
    """

    def __init__(self, path: Path, spec: YoloTask, registered: Path | None = None) -> None:
        folder = YoloFolder(path, spec, registered)
        self._size = spec.image_size
        self._files = [image for image, _ in folder.files]
        self._boxes: list[Singles | str] = []
        for _, labels in folder.files:
            try:
                self._boxes.append(folder.boxes(labels))
            except (InputError, OSError, UnicodeError) as error:
                self._boxes.append(str(error))
        self._rows = max([1, *(len(it) for it in self._boxes if not isinstance(it, str))])
        self._labelled = torch.zeros(len(spec.classes))
        self._labelled[[it for it in folder.classes.values() if it is not None]] = 1

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Example:
        if isinstance(own := self._boxes[index], str):
            raise InputError(own)
        image = _read(self._files[index], self._size)
        height, width, _ = image.shape
        pixels = torch.full((3, self._size, self._size), GREY, dtype=torch.uint8)
        pixels[:, :height, :width] = image.permute(2, 0, 1)
        boxes = torch.full((self._rows, 5), float(NO_BOX))
        boxes[: len(own)] = torch.from_numpy(own) * torch.tensor([1, width, height, width, height])
        return Example(pixels, torch.tensor([height, width]), boxes, self._labelled)


def network_input(batch: Example) -> torch.Tensor:
    """Return a batch's pixels scaled from 0 to 1, without the padding that no image needs."""
    height, width = (-(-batch.extent.amax(0) // STRIDE) * STRIDE).tolist()
    return batch.pixels[:, :, :height, :width] / 255


def _read(path: Path, size: int) -> torch.Tensor:
    """Read an image as [height, width, 3], upright, with `size` pixels on the longer side."""
    with Image.open(path) as file:
        file.draft("RGB", (size, size))  # A large JPEG decodes faster at a fraction of its size.
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Converting would clip it at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    width, height = (max(round(side * size / max(image.size)), 1) for side in image.size)
    resized = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized))
