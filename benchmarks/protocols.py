"""Time and traffic of the four protocols, on the stroke example."""

import argparse
import contextlib
import io
import statistics
from pathlib import Path

from harness import EXAMPLES, existing, header, module, row, scratch

import blindsum
from blindsum.models.scoring import evaluate
from blindsum_common.results.summary import ROUNDS_FILE, RoundRecord

PROTOCOLS = ("masking", "sharing", "homomorphic", "none")
WIDE = {"task.model": "mlp", "task.hidden": [300, 300], "training.rounds": 6}


def typical_round(results: Path) -> tuple[str, ...]:
    lines = (results / ROUNDS_FILE).read_text(encoding="utf-8").splitlines()
    rounds = [*map(RoundRecord.model_validate_json, lines)]
    seconds = statistics.median(it.seconds for it in rounds)
    up = statistics.median(it.bytes_up / it.sites for it in rounds)
    down = statistics.median(it.bytes_down / it.sites for it in rounds)
    return f"{seconds:.2g}", f"{up / 1e3:,.1f}", f"{down / 1e3:,.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=existing, help="the folder of IST_corrected.csv")
    parser.add_argument("--rounds", type=int, default=50)
    arguments = parser.parse_args()
    with scratch() as folder:
        with contextlib.redirect_stdout(io.StringIO()):
            module(EXAMPLES / "stroke" / "prepare.py").prepare(arguments.source, folder)
        sites = {path.stem: path for path in (folder / "sites").iterdir()}
        job, out = EXAMPLES / "stroke" / "job.toml", folder / "results"
        header("Model", "Protocol", "Seconds a round", "kB up", "kB down", "Test AUC")
        for name, more in {"linear": {"training.rounds": arguments.rounds}, "wide": WIDE}.items():
            for protocol in PROTOCOLS:
                settings = more | {"aggregation.protocol": protocol}
                # The wide model is for its traffic, which is the same in one process.
                engine = "processes" if name == "linear" else "inline"
                blindsum.simulate(job, sites, out, overrides=settings, engine=engine, quiet=True)
                auc = evaluate(out, folder / "test.csv").metrics["auc"]
                row(name, protocol, *typical_round(out), f"{auc:.3f}" if name == "linear" else "")


if __name__ == "__main__":
    main()
