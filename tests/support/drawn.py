"""Small YOLO-format folders of coloured boxes, and jobs for them."""

import importlib.util
import json

import numpy as np
import pytest
from PIL import Image

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
CLASSES = list(COLOURS)
WIDTH, HEIGHT = 128, 96

# Looked for, not imported: its first import must be Blindsum's, which switches it offline.
needs_ultralytics = pytest.mark.skipif(
    importlib.util.find_spec("ultralytics") is None, reason="run `make test-yolo`"
)


def draw_site(folder, names=CLASSES, count=4, seed=0):
    """One box an image. A seed gives the same pictures whatever the order of `names`."""
    random = np.random.default_rng(seed)
    for part in ("images", "labels"):
        (folder / part / "train").mkdir(parents=True)
    for n in range(count):
        name = sorted(names)[n % len(names)]
        x, y = 2 * random.integers(8, 24, 2)
        pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        pixels[y : y + 32, x : x + 48] = COLOURS[name.lower()]
        Image.fromarray(pixels).save(folder / f"images/train/{n}.png")
        box = f"{(x + 24) / WIDTH} {(y + 16) / HEIGHT} {48 / WIDTH} {32 / HEIGHT}"
        (folder / f"labels/train/{n}.txt").write_text(f"{names.index(name)} {box}\n")
    (folder / "data.yaml").write_text(f"train: images/train\nnames: {json.dumps(names)}\n")
    return folder


def write_job(folder):
    (folder / "job.toml").write_text(f"""\
name = "boxes"
dataset = "boxes"
task = {{ kind = "yolo", classes = {json.dumps(CLASSES)}, image_size = 64 }}
training = {{ rounds = 1, validation = 0 }}
privacy = {{ unit = "none" }}
""")
    return folder / "job.toml"


def three_sites(folder):
    """The second numbers its classes otherwise, and the third lacks one."""
    orders = {"a": CLASSES, "b": CLASSES[::-1], "c": ["blue", "red"]}
    return {
        site: draw_site(folder / site, names, seed=seed)
        for seed, (site, names) in enumerate(orders.items())
    }
