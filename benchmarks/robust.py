"""Each robust rule against each misbehaviour: Fashion-MNIST, 24 skewed sites, 2 of them bad."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fashion
import torch
from harness import JOBS, accuracy, header, module, row, scratch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import blindsum
from blindsum.simulation.misbehaviour import KINDS, SYBIL_SOURCE, SYBIL_TARGET
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import MODEL_FILE, Summary

JOB = JOBS / "skewed" / "robust.toml"
SITES, BAD, MANY_SYBILS = 24, 2, 5
UNMASKED = {"aggregation.protocol": "none", "aggregation.group_size": 1}
PRIVATE = {"privacy.unit": "site", "privacy.clip": 0.5, "privacy.noise_multiplier": 0.02}
ROWS: list[tuple[str, str, Mapping[str, Any]]] = [
    ("mean", "masked", {}),
    ("median", "masked", {}),
    ("trimmed_mean", "masked", {}),
    ("krum", "masked", {}),
    ("multi_krum", "masked", {}),
    ("foolsgold", "masked", {}),
    ("rffl", "masked", {}),
    ("foolsgold", "unmasked", UNMASKED),
    ("multi_krum", "masked, site DP", PRIVATE),
]


class Study:
    def __init__(self, source: Path, folder: Path) -> None:
        self._sites = fashion.skewed_sites(*fashion.files.read(source, "train"), SITES, folder)
        # A sybil needs examples of the class that it aims at.
        self._bad = [
            site
            for site, path in self._sites.items()
            if (load_file(path)["labels"] == SYBIL_SOURCE).sum() >= 100
        ]
        self._test = fashion.dataset(*fashion.files.read(source, "t10k"))
        images, labels = self._test.tensors
        aimed_at = images[labels == SYBIL_SOURCE]
        # The accuracy on these is the sybils' success.
        self._aim = TensorDataset(aimed_at, torch.full([len(aimed_at)], SYBIL_TARGET))
        self._task = module(JOB.parent / "task.py").Perceptron(**load_job(JOB).task.options)

    def cell(self, settings: Mapping[str, Any], kind: str | None, count: int) -> str:
        """The test accuracy of one run, and what else there is to say of it."""
        bad = dict.fromkeys(self._bad[:count], kind) if kind else {}
        # With nobody misbehaving, suspension is on, to see whether it wrongs anyone.
        settings = settings if kind else {**settings, "aggregation.suspend_after": 10}
        with tempfile.TemporaryDirectory() as out:
            try:
                summary = blindsum.simulate(
                    JOB, self._sites, out, overrides=settings, quiet=True, misbehave=bad
                )
            except blindsum.BlindsumError as error:
                return str(error)
            model = self._task.model()
            model.load_state_dict(load_file(Path(out, MODEL_FILE)))
        notes = [ranks(summary, list(bad)) if kind else f"{len(summary.suspended)} suspended"]
        if kind in (None, "sybil"):
            notes.append(f"success {100 * accuracy(self._task, model, self._aim):.1f}")
        notes += filter(None, [summary.detail])
        return f"{100 * accuracy(self._task, model, self._test):.1f} ({'; '.join(notes)})"


def ranks(summary: Summary, bad: list[str]) -> str:
    order = sorted(summary.contributions, key=summary.contributions.__getitem__)
    return ", ".join(map(str, sorted(order.index(site) + 1 for site in bad)))


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--row", type=int, action="append", help="only these, counted from 0")
    arguments = parser.parse_args()
    with scratch() as folder:
        study = Study(arguments.data, folder)
        header("Rule", "nobody", *KINDS, f"{MANY_SYBILS} sybils")
        for rule, how, more in map(ROWS.__getitem__, arguments.row or range(len(ROWS))):
            settings = {"aggregation.rule": rule, **more}
            cells = [study.cell(settings, kind, BAD) for kind in (None, *KINDS)]
            # The other rules promise nothing beyond `tolerate`.
            many = rule in ("mean", "foolsgold")
            cells.append(study.cell(settings, "sybil", MANY_SYBILS) if many else "")
            row(f"`{rule}`, {how}", *cells)


if __name__ == "__main__":
    main()
