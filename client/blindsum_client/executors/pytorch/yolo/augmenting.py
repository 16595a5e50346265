"""Data augmentation for a training batch.

Images are never combined, as in a mosaic, so no held-out image can enter training.
"""

import torch
from torch.nn import functional

from blindsum_client.executors.pytorch.yolo.images import GREY, NO_BOX
from blindsum_common.tasks.yolo import Augment

# A box is dropped when less than this share of it stays in view.
_LEAST_VISIBLE = 0.2


def augment(
    images: torch.Tensor, boxes: torch.Tensor, how: Augment
) -> tuple[torch.Tensor, torch.Tensor]:
    """Randomly recolour, scale, flip and shift each image, and move its boxes to match."""
    count, _, height, width = images.shape

    def spread(most: float, *shape: int) -> torch.Tensor:
        return (2 * torch.rand(count, *shape, device=images.device) - 1) * most

    grey = images.mean(1, keepdim=True)
    images = grey + (images - grey) * (1 + spread(how.colour, 1, 1, 1))
    images = (images * (1 + spread(how.colour, 1, 1, 1))).clamp(0, 1)

    # With x and y from -1 to 1, a point p moves to gain * p + shift.
    may_flip = torch.tensor([how.flip_horizontal, how.flip_vertical], device=images.device)
    gain = (1 + spread(how.scale, 1)) * torch.where(may_flip & (spread(1, 2) < 0), -1, 1)
    shift = spread(2 * how.translate, 2)
    inverse = torch.cat([torch.diag_embed(1 / gain), (-shift / gain)[..., None]], 2)
    grid = functional.affine_grid(inverse, list(images.shape), align_corners=False)
    images = functional.grid_sample(images - GREY / 255, grid, align_corners=False) + GREY / 255

    half = boxes.new_tensor([width, height]) / 2
    corners = boxes[..., 1:].unflatten(-1, (2, 2)) / half - 1
    corners = (corners * gain[:, None, None] + shift[:, None, None]).sort(2).values
    seen = corners.clamp(-1, 1)
    area, seen_area = (it.diff(dim=2).prod(3) for it in (corners, seen))
    classes = torch.where(seen_area > _LEAST_VISIBLE * area, boxes[..., :1], NO_BOX)
    return images, torch.cat([classes, ((seen + 1) * half).flatten(2)], 2)
