"""What travels when three sites fine-tune distilgpt2 with LoRA."""

import argparse
import math

import torch
from harness import EXAMPLES, existing, header, module, row, scratch, simulate
from torch import Tensor, nn

import blindsum
from blindsum_common.job.load import load_job

JOB = EXAMPLES / "lora" / "job.toml"


@torch.no_grad()
def perplexity(task: blindsum.Task, model: nn.Module, passages: Tensor) -> float:
    model.eval()
    return math.exp(torch.cat([task.loss(model, [part]) for part in passages.split(4)]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=existing, help="the text of Tiny Shakespeare")
    source = parser.parse_args().source
    task = module(JOB.parent / "task.py").Lora(**load_job(JOB).task.options)
    with scratch() as folder:
        try:
            sites = module(JOB.parent / "prepare.py").prepare(source, folder)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        (passages,) = task.data(folder / "test.txt").tensors
        run = simulate(JOB, sites, {})

    base = task.model()
    frozen = {name: p for name, p in base.named_parameters() if not p.requires_grad}
    adapters = sum(p.nbytes for p in base.parameters() if p.requires_grad)
    up = max(record.bytes_up for record in run.rounds) // len(sites)
    first, *later = (record.bytes_down // len(sites) for record in run.rounds)
    changed = sum(not torch.equal(run.weights[name], p) for name, p in frozen.items())
    header("Measure", "Value")
    row("Frozen weights", f"{sum(p.nbytes for p in frozen.values()):,} bytes")
    row("Adapters", f"{adapters:,} bytes")
    row("Up from a site in a round, at most", f"{up:,} bytes, {up / adapters:.3f} of the adapters")
    row("Down to a site in round 1", f"{first:,} bytes")
    row("Down to a site in a later round, at most", f"{max(later):,} bytes")
    row("Frozen tensors that changed", f"{changed} of {len(frozen)}")
    before, after = (perplexity(task, model, passages) for model in (base, run.model(task)))
    row("Test perplexity", f"{before:.1f} before, {after:.1f} after")


if __name__ == "__main__":
    main()
