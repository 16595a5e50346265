"""Losses and metrics that look at the rest of their batch, which record privacy cannot serve."""

import pytest
import torch

from blindsum.models.initial import initial_model
from blindsum_common.errors import InputError
from support.rig import PERSON, PLAIN, RECORD, SITE

TASK = """
import numpy as np

class T(Base):
    rng = np.random.default_rng()
    def model(self):
        last = nn.Linear(8, 4)
        nn.init.zeros_(last.weight)
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(), last)
    def persons(self, dataset, column): return range(len(dataset))
    def loss(self, model, batch):
        x, y, t = batch
        out = model(x)
        each = F.cross_entropy(out, y, reduction="none")
        return {loss}
"""
# No form can be guessed for a model that has no forward method.
OPAQUE = TASK.replace("return nn.Sequential(", "return nn.ModuleList([nn.Sequential(")
OPAQUE = OPAQUE.replace("last)\n", "last)])\n").replace("model(x)", "model[0](x)")
COX = "y * (((t[None] >= t[:, None]).float() @ out[:, 0].exp()).log() - out[:, 0])"
MIXING = {
    "cox": COX,
    "contrastive": "F.cross_entropy(out @ out.T, torch.arange(len(x)), reduction='none')",
    "triplet": "(torch.cdist(out, out) * (y[:, None] == y)).amax(1)",
    "ranking": "(F.softplus(out[:, :1] - out[:, 0]) * (t[:, None] > t)).mean()",
    "class weights": "F.cross_entropy(out, y, weight=torch.tensor([1.0, 1.0, 1.0, 2.0]))",
    "example weights": "each * t / t.sum()",
    "centred targets": "(out[:, 0] - (t - t.mean())).square()",
    "count of labels": "F.cross_entropy(out, y, ignore_index=3)",
    "count by a mask": "(each * t * (y != 3)).sum() / (y != 3).sum()",
    "size of the batch": "each / len(x)",
    "dice": "1 - 2 * (out[:, 0].sigmoid() * y).sum() / (out[:, 0].sigmoid().sum() + y.sum() + 1)",
    "mixup": "F.cross_entropy(model(x + x[torch.randperm(len(x))]), y, reduction='none')",
}
ORDINARY = {
    "mean": "F.cross_entropy(out, y)",
    "sum": "(t * each).sum()",
    "weights": "t * F.cross_entropy(out, y, weight=torch.arange(4.0), reduction='none')",
    "penalty": "each.mean() + sum(p.square().sum() for p in model.parameters())",
    "noise": "(model(x + torch.randn_like(x))[:, 0] - t).square().mean()",
    "flip": "F.cross_entropy(model(-x if np.random.rand() < 0.5 else x), y, reduction='none')",
    "own generator": "each * torch.tensor(self.rng.random(len(x)))",
    "new generator": "each * int(np.random.default_rng().integers(1, 3))",
    "draws by the data": "each + 0 * torch.rand(int(y.sum())).sum() + torch.rand(len(x))",
    "cancelling means": "(out[:, 0] + 300).mean() - (out[:, 1] + 300).mean()",
    "narrow mean": "each.bfloat16().mean().float()",
}


def rows(count, labels=(0, 1, 2, 3)):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(3, generator=generator), labels[n % len(labels)], torch.tensor(1.0 + n))
        for n in range(count)
    ]


def refusal(rig, body, privacy=RECORD, **more):
    with pytest.raises(InputError) as caught:
        initial_model(*rig.job(body, privacy, **more))
    return str(caught.value)


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_is_refused_from_its_code_alone(rig, name):
    message = refusal(rig, TASK.format(loss=MIXING[name]))
    assert "Task.loss depends on the other examples" in message
    assert 'reduction="none"' in message


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_loss_passes_every_check(rig, name):
    site = rig.site(rows(24), TASK.format(loss=ORDINARY[name]), RECORD)
    assert site.prepared.broken is None


def test_only_record_and_person_privacy_refuse(rig):
    assert "other examples" in refusal(rig, TASK.format(loss=COX), PERSON)
    for privacy in (SITE, PLAIN):
        assert rig.site(rows(24, (0, 1)), TASK.format(loss=COX), privacy).train().any()


@pytest.mark.parametrize(
    ("model", "loss", "refused"),
    [
        ("nn.Conv2d(1, 1, 3, padding=1)", "1 - (p * y).sum() / (p + y).sum()", True),
        ("nn.Conv2d(1, 1, 3, padding=1)", "1 - (p * y).sum((1, 2, 3)) / 9", False),
        ("nn.Embedding(9, 9)", "F.cross_entropy(p.mT, y, ignore_index=8)", True),
        ("nn.Embedding(9, 9)", "F.cross_entropy(p.mT, y)", False),
        ("nn.Embedding(9, 9)", "(p[..., 0] * (y != 8)).sum(1) / (y != 8).sum(1)", False),
    ],
)
def test_images_and_tokens_under_keys(rig, model, loss, refused):
    body = f"""
    def model(self): return {model}
    def loss(self, model, batch):
        p, y = model(batch["input"]).sigmoid(), batch["target"]
        return {loss}
    """
    if refused:
        assert "other examples" in refusal(rig, body)
    else:
        assert initial_model(*rig.job(body, RECORD))[0].weight_count


def test_a_metric_that_mixes_is_named(rig):
    body = (
        TASK.format(loss="each")
        + """
    def metrics(self, model, batch):
        right = (model(batch[0]).argmax(1) == batch[1]).float()
        return {"accuracy": right.mean(), "share": batch[2] / batch[2].max()}
"""
    )
    message = refusal(rig, body, task={"metrics": {"accuracy": {}, "share": {}}}, validation=0.2)
    assert "The metric 'share' depends" in message
    assert "accuracy" not in message


def test_a_made_up_example_takes_the_place_of_guessing(rig):
    given = "    def made_up_example(self): return torch.zeros({}), 0, torch.zeros(())\n"
    message = refusal(rig, OPAQUE.format(loss=COX) + given.format(3))
    assert "other examples" in message
    assert "guessed" not in message
    assert "Task.made_up_example" in refusal(rig, OPAQUE.format(loss="each") + given.format(5))


def test_a_site_finds_it_from_the_form_whatever_the_values_or_any_one_row(rig):
    blank = [(torch.zeros(3), 0, torch.zeros(()))] * 4
    for odd in ([], ["unreadable"], [(torch.zeros(7), 0, torch.zeros(()))]):
        broken = rig.site(blank + odd, OPAQUE.format(loss=COX), RECORD).prepared.broken
        assert (broken.kind, "other examples" in broken.message) == ("batch", True)


def test_one_row_of_a_form_that_mixes_does_not_bring_a_refusal(rig):
    body = OPAQUE.format(loss="each if t.dim() == 1 else each / each.sum()")
    odd = (torch.zeros(3), 0, torch.zeros(2))
    assert rig.site([*rows(4), odd], body, RECORD).prepared.broken is None
    assert rig.site([odd] * 4, body, RECORD).prepared.broken.kind == "batch"


def test_what_only_the_rows_show_is_of_a_kind_of_its_own(rig):
    body = TASK.format(loss="F.cross_entropy(out, y)")
    broken = rig.site(rows(60, (0, 1, -100)), body, RECORD).prepared.broken
    assert (broken.kind, "other examples" in broken.message) == ("rows", True)
