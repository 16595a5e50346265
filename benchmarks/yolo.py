"""YOLO26 on BCCD: three masked sites, against all images pooled and one site alone.

Every run passes over its own images equally often, and stock Ultralytics scores its checkpoint.
"""

import argparse
import time
from pathlib import Path

from harness import EXAMPLES, existing, header, module, row, scratch

import blindsum
from blindsum_common.job.load import parse_overrides

JOB = EXAMPLES / "bccd/job.toml"
# One site that keeps its optimiser's state, and whose update is taken whole: ordinary training.
ALONE = {
    "aggregation.protocol": "none",
    "aggregation.min_sites": 1,
    "privacy.clip": None,
    "training.server_optimizer": "sgd",
    "training.server_learning_rate": 1.0,
}


def main() -> None:
    runs = ["federated", "pooled", "site0", "site1", "site2"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=existing, help="BCCD, as examples/bccd/prepare.py takes it")
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs[:3])
    parser.add_argument("--splits", nargs="+", choices=["val", "test"], default=["test"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="keep each run's results here")
    arguments = parser.parse_args()

    example, score = module(JOB.parent / "prepare.py"), module(JOB.parent / "score.py").score
    header("Run", "Split", "mAP50", "mAP50-95", *example.CLASSES, "Processor seconds")
    with scratch() as folder:
        sites = example.prepare(arguments.source, folder)
        single = sites | {"pooled": folder / "all"}
        for run in arguments.runs:
            members, settings = (sites, {}) if run == "federated" else ({run: single[run]}, ALONE)
            settings = parse_overrides(arguments.set) | settings
            out, start = (arguments.out or folder / "results").absolute() / run, time.process_time()
            blindsum.simulate(JOB, members, out, overrides=settings, quiet=True)
            seconds = time.process_time() - start
            for split in arguments.splits:
                box = score(out / "model/model.pt", folder / "all/data.yaml", split)
                figures = (f"{value:.3f}" for value in (box.map50, box.map, *box.ap50))
                row(run, split, *figures, f"{seconds:.0f}")


if __name__ == "__main__":
    main()
