"""Reading a site's folder, changing its images, and matching detections to its labels."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from blindsum_client.executors.pytorch.yolo.augmenting import augment
from blindsum_client.executors.pytorch.yolo.images import NO_BOX, YoloImages, network_input
from blindsum_client.executors.pytorch.yolo.matching import f1
from blindsum_client.executors.versions import contents_of
from blindsum_common.errors import InputError
from blindsum_common.tasks.yolo import Augment, YoloTask
from support.drawn import CLASSES, draw_site, needs_ultralytics

pytestmark = needs_ultralytics
SPEC = YoloTask(kind="yolo", classes=CLASSES, image_size=64)


def whole(folder, spec=SPEC):
    images = YoloImages(folder, spec)
    return default_collate([images[n] for n in range(len(images))])


def test_another_class_order_is_remapped(tmp_path):
    agreed = whole(draw_site(tmp_path / "a"))
    turned = whole(draw_site(tmp_path / "b", ["Green", "Blue", "Red"]))
    assert torch.equal(agreed.boxes, turned.boxes)
    for pixels, ((kind, left, top, *_),) in zip(turned.pixels, turned.boxes.long(), strict=True):
        assert pixels[:, top + 4, left + 4].argmax() == kind


def test_a_class_that_the_job_lacks_is_refused_unless_it_is_ignored(tmp_path):
    folder = draw_site(tmp_path)
    spec = YoloTask(kind="yolo", classes=["red", "greens"], image_size=64)
    with pytest.raises(InputError, match=r"'green'.*perhaps to 'greens'.*task\.ignore"):
        YoloImages(folder, spec)
    batch = whole(folder, spec.model_copy(update={"ignore": ["green", "blue"]}))
    assert batch.boxes[:, 0, 0].tolist() == [NO_BOX, NO_BOX, 0, NO_BOX]
    assert batch.labelled[0].tolist() == [1, 0]


def test_a_snapshot_is_read_although_its_description_names_the_registered_folder(tmp_path):
    folder = draw_site(tmp_path / "a")
    (folder / "data.yaml").write_text(f"names: {CLASSES}\ntrain: {folder / 'images/train'}")
    expected = whole(folder)
    images = YoloImages(folder.rename(tmp_path / "snapshot"), SPEC, folder)
    assert torch.equal(images[0].pixels, expected.pixels[0])


def test_nothing_in_a_folder_is_run_or_written(tmp_path):
    folder, trace = draw_site(tmp_path / "a"), tmp_path / "ran"
    with (folder / "data.yaml").open("a") as file:
        file.write(f"val: absent\ndownload: open({str(trace)!r}, 'w')\n")
    before = contents_of(folder)
    assert len(whole(folder).pixels) == 4
    assert contents_of(folder) == before
    assert not trace.exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("names: [red", "not valid YAML"),
        ("train: images/train", "must list its classes"),
        ("names: [red]\ntrain: ../../a/images/train", "inside"),
        ("names: [red]\ntrain: train.txt", "inside"),
    ],
)
def test_a_bad_description_is_explained(tmp_path, text, words):
    (draw_site(tmp_path / "a") / "data.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        YoloImages(tmp_path / "a", SPEC)


@pytest.mark.parametrize("line", ["7 .5 .5 .1 .1", "0 50 50 10 10", "0 .5 nan .1 .1", "0 .5", "a"])
def test_a_bad_label_costs_only_its_image(tmp_path, line):
    (draw_site(tmp_path) / "labels/train/1.txt").write_text(line)
    images = YoloImages(tmp_path, SPEC)
    with pytest.raises(InputError, match=r"1\.txt, line 1"):
        images[1]
    assert images[2].boxes[0, 0] == 0


def test_polygons_backgrounds_deep_images_and_exported_layouts(tmp_path):
    for part in ("images", "labels"):
        (tmp_path / "train" / part).mkdir(parents=True)
    (tmp_path / "data.yaml").write_text("train: ../train/images\nnames:\n  0: blue\n")
    for name in "ab":
        deep = np.full((128, 64), 0x8000, np.uint16)
        Image.fromarray(deep).save(tmp_path / f"train/images/{name}.png")
    (tmp_path / "train/labels/a.txt").write_text("0 .25 .5 .75 .5 .5 1\n\n")
    batch = whole(tmp_path)
    assert batch.boxes[0].tolist() == [[2, 8, 32, 24, 64]]
    assert batch.boxes[1, 0, 0] == NO_BOX
    assert network_input(batch).shape == (2, 3, 64, 32)
    assert (network_input(batch) == 128 / 255).all()


def test_boxes_move_with_their_pixels(tmp_path):
    torch.manual_seed(0)
    batch = whole(draw_site(tmp_path, count=24))
    how = Augment(scale=0.5, translate=0.2, flip_vertical=True)
    images, boxes = augment(network_input(batch), batch.boxes, how)
    assert (boxes - batch.boxes).abs().amax((1, 2)).min() > 1
    kept = boxes[:, 0, 0] != NO_BOX
    assert kept.sum() > 20
    for image, (box,) in zip(images[kept], boxes[kept], strict=True):
        y, x = (image[int(box[0])] - image.amin(0) > 0.3).nonzero().T
        drawn = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])
        assert (drawn - box[1:]).abs().max() < 1.5


def test_f1_finds_each_label_once_and_only_by_its_class():
    boxes = torch.tensor([[0, 0, 0, 10, 10], [1, 20, 20, 30, 30], [NO_BOX] * 5]).float()
    hit, wrong_class = [0, 0, 10, 9, 0.9, 0], [20, 20, 30, 30, 0.5, 2]
    found = torch.tensor([hit, hit, wrong_class])
    assert f1(found, boxes, torch.ones(3)) == 2 / 5
    assert f1(found, boxes, torch.tensor([1, 1, 0])) == 2 / 4
    assert f1(found[:0], boxes, torch.ones(3)) == 0
    assert f1(found[:0], boxes[2:], torch.ones(3)) == 1


def test_images_in_a_linked_subfolder_are_read_once(tmp_path):
    folder, more = draw_site(tmp_path / "a"), draw_site(tmp_path / "b", count=3, seed=1)
    for part in "images", "labels":
        for name in "2024", "latest":
            (folder / part / "train" / name).symlink_to(more / part / "train")
    assert torch.equal(whole(folder).boxes[3:6], whole(more).boxes)
    assert len(whole(folder).boxes) == 7
