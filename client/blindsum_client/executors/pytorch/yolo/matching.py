"""How well one image's detections match its labels."""

import torch

from blindsum_client.executors.pytorch.yolo.images import NO_BOX
from blindsum_client.executors.pytorch.yolo.library import ultralytics

CONFIDENCE, OVERLAP = 0.25, 0.5


def f1(found: torch.Tensor, boxes: torch.Tensor, labelled: torch.Tensor) -> float:
    """Return the F1 score of one image's detections, over the classes that the site labels.

    `found` has rows of corners, confidence and class, the most confident first. Each label can be
    matched once. An image with no labels and no detections scores 1.
    """
    boxes = boxes[boxes[:, 0] != NO_BOX]
    found = found[labelled[found[:, 5].long()] > 0]
    if not (len(found) and len(boxes)):
        return float(len(found) == len(boxes))
    overlaps = ultralytics("utils.metrics").box_iou(found[:, :4], boxes[:, 1:])
    overlaps = (overlaps * (found[:, 5:6] == boxes[:, 0])).cpu()
    hits = 0
    for row in overlaps:
        if row.max() >= OVERLAP:
            overlaps[:, int(row.argmax())] = 0
            hits += 1
    return 2 * hits / (len(found) + len(boxes))
