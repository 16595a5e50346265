"""Deal some of Fashion-MNIST to three sites, and write a job with a pretrained ResNet-18."""

import argparse
import runpy
import shutil
from pathlib import Path

from safetensors.torch import save_file

HERE = Path(__file__).parent
SITES, EACH, VALIDATION, TEST = 3, 1500, 500, 2000


def deal(source: Path, out: Path) -> dict[str, Path]:
    """Returns each site's file."""
    fashion = runpy.run_path(str(HERE.parent / "fashion-mnist/prepare.py"))
    read, write = fashion["read"], fashion["write"]
    images, labels = read(source, "train")
    write(out / "validation.safetensors", images[-VALIDATION:], labels[-VALIDATION:])
    write(out / "test.safetensors", *(it[:TEST] for it in read(source, "t10k")))
    shares = {f"site{n}": slice(n, SITES * EACH, SITES) for n in range(SITES)}
    return {
        name: write(out / f"sites/{name}.safetensors", images[share], labels[share])
        for name, share in shares.items()
    }


def write_job(folder: Path) -> Path:
    """Download the weights, and put them beside a copy of the job. Only the study's lead does."""
    folder.mkdir(parents=True, exist_ok=True)
    model = runpy.run_path(str(HERE / "task.py"))["network"](pretrained=True)
    save_file(model.state_dict(), folder / "pretrained.safetensors")
    shutil.copy(HERE / "task.py", folder)
    return Path(shutil.copy(HERE / "job.toml", folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds the four *-ubyte.gz files")
    parser.add_argument(
        "out", type=Path, help="where to write sites/, job/ and the held-out images"
    )
    arguments = parser.parse_args()
    try:
        sites = deal(arguments.source, arguments.out)
        print(*sites.values(), write_job(arguments.out / "job"), sep="\n")
    except ModuleNotFoundError as error:
        parser.error(f"{error}. Run: pip install timm")
    except OSError as error:
        parser.error(str(error))
