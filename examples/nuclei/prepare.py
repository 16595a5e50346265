"""Give microscope images of nuclei to four labs, by kind, and set test images aside."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

# For each kind: its size, whether it is in colour, and the labs that have such a microscope.
KINDS = {
    "fluorescence": ((256, 256), False, ["fluorescence1", "fluorescence2", "fluorescence3"]),
    "histology": ((320, 256), True, ["histology"]),
}


def labelled(source: Path) -> list[tuple[Path, list[Path]]]:
    """Each image with its masks: one for each nucleus as published, or one for them all."""
    merged = sorted(source.glob("images/*.png"))
    published = sorted(source.glob("*/images/*.png"))
    return [(path, [source / "masks" / path.name]) for path in merged] or [
        (path, sorted(path.parent.parent.glob("masks/*.png"))) for path in published
    ]


def kind_of(image: Image.Image) -> str | None:
    pixels = np.asarray(image)
    form = image.size, bool((pixels != pixels[..., :1]).any())
    return next((kind for kind, known in KINDS.items() if known[:2] == form), None)


def prepare(source: Path, out: Path) -> dict[str, Path]:
    """Returns each site's folder. Every fifth image of a kind goes to test/KIND."""
    counts, sites = dict.fromkeys(KINDS, 0), {}
    for path, masks in labelled(source):
        image = Image.open(path).convert("RGB")
        if not masks or (kind := kind_of(image)) is None:
            continue
        number, labs = counts[kind], KINDS[kind][2]
        counts[kind] += 1
        if number % 5 == 4:
            folder = out / "test" / kind
        else:
            lab = labs[number % len(labs)]
            folder = sites[lab] = out / "sites" / lab
        mask = np.max([np.asarray(Image.open(file).convert("L")) for file in masks], axis=0)
        for part, picture in ("images", image), ("masks", Image.fromarray(mask)):
            (folder / part).mkdir(parents=True, exist_ok=True)
            picture.save(folder / part / path.name, compress_level=1)
    if absent := [kind for kind, count in counts.items() if not count]:
        raise FileNotFoundError(f"{source} holds no {' or '.join(absent)} images with masks.")
    return dict(sorted(sites.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="stage1_train, or a folder of images/ and masks/")
    parser.add_argument("out", type=Path, help="where to write sites/ and test/")
    arguments = parser.parse_args()
    try:
        print(*prepare(arguments.source, arguments.out).values(), sep="\n")
    except OSError as error:
        parser.error(str(error))
