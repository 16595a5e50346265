"""Score a checkpoint on BCCD's test images, with stock Ultralytics."""

import argparse
from pathlib import Path
from typing import Any

from blindsum_client.executors.pytorch.yolo.library import ultralytics


def score(checkpoint: Path, data: Path, split: str = "test") -> Any:
    # Without a file of this name, validation downloads a font, even when it draws nothing.
    (ultralytics("utils").USER_CONFIG_DIR / "Arial.ttf").touch()
    model, project = ultralytics("models").YOLO(checkpoint), checkpoint.parent.absolute()
    return model.val(data=data.absolute(), split=split, plots=False, project=project).box


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="model/model.pt, in a job's results")
    parser.add_argument("data", type=Path, help="all/data.yaml, as prepare.py writes it")
    box = score(**vars(parser.parse_args()))
    print(f"On the test images: mAP50 {box.map50:.3f}, mAP50-95 {box.map:.3f}")
