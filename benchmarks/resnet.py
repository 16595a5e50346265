"""Masked and plain FedAvg on a ResNet-18, beside the same steps in PyTorch alone."""

from collections.abc import Mapping
from pathlib import Path

import fashion
import torch
from harness import JOBS, header, module, row, scratch, simulate
from safetensors.torch import save_file
from torch import Tensor

from blindsum_common.job.load import load_job

JOB = JOBS / "resnet" / "job.toml"
TASK = module(JOB.parent / "task.py").ResNet()
SHARES = {"a": slice(0, 16), "b": slice(16, 48), "c": slice(48, 96)}


def in_pytorch(
    first: dict[str, Tensor], sites: Mapping[str, Path], dtype: torch.dtype
) -> dict[str, Tensor]:
    training, model, state = load_job(JOB).training, TASK.model().to(dtype), first
    datasets = [TASK.data(path) for path in sites.values()]
    for _ in range(training.rounds):
        total = dict.fromkeys(state, 0.0)
        for data in datasets:
            model.load_state_dict(state)
            optimizer = torch.optim.SGD(model.parameters(), training.learning_rate)
            images, labels = data.tensors
            TASK.train(model, [[images.to(dtype), labels]] * training.local_steps, optimizer)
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
        plain = simulate(JOB, sites, start | {"aggregation.protocol": "none"}).weights
        single, double = (in_pytorch(first, sites, kind) for kind in (torch.float32, torch.float64))

    pairs = {
        "Masked and plain": (masked, plain),
        "Masked and PyTorch alone": (masked, single),
        "PyTorch alone, in float32 and float64": (single, double),
        "Masked and the initial model": (masked, first),
    }
    groups = {"weights": trained, "buffers": first.keys() - trained}
    sizes = (f"{sum(first[n].numel() for n in names):,} {kind}" for kind, names in groups.items())
    header("Largest difference between", *sizes)
    for label, (one, other) in pairs.items():
        gaps = {n: (one[n].double() - other[n].double()).abs().max().item() for n in first}
        row(label, *(f"{max(gaps[n] for n in names):.2g}" for names in groups.values()))


if __name__ == "__main__":
    main()
