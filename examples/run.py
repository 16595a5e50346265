"""Run an example, from its downloaded data to its scores.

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
PRETRAINED = {"lora", "resnet"}


def call(program: str, *arguments: object) -> None:
    words = [str(word) for word in arguments]
    print(f"\n$ {program} {shlex.join(words)}", flush=True)
    module = ["-m", "blindsum"] if program == "blindsum" else []
    if status := subprocess.call([sys.executable, *module, *words]):
        sys.exit(status)


def score_task(job: Path, results: Path, tests: list[Path]) -> None:
    """The mean of a Python task's loss and metrics over each test set."""
    import torch
    from safetensors.torch import load_file
    from torch.utils.data import DataLoader

    from blindsum_client.executors.pytorch.model.collation import Collation
    from blindsum_common.job.load import load_job

    spec = load_job(job).task
    task = runpy.run_path(str(job.parent / spec.entry_file))[spec.entry_class](**spec.options)
    model = task.model().eval()
    model.load_state_dict(load_file(results / "model/model.safetensors"))
    for test in tests:
        data, sums = task.data(test), defaultdict(float)
        with torch.no_grad():
            for batch in DataLoader(data, 16, collate_fn=Collation(task)):
                found = {"loss": task.loss(model, batch), **task.metrics(model, batch)}
                for name, values in found.items():
                    sums[name] += values.sum().item()
        scores = ", ".join(f"{name} {total / len(data):.4f}" for name, total in sums.items())
        print(f"On the {len(data):,} examples of {test}: {scores}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = parser.add_subparsers(dest="name", required=True)
    for name in sorted(job.parent.name for job in EXAMPLES.glob("*/job.toml")):
        own = names.add_parser(name, allow_abbrev=False)
        own.set_defaults(source=[])
        if name != "split-learning":  # Its data come with scikit-learn.
            own.add_argument("source", nargs=1, metavar="DOWNLOADED_DATA", help="see the README")
        own.add_argument("--out", type=Path, help=f"by default, out/{name}")
        own.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given, more = parser.parse_known_args()
    more += [f"--set={setting}" for setting in given.set]
    example, out = EXAMPLES / given.name, given.out or Path("out", given.name)
    results = out / "results"

    call("python", example / "prepare.py", *given.source, out)
    options = "--sites", out / "sites", "--out", results, *OPTIONS.get(given.name, []), *more
    # A job that needs downloaded files is written beside them.
    job = out / "job/job.toml" if given.name in PRETRAINED else example / "job.toml"
    call("blindsum", "simulate", job, *options)
    if given.name in PRETRAINED:
        score_task(job, results, [*out.glob("validation.*"), *out.glob("test.*")])
    elif (out / "test.csv").exists():
        call("blindsum", "evaluate", results, out / "test.csv")
    elif (example / "score.py").exists():
        call("python", example / "score.py", results / "model/model.pt", out / "all/data.yaml")
    elif tests := sorted(out.glob("test/*")) or sorted(out.glob("test.*")):
        score_task(job, results, tests)


if __name__ == "__main__":
    main()
