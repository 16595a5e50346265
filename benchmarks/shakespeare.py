"""Next-word prediction with a device for each speaker, with and without site-level privacy."""

import argparse
from pathlib import Path
from statistics import mean

from harness import EXAMPLES, accuracy, existing, header, module, read_run, row, scratch

import blindsum

EXAMPLE = EXAMPLES / "shakespeare"
files = module(EXAMPLE / "prepare.py")
TASK = module(EXAMPLE / "task.py").NextWord()
DROPOUT = 0.1


def compare(source: Path, folder: Path, epsilons: list[float], seeds: int) -> None:
    sites = files.prepare(source, folder)
    test = TASK.data(folder / "test.safetensors")
    words = test.tensors[1]
    unknown = (words == files.UNKNOWN).double().mean()
    print(f"{len(sites)} devices; {len(words):,} test words, of which {unknown:.1%} are unknown")
    header("Predictor", "Epsilon spent", "Rounds", "Test top-1 accuracy", "Lowest", "Highest")
    # The vocabulary is in order of frequency among the public speakers.
    row("The most common word", "", "", f"{(words == 0).double().mean():.2%}", "", "")
    cases = {f"Site-level DP at {each:g}": {"privacy.epsilon": each} for each in epsilons}
    for name, overrides in (cases | {"No DP": {"privacy.unit": "none"}}).items():
        runs = []
        for seed in range(seeds):
            with scratch() as out:
                summary = blindsum.simulate(
                    EXAMPLE / "job.toml",
                    sites,
                    out,
                    overrides=overrides | {"seed": seed},
                    dropout=DROPOUT,
                    quiet=True,
                )
                runs.append(read_run(summary, out))
        scores = [accuracy(TASK, run.model(TASK), test) for run in runs]
        spent = [run.summary.epsilon for run in runs if run.summary.epsilon is not None]
        row(
            name,
            f"{max(spent):.1f}" if spent else "",
            min(run.summary.rounds for run in runs),
            *(f"{figure:.2%}" for figure in (mean(scores), min(scores), max(scores))),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=existing, help="the text file; see examples/README.md")
    parser.add_argument("--epsilon", type=float, nargs="*", default=[3.0, 8.0])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with scratch() as data:
        compare(arguments.data, data, arguments.epsilon, arguments.seeds)
