"""Generators that a dataset, a transform or a task keeps for itself."""

import numpy as np
import pytest

from support.rig import PLAIN, RECORD

COUNT = 8
# Each example's gradient is its own draw, at its own place.
TASK = """
import functools, random
import numpy as np

SHARED = np.random.default_rng(0)

class Shift:
    R = np.random.RandomState()
    def __call__(self): return self.R.rand()

class Slotted:
    __slots__ = ("rng",)
    def __init__(self): self.rng = random.Random(0)
    def __call__(self): return self.rng.random()

class Late:
    def __call__(self):
        if not hasattr(self, "rng"):
            self.rng = np.random.default_rng(0)
        return self.rng.random()

def closure():
    generator = torch.Generator()
    return lambda: torch.rand((), generator=generator).item()

class Draws:
    def __init__(self, transforms): self.transforms = transforms
    def __len__(self): return 8
    def __getitem__(self, index):
        return torch.eye(8)[index].repeat(len(self.transforms)) * torch.tensor(
            [transform() for transform in self.transforms]
        ).repeat_interleave(8)

class T(Base):
    def transforms(self): return [{transforms}]
    def model(self): return nn.Linear(8 * len(self.transforms()), 1, bias=False)
    def data(self, path): return Draws(self.transforms())
    def loss(self, model, batch): return -model(batch)[:, 0]
"""
EVERY_KIND = TASK.replace(
    "{transforms}",
    "Shift(), Slotted(), closure(), lambda: SHARED.random(), random.random, "
    "functools.partial(np.random.RandomState(1).uniform, 0, 1), np.random.default_rng().random",
)


def draws(site, rounds=(1, 2)):
    return np.concatenate([site.train(round, clip=100) for round in rounds])


@pytest.mark.filterwarnings("ignore:This (DataLoader|process)")
def test_draws_differ_by_worker_and_round_and_follow_the_seed(rig):
    def drawn(workers, name="a"):
        settings = {"loader_workers": workers, "batch_size": 2, "algorithm": "fedsgd"}
        return draws(rig.site([], EVERY_KIND, PLAIN, name, **settings))

    first = drawn(2)
    assert len(set(first)) == len(first) == 2 * 7 * COUNT
    np.testing.assert_array_equal(drawn(2), first)
    np.testing.assert_array_equal(drawn(0), first)
    assert not set(drawn(0, "b")) & set(first)


def test_record_privacy_keeps_every_draw_secret(rig):
    body = EVERY_KIND.replace("closure(), ", "closure(), Late(), ")
    first, second = (draws(rig.site([], body, RECORD), (1, 1)) for _ in range(2))
    assert len({*first, *second}) >= 2 * len(first) - 1


@pytest.mark.parametrize("privacy", [PLAIN, RECORD])
def test_generators_with_one_seed_stay_in_step(rig, privacy):
    site = rig.site([], TASK.replace("{transforms}", "Slotted(), Slotted()"), privacy)
    image, mask = draws(site, [1]).reshape(2, COUNT)
    assert len(set(image)) == COUNT
    np.testing.assert_array_equal(image, mask)


@pytest.mark.parametrize(("privacy", "repeats"), [(PLAIN, True), (RECORD, False)])
def test_a_generator_of_the_task_itself(rig, privacy, repeats):
    body = """
    def __init__(self): self.generator = torch.Generator()
    def data(self, path): return torch.ones(1, 2)
    def loss(self, model, batch):
        return model(batch * torch.rand(2, generator=self.generator))[:, 0]
    """
    first, second = (draws(rig.site([], body, privacy)) for _ in range(2))
    assert len(set(first)) == 4
    assert np.array_equal(first, second) == repeats
