"""U-Net segmentation of nuclei: federated, pooled, and each site alone, for equal passes."""

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean

import torch
from harness import EXAMPLES, existing, header, module, row, scratch, simulate
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from blindsum_common.job.load import load_job

EXAMPLE = EXAMPLES / "nuclei"
JOB = EXAMPLE / "job.toml"
files, code = module(EXAMPLE / "prepare.py"), module(EXAMPLE / "task.py")
TASK = code.Nuclei()
Images = Sequence[tuple[Tensor, Tensor]]


def train_centrally(images: Images, seed: int) -> nn.Module:
    """With the job's optimiser, schedule, batch and passes, and no images held back."""
    training = load_job(JOB).training
    torch.manual_seed(seed)
    model = TASK.model()
    optimizer = TASK.optimizer(model.parameters(), training.learning_rate)
    # The two kinds differ in size, so they are cropped before they share a batch.
    loader = DataLoader(
        images,
        training.batch_size,
        shuffle=True,
        collate_fn=lambda batch: default_collate([code.crop(*example) for example in batch]),
    )
    for number in range(1, training.rounds + 1):
        for group in optimizer.param_groups:
            group["lr"] = training.learning_rate * TASK.schedule(number, training.rounds)
        TASK.train(model, loader, optimizer)
    return model


@torch.no_grad()
def dice(model: nn.Module, tests: Mapping[str, Images]) -> list[float]:
    """The mean over all test images, and then over those of each kind."""
    model.eval()
    kinds = [
        torch.cat([TASK.metrics(model, batch)["dice"] for batch in DataLoader(images, 2)])
        for images in tests.values()
    ]
    return [scores.mean().item() for scores in (torch.cat(kinds), *kinds)]


class Otsu(nn.Module):
    """No learning: Otsu's threshold of each image. Nuclei are dark in colour, else bright."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self._segment(image) for image in images])

    def _segment(self, image: Tensor) -> Tensor:
        grey = image.mean(dim=0) * (-1 if image.diff(dim=0).any() else 1)
        levels, counts = grey.double().unique(return_counts=True)
        share, moment = (part.cumsum(0) / grey.numel() for part in (counts, counts * levels))
        between = (moment[-1] * share - moment).square() / (share * (1 - share))
        return grey > levels[between[:-1].argmax()]


def compare(source: Path, folder: Path, seeds: int) -> None:
    sites = files.prepare(source, folder)
    tests = {kind: TASK.data(folder / "test" / kind) for kind in files.KINDS}
    own = {f"{name} alone": TASK.data(path) for name, path in sites.items()}
    central = {"pooled": [image for images in own.values() for image in images]} | own
    scores = defaultdict(list)
    for seed in range(seeds):
        run = simulate(JOB, sites, {"seed": seed})
        print(f"seed {seed}: the job's own validation Dice is {run.summary.metrics['dice']}")
        scores["federated"].append(dice(run.model(TASK), tests))
        for name, images in central.items():
            scores[name].append(dice(train_centrally(images, seed), tests))
    scores["Otsu's threshold"].append(dice(Otsu(), tests))
    pooled = mean(run[0] for run in scores["pooled"])
    header("Trained", "Test Dice", "Lowest", "Highest", *map(str.title, tests), "Of pooled")
    for name, runs in scores.items():
        overall, *kinds = zip(*runs, strict=True)
        figures = mean(overall), min(overall), max(overall), *map(mean, kinds)
        row(name, *(f"{figure:.3f}" for figure in figures), f"{mean(overall) / pooled:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=existing, help="the images; see examples/README.md")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with scratch() as out:
        compare(arguments.data, out, arguments.seeds)
