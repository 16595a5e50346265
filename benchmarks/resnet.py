"""Masked and plain FedAvg on a ResNet-18, beside the same steps in PyTorch alone."""

from collections.abc import Mapping
from pathlib import Path

import fashion
import torch
from harness import JOBS, header, module, row, scratch, simulate
from safetensors.torch import save_file
from torch import Tensor

from blindsum.job.load import load_job

JOB = JOBS / "resnet" / "job.toml"
TASK = module(JOB.parent / "task.py").ResNet()
SHARES = {"a": slice(0, 16), "b": slice(16, 48), "c": slice(48, 96)}


def by_hand(first: dict[str, Tensor], sites: Mapping[str, Path]) -> dict[str, Tensor]:
    training, model, state = load_job(JOB).training, TASK.model(), first
    datasets = [TASK.data(path) for path in sites.values()]
    for _ in range(training.rounds):
        total = dict.fromkeys(state, 0.0)
        for data in datasets:
            model.load_state_dict(state)
            optimizer = torch.optim.SGD(model.parameters(), training.learning_rate)
            TASK.train(model, [data.tensors] * training.local_steps, optimizer)
            for name, tensor in model.state_dict().items():
                total[name] += len(data) * tensor.double()
        state = {name: tensor / sum(map(len, datasets)) for name, tensor in total.items()}
    return state


def main() -> None:
    images, labels = fashion.files.read(fashion.parser(__doc__).parse_args().data, "train")
    torch.manual_seed(0)
    model = TASK.model()
    first, trained = model.state_dict(), dict(model.named_parameters()).keys()
    with scratch() as folder:
        sites = {
            name: fashion.files.write(folder / name, images[rows], labels[rows])
            for name, rows in SHARES.items()
        }
        save_file(first, folder / "first.safetensors")
        start = {"task.weights": str(folder / "first.safetensors")}
        masked = simulate(JOB, sites, start).weights
        others = {
            "The plain run": simulate(JOB, sites, start | {"aggregation.protocol": "none"}).weights,
            "The same steps in PyTorch alone": by_hand(first, sites),
            "The initial model, for scale": first,
        }

    groups = {"weights": trained, "buffers": first.keys() - trained}
    sizes = (f"{sum(first[n].numel() for n in names):,} {kind}" for kind, names in groups.items())
    header("Largest difference of the masked run from", *sizes)
    for label, other in others.items():
        gaps = {n: (masked[n].double() - other[n].double()).abs().max().item() for n in first}
        row(label, *(f"{max(gaps[n] for n in names):.2g}" for names in groups.values()))


if __name__ == "__main__":
    main()
