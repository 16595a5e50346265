"""Tasks that cannot run, at the submitter and at a site; and how a bundle's code is loaded."""

import sys

import pytest
import safetensors.torch
import torch

from blindsum.models.initial import initial_model
from blindsum_client.executors.interface import WorkError
from blindsum_common.errors import InputError
from support.rig import PERSON, PLAIN, PRELUDE, RECORD, SITE, line

UNCOVERED = """
    def model(self):
        return nn.ModuleDict({
            "frozen": nn.BatchNorm2d(64).requires_grad_(False),
            "fine norm": nn.BatchNorm2d(64).eval(),
            "bare": nn.BatchNorm1d(6, affine=False, track_running_stats=False),
            "instance": nn.InstanceNorm2d(3, track_running_stats=True),
            "words": nn.Embedding(3, 2, max_norm=1),
            "pool": nn.MaxPool2d(2, 1, 1, 3),
            "fine pool": nn.MaxPool2d(3, 2, 1),
            "fine": nn.InstanceNorm2d(3),
        })
    def data(self, path) -> torch.utils.data.DataLoader: ...
    def train(self, model, batches, optimizer): ...
"""
MIXED = """
    def model(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1).bfloat16())
        model[1].weight = model[0].weight
        model[0].bias.requires_grad_(False)
        model.register_buffer("count", torch.tensor(7))
        model.register_buffer("fleeting", torch.ones(2), persistent=False)
        return model
"""


def refusal(rig, *args, **more):
    with pytest.raises(InputError) as caught:
        initial_model(*rig.job(*args, **more))
    return str(caught.value)


def failure(site):
    """What stops the site from starting, or else what its probe found, or what training raises."""
    try:
        if broken := site.start().prepared.broken:
            return broken.error()
        site.train()
    except WorkError as error:
        return error
    raise AssertionError("the site did not fail")


def test_all_that_privacy_cannot_cover_is_listed(rig):
    message = refusal(rig, UNCOVERED, RECORD)
    for words in (
        "frozen (BatchNorm2d)",
        "nn.GroupNorm(32, 64)",
        "bare (BatchNorm1d)",
        "track_running_stats=False",
        "max_norm=None",
        "pool (MaxPool2d)",
        "Task.train",
        "custom sampler",
    ):
        assert words in message
    assert "fine" not in message


@pytest.mark.parametrize(
    ("privacy", "role"), [(PLAIN, "buffer"), (SITE, "frozen"), (RECORD, "frozen")]
)
def test_roles(rig, privacy, role):
    job, folder = rig.job(MIXED, privacy, algorithm="fedavg", keep_local=["2.b*"])
    manifest, data = initial_model(job, folder)
    assert {info.name: (info.role, info.dtype, info.tied) for info in manifest.tensors} == {
        "count": (role, "int64", ()),
        "0.weight": ("weight", "float32", ("1.weight",)),
        "0.bias": ("frozen", "float32", ()),
        "1.bias": ("weight", "float32", ()),
        "2.weight": ("weight", "bfloat16", ()),
        "2.bias": ("local", "bfloat16", ()),
    }
    tensors = safetensors.torch.load(data)
    assert tensors.keys() == {info.name for info in manifest.tensors}
    assert initial_model(job, folder)[1] == data
    assert initial_model(job.model_copy(update={"seed": 1}), folder)[1] != data


def test_pretrained_weights_match_by_name(rig):
    job, folder = rig.job(MIXED, task={"weights": "start.safetensors"})

    def starting_from(tensors):
        safetensors.torch.save_file(tensors, folder / "start.safetensors")
        return safetensors.torch.load(initial_model(job, folder)[1])

    with pytest.raises(InputError, match="not a file"):
        initial_model(job, folder)
    found = starting_from({"1.weight": torch.eye(2), "2.bias": torch.ones(1)})
    assert torch.equal(found["0.weight"], torch.eye(2))
    assert (found["2.bias"].dtype, found["2.bias"].item()) == (torch.bfloat16, 1)
    for tensors, words in [
        ({"0.weights": torch.eye(2)}, r"lacks: 0\.weights.*has 0\.weight"),
        ({"0.weight": torch.eye(3)}, r"\[3, 3\].*\[2, 2\]"),
        ({"0.weight": torch.eye(2), "1.weight": -torch.eye(2)}, "tied"),
    ]:
        with pytest.raises(InputError, match=words):
            starting_from(tensors)
    (folder / "start.safetensors").write_bytes(b"a pickle")
    with pytest.raises(InputError, match="as safetensors"):
        initial_model(job, folder)


@pytest.mark.parametrize(
    ("body", "more", "words"),
    [
        ("def model(self): return 1 / 0", {}, "task.py, line {line}: ZeroDivisionError"),
        ("def model(self) return", {}, "task.py, line {line}: SyntaxError"),
        ("def model(self): sys.exit(2)", {}, "line {line}: SystemExit"),
        ("def model(self): return None", {}, "returned NoneType"),
        ("def model(self): return nn.ReLU()", {}, "no trainable weights"),
        ("def model(self): return nn.LazyLinear(2)", {}, "lazy layer"),
        ("", {"task": {"options": {"depth": 2}}}, "[task.options]"),
        ("", {"task": {"entry": "task.py:Rows"}}, "no subclass of blindsum.Task named Rows"),
        ("", {"files": {"random.py": ""}}, "'random' would hide"),
        ("", {"algorithm": "fedavg", "keep_local": ["weigth"]}, "Did you mean 'weight'"),
        ("", {"task": {"metrics": {"dice": {}}}, "validation": 0.2}, "dice"),
        ("", {"privacy": PERSON}, "persons method"),
    ],
)
def test_bad_code_gets_a_cause_and_no_traceback(rig, body, more, words):
    message = refusal(rig, body, **more)
    assert words.format(line=PRELUDE.count("\n") + 1) in message
    assert "Traceback" not in message


def test_a_file_left_out_of_the_bundle_is_missed_by_the_submitter(rig):
    job, folder = rig.job("import helper")
    (folder / "helper.py").write_text("")
    with pytest.raises(InputError, match=r'Add "helper\.py" to task\.files'):
        initial_model(job, folder)


def test_jobs_in_one_process_keep_their_own_modules(rig):
    body = """
    def __init__(self, offset): self.offset = offset
    def loss(self, model, batch):
        import helper
        from parts.gain import GAIN
        return -(helper.VALUE * GAIN + self.offset) * model(batch)[:, 0]
    """
    sites = [
        rig.site(
            [torch.ones(2)],
            body,
            files={"helper.py": f"VALUE = {value}", "parts/gain.py": f"GAIN = {value}"},
            task={"options": {"offset": 1}},
        )
        for value in (2, 3)
    ]
    assert [site.train()[0] for site in sites * 2] == [5, 10, 5, 10]
    assert not {"task", "helper", "parts"} & sys.modules.keys()


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("def model(self): return nn.Linear(3, 1, bias=False)", "model"),
        ("def train(self, model, batches, optimizer): ...", "model"),
        ("import a_package_that_this_site_lacks", "import"),
        ("def model(self): return torch.empty(2**60, dtype=torch.uint8)", "memory"),
        ("def model(self): sys.exit()", "task"),
    ],
)
def test_a_site_checks_the_task_before_opening_data(rig, body, kind):
    site = rig.plan(line(3), "", RECORD)
    (site.setup.code / "task.py").write_text(f"{PRELUDE}    {body}\n")
    site.setup.data.unlink()
    error = failure(site)
    assert error.kind == kind
    assert ("Traceback" in error.trace) == (kind != "model")


@pytest.mark.parametrize("privacy", [PLAIN, SITE, RECORD])
@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("def loss(self, model, batch): return batch[5]", "task", "IndexError"),
        ("def loss(self, model, batch): raise MemoryError", "memory", "all 20 examples"),
        ("def loss(self, model, b): return model(b[0]) * b[0]", "task", "one value for each"),
        ("def metrics(self, model, batch): return {}", "task", "does not return it"),
        ("def data(self, path): return open(path / 'absent')", "data", "absent"),
        ("def data(self, path): return torch.utils.data.DataLoader([1])", "task", "sampler"),
    ],
)
def test_a_broken_task_is_reported(rig, privacy, body, kind, words):
    metrics = {"metrics": {"dice": {}}} if "metrics" in body else {}
    error = failure(rig.plan(line(20), body, privacy, task=metrics, validation=0.2))
    assert error.kind == kind
    assert words in str(error)


def test_a_task_is_broken_only_if_every_example_fails(rig):
    site = rig.site(["unreadable"] * 15, "", RECORD)
    assert "failed on all 15" in site.prepared.broken.message
    assert not site.train().any()
    assert not rig.site(["unreadable"] * 99 + line(1), "", RECORD).prepared.broken


def test_an_averaged_loss_is_refused_only_for_a_pooled_gradient(rig):
    body = "def loss(self, model, batch): return super().loss(model, batch).mean()"
    assert 'reduction="none"' in str(failure(rig.plan(line(30), body)))
    averaged, plain = (
        rig.site(line(30), b, algorithm="fedavg", validation=0.5) for b in (body, "")
    )
    assert averaged.metrics() == pytest.approx(plain.metrics())


@pytest.mark.parametrize("persons", ["None", "[1]"])
def test_persons_must_cover_the_dataset(rig, persons):
    site = rig.plan(line(3), f"def persons(self, dataset, column): return {persons}", PERSON)
    assert failure(site).kind == "persons"


def test_a_folder_has_a_fingerprint(rig):
    site = rig.plan([], "def data(self, path): return []", SITE)
    folder = rig.folder()
    site.setup = site.setup.model_copy(update={"data": folder})
    empty = site.start().prepared.fingerprint
    assert site.start().prepared.fingerprint == empty
    (folder / "scan.png").write_text("new")
    assert site.start().prepared.fingerprint != empty
