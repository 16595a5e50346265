"""Whole yolo jobs, from the analyst's checkpoint to the one that stock Ultralytics loads."""

import contextlib
import fractions
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch.utils.data import default_collate

import blindsum
from blindsum.jobs.submission import Submission
from blindsum.simulation.federation import SimulatedFederation
from blindsum.site.checking import _check_job
from blindsum_client.executors.pytorch.yolo.images import network_input
from blindsum_client.executors.pytorch.yolo.library import ultralytics
from blindsum_client.executors.pytorch.yolo.network import class_outputs
from blindsum_client.executors.pytorch.yolo.task import Detection
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.algorithms.training import algorithm
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import MODEL_FILE
from blindsum_common.tasks.yolo import YoloTask
from support.drawn import CLASSES, draw_site, needs_ultralytics, three_sites, write_job

pytestmark = needs_ultralytics
SPEC = YoloTask(kind="yolo", classes=CLASSES, image_size=64)
MARKER = 0.40625  # Exact in half precision.


def copied(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def forms(tensors):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """An 80-class checkpoint from Ultralytics' own trainer, in which red is 7 and blue is 2."""
    folder = tmp_path_factory.mktemp("pretrained")
    names = [{0: "green", 2: "blue", 7: "red"}.get(n, f"thing {n}") for n in range(80)]
    draw_site(folder)
    for labels in (folder / "labels/train").iterdir():
        kind, box = labels.read_text().split(" ", 1)
        labels.write_text(f"{names.index(CLASSES[int(kind)])} {box}")
    names[0] = "lime"
    described = {"train": "images/train", "val": "images/train", "names": names}
    (folder / "data.yaml").write_text(json.dumps(described))
    (ultralytics("utils").USER_CONFIG_DIR / "Arial.ttf").touch()  # Or it would be downloaded.
    settings = {"epochs": 2, "imgsz": 64, "batch": 4, "nbs": 4, "amp": False, "plots": False}
    model = ultralytics("models").YOLO("yolo26n.yaml")
    model.train(data=folder / "data.yaml", project=folder, device="cpu", workers=0, **settings)
    saved = torch.load(model.trainer.last, weights_only=False)
    saved["model"].state_dict()["model.0.conv.weight"][0, 0, 0, 0] = MARKER
    torch.save(saved, folder / "given.pt")
    return folder / "given.pt"


def test_eighty_classes_become_three_once_and_by_name(tmp_path, pretrained):
    job = load_job(write_job(tmp_path), {"task.weights": str(pretrained)})
    first = safetensors.torch.load(Submission.build(job, tmp_path).weights)
    source = torch.load(pretrained, weights_only=False)["model"].float()
    outputs = class_outputs(source)
    assert len(outputs) == 12
    assert first.keys() == source.state_dict().keys()
    for name, given in source.state_dict().items():
        if name in outputs:
            assert len(first[name]) == 3
            assert torch.equal(first[name][[0, 2]], given[[7, 2]])
            assert not any(torch.equal(first[name][1], row) for row in given)
        else:
            assert torch.equal(first[name], given)


def test_every_round_starts_from_the_global_model_and_no_tensor_changes_form(
    tmp_path, pretrained, monkeypatch
):
    job, starts, totals = write_job(tmp_path), [], []
    train, update = Detection.train, algorithm.server_update

    def watched_train(self, model, batches, optimizer):
        starts.append(copied(model))
        train(self, model, batches, optimizer)
        # Predicting between rounds must leave the model fit to train.
        model.eval()
        with torch.no_grad():
            self.metrics(model, next(iter(batches)))

    def watched_update(*arguments):
        after = update(*arguments)
        totals.append({info.name: torch.tensor(it) for info, it in after.model.tensors()})
        return after

    monkeypatch.setattr(Detection, "train", watched_train)
    monkeypatch.setattr(algorithm, "server_update", watched_update)
    sites = {name: draw_site(tmp_path / name, count=16) for name in "ab"}
    sites["c"] = draw_site(tmp_path / "c", ["blue", "red"], count=16)
    settings = {"task.weights": str(pretrained), "training.rounds": 3, "training.local_steps": 1}
    settings |= {"training.validation": 0.3, "training.select": "f1", "privacy.clip": 0.5}
    summary = blindsum.simulate(job, sites, tmp_path / "out", overrides=settings, quiet=True)

    assert (summary.protocol, summary.sites) == ("masking", ["a", "b", "c"])
    assert summary.metrics["loss"] > 0
    assert 0 <= summary.metrics["f1"] <= 1
    first = safetensors.torch.load(Submission.build(load_job(job, settings), tmp_path).weights)
    assert first["model.0.conv.weight"][0, 0, 0, 0] == MARKER
    assert len(starts) == 3 + 9  # Each site first tries the task once.
    for step, start in enumerate(starts[3:]):
        expected = [first, *totals][step // 3]
        assert forms(start) == forms(first)
        for name, tensor in start.items():
            wanted = expected[name] if tensor.is_floating_point() else expected[name].round()
            assert torch.equal(tensor, wanted.to(tensor.dtype)), name
    for line in (tmp_path / "out/rounds.jsonl").read_text().splitlines():
        assert 0 < json.loads(line)["step"] <= 0.5001

    last = safetensors.torch.load_file(tmp_path / "out" / MODEL_FILE)
    stock = ultralytics("models").YOLO(tmp_path / "out/model/model.pt")
    assert forms(last) == forms(first)
    assert all(torch.equal(it, last[name]) for name, it in stock.model.state_dict().items())
    (found,) = stock.predict(sites["a"] / "images/train/0.png", conf=1e-9)
    assert list(found.names.values()) == CLASSES
    assert len(found.boxes)
    assert (tmp_path / "out/model/best.pt").exists()
    assert str(tmp_path).encode() not in (tmp_path / "out/model/model.pt").read_bytes()

    # The result can start another job.
    again = load_job(job, {"task.weights": "out/model/model.pt"})
    resumed = safetensors.torch.load(Submission.build(again, tmp_path).weights)
    assert all(torch.equal(it, last[name]) for name, it in resumed.items())


def test_the_loss_is_ultralytics_own_on_its_own_reading_of_the_folder(tmp_path):
    task = Detection(SPEC, {})
    model, batch = task.model().eval(), default_collate([task.data(draw_site(tmp_path))[1]])
    theirs = ultralytics("data.dataset").YOLODataset(
        str(tmp_path / "images/train"), data={"names": model.names}, imgsz=64, augment=False
    )
    stock = theirs.collate_fn([theirs[1]])
    # It pads above and below, where Blindsum pads below.
    stock["img"] = network_input(batch)
    stock["bboxes"][:, 1] -= 8 / 64
    assert task.loss(model, batch).item() == pytest.approx(model.loss(stock)[0].sum().item())


def test_a_site_teaches_nothing_about_a_class_that_it_does_not_label(tmp_path):
    task = Detection(SPEC, {})
    model, images = task.model(), task.data(draw_site(tmp_path, ["blue", "red"]))
    task.train(
        model, [default_collate([images[0], images[1]])], torch.optim.SGD(model.parameters())
    )
    for name in class_outputs(model):
        moved = model.get_parameter(name).grad.reshape(3, -1).abs().sum(1) > 0
        assert moved.tolist() == [True, False, True]


def test_a_site_with_other_classes_refuses_and_does_not_say_which(tmp_path):
    sites = three_sites(tmp_path)
    (sites["c"] / "data.yaml").write_text("names: [red, sarcoma]")
    with pytest.raises(BlindsumError, match="dataset cannot be read") as refused:
        blindsum.simulate(write_job(tmp_path), sites, tmp_path / "out", quiet=True)
    assert "sarcoma" not in str(refused.value)


def test_a_site_can_check_a_job_without_the_analysts_checkpoint(tmp_path, capsys):
    job = write_job(tmp_path)
    (root := tmp_path / "members").mkdir()
    site = SimulatedFederation(root, load_job(job), tmp_path, three_sites(tmp_path)).sites["a"]
    with contextlib.closing(Ledger(site.ledger)) as ledger:
        budget = ledger.budget("boxes")
    assert _check_job(site, budget, load_job(job, {"task.weights": "elsewhere.pt"}), tmp_path)
    assert "4 records to train on" in capsys.readouterr().out


def test_weights_that_do_not_fit_are_refused(tmp_path, pretrained):
    (tmp_path / "damaged.pt").write_bytes(pretrained.read_bytes()[:1000])
    torch.save({"model": fractions.Fraction(1, 3)}, tmp_path / "foreign.pt")
    for settings, words in [
        ({"task.weights": "yolo26n.pt"}, "Nothing is downloaded"),
        ({"task.weights": "damaged.pt"}, "Cannot read"),
        ({"task.weights": "foreign.pt"}, "Cannot read.*Weights only"),
        ({"task.weights": str(pretrained), "task.model": "yolo26s"}, "not an unfused yolo26s"),
    ]:
        with pytest.raises(InputError, match=words):
            Submission.build(load_job(write_job(tmp_path), settings), tmp_path)


GUARDED = """
import json, socket, sys

tried = []
REFUSED = (
    "socket.getaddrinfo", "socket.gethostby", "socket.getnameinfo", "socket.connect",
    "socket.send", "urllib.Request", "os.system",
)

def guard(event, arguments):
    fetches = event == "subprocess.Popen" and any(
        word in map(str, arguments[1]) or f"{word} " in str(arguments[1])
        for word in ("curl", "pip", "uv")
    )
    if fetches or event.startswith(REFUSED):
        tried.append(event)
        raise OSError("refused by the test")

sys.addaudithook(guard)
try:
    socket.getaddrinfo("localhost", 0)
except OSError:
    pass

import blindsum
job, sites, out, settings = json.loads(sys.argv[1])
summary = blindsum.simulate(job, sites, out, overrides=settings, quiet=True)
print(json.dumps([tried, summary.rounds, summary.epsilon]))
"""


def test_a_job_with_site_privacy_makes_no_look_up_or_connection(tmp_path, pretrained):
    (home := tmp_path / "home").mkdir()
    environment = {key: it for key, it in os.environ.items() if not key.startswith("YOLO_")}
    environment |= {"YOLO_CONFIG_DIR": str(home)}
    settings = {"task.weights": str(pretrained), "privacy.unit": "site", "training.validation": 0.3}
    given = [write_job(tmp_path), three_sites(tmp_path), tmp_path / "out", settings]
    command = [sys.executable, "-c", GUARDED, json.dumps(given, default=str)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tried, rounds, epsilon = json.loads(done.stdout)
    assert tried == ["socket.getaddrinfo"]  # The script's own, which shows that the guard works.
    assert rounds == 1
    assert 0 < epsilon <= 3
    assert not list(home.iterdir())
