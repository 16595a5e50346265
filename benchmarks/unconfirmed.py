"""What it costs the stroke example at epsilon 1 if its sites have not confirmed each other."""

import argparse
import contextlib
import io
import statistics
from unittest import mock

from harness import EXAMPLES, existing, header, module, row, scratch

import blindsum
from blindsum.models.scoring import evaluate
from blindsum.simulation import federation

EXAMPLE = EXAMPLES / "stroke"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=existing, help="the folder of IST_corrected.csv")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    cases = {
        "Confirmed": contextlib.nullcontext(),
        "Unconfirmed": mock.patch.object(federation, "save_pins"),
    }
    header("Sites", "Noise in a total", "Mean test AUC", "Lowest", "Highest")
    with scratch() as folder:
        with contextlib.redirect_stdout(io.StringIO()):
            module(EXAMPLE / "prepare.py").prepare(arguments.source, folder)
        given = EXAMPLE / "job.toml", folder / "sites", folder / "results"
        for name, pinning in cases.items():
            scores = []
            for _ in range(arguments.runs):
                with pinning:
                    summary = blindsum.simulate(
                        *given, overrides={"privacy.epsilon": 1}, quiet=True
                    )
                scores.append(evaluate(folder / "results", folder / "test.csv").metrics["auc"])
            figures = (f"{pick(scores):.3f}" for pick in (statistics.mean, min, max))
            row(name, f"{summary.noise_sharing.extra_noise:.2f}", *figures)


if __name__ == "__main__":
    main()
