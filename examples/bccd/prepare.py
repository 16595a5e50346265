"""Deal BCCD's training images to three sites, each a YOLO-format folder.

BCCD is a set of blood smears by shenggan, from images and annotations by cosmicad and akshaylamba
(MIT licence): https://github.com/Shenggan/BCCD_Dataset. SOURCE is that repository's BCCD folder,
or a copy in YOLO format with images/SPLIT and labels/SPLIT. The data have no real sites.
"""

import argparse
import shutil
from pathlib import Path
from xml.etree import ElementTree

CLASSES = ["RBC", "WBC", "Platelets"]
SITES = 3

Labelled = tuple[Path, str]  # An image, and the text of its label file.


def read(source: Path, split: str) -> list[Labelled]:
    if (source / "Annotations").is_dir():
        names = sorted((source / f"ImageSets/Main/{split}.txt").read_text().split())
        return [
            (source / f"JPEGImages/{name}.jpg", from_voc(source / f"Annotations/{name}.xml"))
            for name in names
        ]
    images = sorted((source / "images" / split).iterdir())
    return [(it, (source / "labels" / split / f"{it.stem}.txt").read_text()) for it in images]


def from_voc(path: Path) -> str:
    root = ElementTree.parse(path).getroot()
    width, height = (float(root.findtext(f"size/{side}", "")) for side in ("width", "height"))
    lines = []
    for cell in root.iter("object"):
        left, right = (float(cell.findtext(f"bndbox/x{end}", "")) / width for end in ("min", "max"))
        top, low = (float(cell.findtext(f"bndbox/y{end}", "")) / height for end in ("min", "max"))
        if right > left and low > top:
            box = (left + right) / 2, (top + low) / 2, right - left, low - top
            number = CLASSES.index(cell.findtext("name", ""))
            lines.append(f"{number} {' '.join(f'{value:.6f}' for value in box)}\n")
    return "".join(lines)


def write(folder: Path, splits: dict[str, list[Labelled]]) -> Path:
    for split, examples in splits.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        for image, text in examples:
            shutil.copyfile(image, images / image.name)
            (labels / f"{image.stem}.txt").write_text(text)
    lines = [f"{split}: images/{split}" for split in splits] + [f"names: [{', '.join(CLASSES)}]"]
    (folder / "data.yaml").write_text("\n".join(lines) + "\n")
    return folder


def prepare(source: Path, out: Path) -> dict[str, Path]:
    """Returns each site's folder. `out`/all has every split, for scoring."""
    splits = {split: read(source, split) for split in ("train", "val", "test")}
    write(out / "all", splits)
    return {
        f"site{n}": write(out / f"sites/site{n}", {"train": splits["train"][n::SITES]})
        for n in range(SITES)
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("out", type=Path, help="where to write sites/ and all/")
    arguments = parser.parse_args()
    try:
        print(*prepare(arguments.source, arguments.out).values(), sep="\n")
    except OSError as error:
        parser.error(str(error))
