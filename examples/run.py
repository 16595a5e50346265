"""Run an example, from its downloaded data to its scores on test data that no site saw.

Each command is shown as it starts. Options that are not known here go to `blindsum simulate`.
"""

import argparse
import runpy
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

EXAMPLES = Path(__file__).parent
OPTIONS = {"shakespeare": ["--dropout", "0.1"]}


def call(program: str, *arguments: object) -> None:
    words = [str(word) for word in arguments]
    print(f"\n$ {program} {shlex.join(words)}", flush=True)
    module = ["-m", "blindsum_cli"] if program == "blindsum" else []
    if status := subprocess.call([sys.executable, *module, *words]):
        sys.exit(status)


def score_task(example: Path, results: Path, tests: list[Path]) -> None:
    """The mean of a Python task's loss and metrics over each test set."""
    import torch
    from safetensors.torch import load_model
    from torch.utils.data import DataLoader

    from blindsum.job.load import load_job

    spec = load_job(example / "job.toml").task
    task = runpy.run_path(str(example / spec.entry_file))[spec.entry_class](**spec.options)
    model = task.model().eval()
    load_model(model, results / "model/model.safetensors")
    for test in tests:
        data, sums = task.data(test), defaultdict(float)
        with torch.no_grad():
            for batch in DataLoader(data, 16):
                found = {"loss": task.loss(model, batch), **task.metrics(model, batch)}
                for name, values in found.items():
                    sums[name] += values.sum().item()
        scores = ", ".join(f"{name} {total / len(data):.4f}" for name, total in sums.items())
        print(f"On the {len(data):,} examples of {test}: {scores}")


def main() -> None:
    names = sorted(job.parent.name for job in EXAMPLES.glob("*/job.toml"))
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("name", choices=names)
    parser.add_argument("source", nargs="?", type=Path, help="see examples/README.md")
    parser.add_argument("--out", type=Path, help="by default, out/NAME")
    given, more = parser.parse_known_args()
    example, out = EXAMPLES / given.name, given.out or Path("out", given.name)
    results = out / "results"

    call("python", example / "prepare.py", *filter(None, [given.source]), out)
    options = "--sites", out / "sites", "--out", results, *OPTIONS.get(given.name, []), *more
    call("blindsum", "simulate", example / "job.toml", *options)
    if (out / "test.csv").exists():
        call("blindsum", "evaluate", results, out / "test.csv")
    elif (example / "score.py").exists():
        call("python", example / "score.py", results / "model/model.pt", out / "all/data.yaml")
    elif tests := sorted(out.glob("test/*")) or sorted(out.glob("test.*")):
        score_task(example, results, tests)


if __name__ == "__main__":
    main()
