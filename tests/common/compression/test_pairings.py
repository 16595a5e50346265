import itertools
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from blindsum.jobs.submission import Submission
from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import MODEL_FILE, SOFT_LABELS_FILE
from support import pairings
from support.in_memory_sum import make_job, make_study
from support.in_process import Federation
from support.studies import CLASSIFIER_TASK, classifier_study, table_study
from support.sweeps import slow_except

CELLS = list(itertools.product(pairings.ROWS, pairings.METHODS))
QUICK_CELLS = [("A table's MLP", "submodel"), ("Masks, no DP", "distill"), ("Unmasked", "sign")]


def test_the_manual_has_the_table_that_the_code_gives():
    assert (
        pairings.table() in (Path(__file__).parents[3] / "docs/how-to/compression.md").read_text()
    )


@pytest.mark.parametrize(
    ("row", "method"), slow_except((c for c in CELLS if not pairings.refusal(*c)), *QUICK_CELLS)
)
def test_every_allowed_pairing_trains(tmp_path, row, method):
    overrides = pairings.overrides(row, method) | {"training.rounds": 3, "training.validation": 0}
    overrides |= {"compression.student_epochs": 1, "compression.rank": 2}
    names = "abcdefghi" if row == "A robust rule, masked" else "abc"
    study = table_study if overrides.pop("task", None) else classifier_study
    model = {"task.model": "mlp"} if study is table_study else {}
    federation = Federation(*study(tmp_path, names), overrides | model)
    summary = federation.run()
    assert (summary.state, summary.sites) == ("finished", list(names))
    # Under DP a total that wraps is repeated at the cost of the last round.
    assert summary.rounds == 3 or "wrapped" in federation.log("coordinator")
    assert not any(line["skipped"] or line["dropped"] for line in federation.rounds)
    first = safetensors.numpy.load(federation.simulated.submission.weights)
    last = safetensors.numpy.load(
        federation.files[SOFT_LABELS_FILE if method == "distill" else MODEL_FILE]
    )
    assert all(np.isfinite(tensor).all() for tensor in last.values())
    assert any(not np.array_equal(first[name], last[name]) for name in first)


@pytest.mark.parametrize(("row", "method"), [c for c in CELLS if pairings.refusal(*c)])
def test_every_refusal_names_a_setting_that_works(row, method):
    message = pairings.refusal(row, method)
    assert " = " in message or "Remove" in message


@pytest.mark.parametrize(
    ("sites", "privacy", "least"), [(3, "none", 3), (10, "none", 4), (10, "record", 7)]
)
def test_the_least_bits_follow_from_the_sites_and_the_noise(sites, privacy, least):
    def job(bits):
        names = [f"s{n}" for n in range(sites)]
        return make_job(sites=names, privacy={"unit": privacy}, compression={"bits": bits})

    assert compressor_for(job(least)).rotates
    with pytest.raises(ValueError, match=f"Set compression.bits = {least}"):
        job(least - 1)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"compression": {"method": "lowrank"}}, '"topk"'),
        ({"compression": {"method": "submodel"}}, '"topk"'),
        (
            {"compression": {"method": "sign"}, "privacy": {"unit": "site", "noise_mode": "full"}},
            '"quantize"',
        ),
    ],
)
def test_a_model_that_does_not_suit_the_method_is_refused(settings, remedy):
    with pytest.raises(InputError, match=remedy):
        make_study(buffers=2 * ("privacy" in settings), **settings)


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        ("self.c(self.b(h := self.a(x)) + h)", "joins branches"),
        ("self.c(self.b(self.a(x).view(-1, 96)))", "depends on a layer's width"),
        ("self.c(self.b(self.b(self.a(x))))", "once each"),
        ("self.c(self.b(self.a(x))) if x.sum() > 0 else x", "cannot be traced"),
    ],
)
def test_submodel_refuses_what_is_not_a_plain_chain(tmp_path, forward, why):
    code = CLASSIFIER_TASK.replace("return nn.Sequential", "return Net() or nn.Sequential") + (
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.a, self.b, self.c = nn.Linear(24, 96), nn.Linear(96, 96), nn.Linear(96, 3)\n"
        f"    def forward(self, x):\n        return {forward}\n"
    )
    job, _ = classifier_study(tmp_path, code=code)
    with pytest.raises(InputError, match=f"{why}.*topk"):
        Submission.build(load_job(job, {"compression.method": "submodel"}), tmp_path)


@pytest.mark.parametrize(
    ("tensors", "why"),
    [
        (None, "Cannot read compression.public"),
        ({"a": np.ones((4, 24), "f4"), "b": np.ones(4)}, "should hold one"),
        ({"inputs": np.full((4, 24), np.nan, "f4")}, "all finite"),
        ({"inputs": np.ones((4, 5), "f4")}, "The model fails on"),
    ],
)
def test_a_bad_public_set_is_explained(tmp_path, tensors, why):
    job, _ = classifier_study(tmp_path)
    (tmp_path / "public").write_bytes(safetensors.numpy.save(tensors) if tensors else b"a,b\n")
    settings = {"compression.method": "distill", "compression.public": "public"}
    with pytest.raises(InputError, match=why):
        Submission.build(load_job(job, settings), tmp_path)
