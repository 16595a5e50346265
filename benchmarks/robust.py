"""Each robust rule against each misbehaviour: Fashion-MNIST, 24 skewed sites, 2 of them bad."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fashion
from harness import JOBS, accuracy, header, module, row, scratch
from safetensors.torch import load_file

import blindsum
from blindsum.job.load import load_job
from blindsum.summary import MODEL_FILE, Summary

JOB = JOBS / "skewed" / "robust.toml"
SITES, BAD = 24, ("site0", "site1")
RULES = ("mean", "median", "trimmed_mean", "krum", "multi_krum", "foolsgold", "rffl")
KINDS = (None, "flip", "negate", "garbage", "noise", "zeros", "copy")
UNMASKED = {"aggregation.protocol": "none", "aggregation.group_size": 1}
PRIVATE = {"privacy.unit": "site", "privacy.clip": 0.5, "privacy.noise_multiplier": 0.02}


class Study:
    def __init__(self, source: Path, folder: Path) -> None:
        self._sites = fashion.skewed_sites(*fashion.files.read(source, "train"), SITES, folder)
        self._test = fashion.dataset(*fashion.files.read(source, "t10k"))
        self._task = module(JOB.parent / "task.py").Perceptron(**load_job(JOB).task.options)

    def run(
        self, rule: str, kind: str | None, more: Mapping[str, Any]
    ) -> tuple[float, Summary] | None:
        """The test accuracy and the summary, or None if training diverged."""
        settings = {"aggregation.rule": rule, **more}
        bad = dict.fromkeys(BAD, kind) if kind else {}
        with tempfile.TemporaryDirectory() as out:
            try:
                summary = blindsum.simulate(
                    JOB, self._sites, out, overrides=settings, quiet=True, misbehave=bad
                )
            except blindsum.BlindsumError:
                return None
            model = self._task.model()
            model.load_state_dict(load_file(Path(out, MODEL_FILE)))
        return accuracy(self._task, model, self._test), summary


def ranks(summary: Summary) -> str:
    order = sorted(summary.contributions, key=summary.contributions.__getitem__)
    return ", ".join(map(str, sorted(order.index(site) + 1 for site in BAD)))


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--row", type=int, action="append", help="only these, counted from 0")
    arguments = parser.parse_args()
    rows = [(f"{rule}, masked", rule, {}) for rule in RULES]
    rows += [(f"{rule}, unmasked", rule, UNMASKED) for rule in ("multi_krum", "foolsgold")]
    rows += [("multi_krum, masked, site DP", "multi_krum", PRIVATE)]
    with scratch() as folder:
        study = Study(arguments.data, folder)
        header("Rule", *(kind or "nobody" for kind in KINDS))
        for name, rule, more in map(rows.__getitem__, arguments.row or range(len(rows))):
            # With nobody misbehaving, suspension is on, to see whether it wrongs anyone.
            watch = {"aggregation.suspend_after": 10}
            runs = [study.run(rule, kind, more | ({} if kind else watch)) for kind in KINDS]
            cells = []
            for kind, run in zip(KINDS, runs, strict=True):
                said = run and (ranks(run[1]) if kind else f"{len(run[1].suspended)} suspended")
                cells.append(f"{100 * run[0]:.1f} ({said})" if run else "diverged")
            row(name, *cells)


if __name__ == "__main__":
    main()
