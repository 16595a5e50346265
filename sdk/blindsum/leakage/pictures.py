"""Reconstructions side by side, where the inputs are images."""

import io
from collections.abc import Mapping
from typing import TypeAlias

import torch
from PIL import Image, ImageDraw

GRADIENTS = "gradient-inversion.png"
CLASSES = "model-inversion.png"
Sheet: TypeAlias = dict[str, torch.Tensor]  # A row of images for each caption.

_LEAST_SIDE = 4
# In pixels: an image's longer side, the gap between images, and the width for captions.
_TILE = 112
_GAP = 6
_CAPTION = 120


def as_images(inputs: torch.Tensor) -> torch.Tensor | None:
    """Return inputs as [example, channel, row, column], or None if not shaped like images."""
    if inputs.dim() == 3:
        inputs = inputs[:, None]
    if inputs.dim() == 4 and inputs.shape[1] not in (1, 3):
        inputs = inputs.permute(0, 3, 1, 2)
    fits = inputs.dim() == 4 and inputs.shape[1] in (1, 3) and min(inputs.shape[2:]) >= _LEAST_SIDE
    return inputs if fits else None


def sheet(rows: Mapping[str, torch.Tensor]) -> Sheet:
    """Keep the captioned rows that are shaped like grey or colour images."""
    return {name: it for name, row in rows.items() if (it := as_images(row)) is not None}


def png(rows: Sheet) -> bytes:
    """Draw the rows of images, with their captions, as one PNG file."""
    pitch, count = _TILE + _GAP, max(map(len, rows.values()))
    page = Image.new("RGB", (_CAPTION + count * pitch, _GAP + len(rows) * pitch), "white")
    for row, (caption, images) in enumerate(rows.items()):
        top = _GAP + row * pitch
        ImageDraw.Draw(page).text((_GAP, top + _TILE // 2 - 8), caption, "black", font_size=14)
        for column, image in enumerate(images):
            page.paste(_tile(image), (_CAPTION + column * pitch, top))
    file = io.BytesIO()
    page.save(file, "PNG", optimize=True)
    return file.getvalue()


def _tile(image: torch.Tensor) -> Image.Image:
    """Resize an image and stretch it to full contrast, so that a faint likeness is not missed."""
    shades = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-30)
    pixels = (255 * shades).round().byte().expand(3, -1, -1).permute(1, 2, 0).cpu().numpy()
    scale = _TILE / max(image.shape[1:])
    height, width = (max(round(side * scale), 1) for side in image.shape[1:])
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
