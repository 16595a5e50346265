"""Deal Fashion-MNIST's training images to ten sites, and write its test images beside them."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

SITES = 10


def read(source: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of the part "train" or "t10k"."""
    images = gzip.decompress((source / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28),
        np.frombuffer(labels, np.uint8, offset=8).astype(np.int64),
    )


def write(path: Path, images: np.ndarray, labels: np.ndarray) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"images": images.copy(), "labels": labels.copy()}, path)
    return path


def prepare(source: Path, out: Path) -> dict[str, Path]:
    """Returns each site's file."""
    write(out / "test.safetensors", *read(source, "t10k"))
    images, labels = read(source, "train")
    return {
        f"site{n}": write(out / f"sites/site{n}.safetensors", images[n::SITES], labels[n::SITES])
        for n in range(SITES)
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds the four *-ubyte.gz files")
    parser.add_argument("out", type=Path, help="where to write sites/ and test.safetensors")
    arguments = parser.parse_args()
    try:
        print(*prepare(arguments.source, arguments.out).values(), sep="\n")
    except OSError as error:
        parser.error(str(error))
