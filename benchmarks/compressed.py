"""Each method of compression: accuracy, and the bytes that real daemons put on the wire."""

import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fashion
import torch
from harness import JOBS, Run, accuracy, header, module, read_run, row, scratch
from safetensors.torch import save_file

from blindsum.jobs.results import write_student
from blindsum.jobs.traffic import expected_traffic
from blindsum.simulation import processes
from blindsum.simulation.federation import SimulatedFederation
from blindsum_common.job.load import load_job, parse_overrides
from blindsum_common.job.study import Study

sys.path.append(str(JOBS.parents[1] / "tests"))
from support.relay import Relay

JOB = JOBS / "skewed" / "compression.toml"
SITES, TRAINING, PUBLIC = 10, slice(50_000), slice(50_000, 55_000)
# Settings were chosen on these images, which no site has, and never on the test set.
HELD_OUT = slice(55_000, None)

UNMASKED = "aggregation.protocol=none"
PRIVATE = (
    "privacy.unit=record training.algorithm=fedsgd privacy.sample_rate=0.05 "
    "training.server_learning_rate=0.003"
)
# The first row of each table is its baseline.
TABLES = {
    "masked": (
        "",
        "method=none",
        "method=quantize bits=4",
        "method=topk",
        "method=lowrank rank=12",
        "method=lowrank rank=8 bits=8",
        "method=submodel",
        "method=submodel ratio=4",
        "method=submodel ratio=10",
        "method=distill training.rounds=5 training.local_steps=300 student_epochs=10",
    ),
    "unmasked": (
        UNMASKED,
        "method=none",
        "method=sign",
        "method=quantize bits=1",
        "method=topk ratio=100",
    ),
    "private": (
        PRIVATE,
        "method=none",
        "method=quantize",
        "method=topk ratio=4 bits=8",
    ),
}
SLOW_LINK = 20e6
RESNET = "method=none", "method=quantize bits=4", "method=lowrank bits=8"


@dataclass(frozen=True)
class Wired:
    run: Run
    up: float  # Bytes for each site in the whole job, with TLS.
    down: float
    expected: str


def settings(words: str) -> dict[str, Any]:
    given = parse_overrides(words.split())
    return {key if "." in key else f"compression.{key}": value for key, value in given.items()}


def wired(
    path: Path, sites: Mapping[str, Path], overrides: Mapping[str, Any], rate: float | None = None
) -> Wired:
    job = load_job(path, overrides)
    with scratch() as folder:
        simulated, out = SimulatedFederation(folder, job, path.parent, sites), folder / "out"
        with Relay(simulated.server.settings.port, bits_per_second=rate) as relay:
            for site in simulated.sites.values():
                moved = site.membership.model_copy(update={"address": f"127.0.0.1:{relay.port}"})
                site.membership_file.write_text(moved.model_dump_json())
            summary, _ = processes.run(simulated, out, lambda *_: None)
        if job.compression.method == "distill":
            write_student(job, path.parent, out)
        said = expected_traffic(Study.parse("job", simulated.submission.package), len(sites))
        up, down = relay.bytes_up / len(sites), relay.bytes_down / len(sites)
        expected = f"{said.total_up / up:.2f}, {said.total_down / down:.2f}"
        return Wired(read_run(summary, out), up, down, expected)


def table(name: str, source: Path, folder: Path, tuning: bool) -> None:
    images, labels = fashion.files.read(source, "train")
    sites = fashion.skewed_sites(images[TRAINING], labels[TRAINING], SITES, folder)
    save_file({"inputs": (torch.tensor(images[PUBLIC]) / 255).half()}, folder / "public")
    scored = (images[HELD_OUT], labels[HELD_OUT]) if tuning else fashion.files.read(source, "t10k")
    task = module(JOB.parent / "task.py").Perceptron(**load_job(JOB).task.options)
    header(name, "Accuracy", "MB up", "Less", "MB down", "Less", "Estimate over real")
    (common, *rows), plain = TABLES[name], None
    for words in rows:
        overrides = settings(f"{common} {words}") | {"compression.public": str(folder / "public")}
        got = wired(JOB, sites, overrides)
        plain, score = plain or got, accuracy(task, got.run.model(task), fashion.dataset(*scored))
        up = f"{got.up / 1e6:.3g}", f"{plain.up / got.up:.1f}"
        down = f"{got.down / 1e6:.3g}", f"{plain.down / got.down:.1f}"
        row(words, f"{100 * score:.1f}", *up, *down, got.expected)


def resnet(source: Path, folder: Path) -> None:
    images, labels = fashion.files.read(source, "train")
    sites = {
        name: fashion.files.write(folder / name, images[n::3][:64], labels[n::3][:64])
        for n, name in enumerate("abc")
    }
    header("ResNet-18 at 20 Mbit/s", "Seconds for the first round", "For later ones")
    for words in RESNET:
        overrides = settings(f"training.rounds=4 {words}")
        first, *later = wired(JOBS / "resnet" / "job.toml", sites, overrides, SLOW_LINK).run.rounds
        row(words, f"{first.seconds:.1f}", f"{statistics.median(r.seconds for r in later):.1f}")


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--only", choices=[*TABLES, "resnet"], action="append")
    parser.add_argument("--tuning", action="store_true", help="score held-out training images")
    arguments = parser.parse_args()
    for name in arguments.only or [*TABLES, "resnet"]:
        with scratch() as folder:
            if name == "resnet":
                resnet(arguments.data, folder)
            else:
                table(name, arguments.data, folder, arguments.tuning)


if __name__ == "__main__":
    main()
