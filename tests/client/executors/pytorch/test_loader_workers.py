"""Loader workers that are not forked, and so get a copy of the dataset."""

import multiprocessing

import numpy as np
import pytest

from support.rig import SITE

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")

TASK = """
import os, random, threading
import numpy as np

SCALE, SHARED = 1, np.random.default_rng()

class Shift:
    R, offset = np.random.RandomState(), 0
    def __call__(self): return self.offset + self.R.rand()

class Draws:
    def __init__(self, log, *transforms): self.log, self.transforms = log, transforms
    def __len__(self): return 8
    def __getitem__(self, index):
        with open(self.log, "a") as log:
            print(os.getpid(), file=log)
        return torch.eye(8)[index] * SCALE * sum(draw() for draw in self.transforms)

class T(Base):
    def model(self): return nn.Linear(8, 1, bias=False)
    def loss(self, model, batch): return -model(batch)[:, 0]
    def data(self, path):
        global SCALE
        SCALE, Shift.offset, own = 3, 5, torch.Generator()
        class Local(Draws):
            pass
        data = Local(
            path.with_name("readers"), Shift(), random.random, np.random.rand,
            lambda: SHARED.random(), lambda: torch.rand((), generator=own).item(),
        )
        # More
        return data
"""


@pytest.fixture
def compare(rig):
    """Checks that workers change no result, and gives the number that read anything."""
    before = multiprocessing.get_start_method(allow_none=True)

    def compare(method, workers, more=""):
        multiprocessing.set_start_method(method, force=True)
        body, settings = TASK.replace("# More", more), {"batch_size": 2, "algorithm": "fedsgd"}
        alone, helped = (
            rig.site([], body, SITE, loader_workers=count, **settings) for count in (0, workers)
        )
        expected = alone.train(clip=100)
        assert len(set(expected[:8])) == 8
        np.testing.assert_array_equal(helped.train(clip=100), expected)
        assert not list(helped.setup.code.rglob("*.pyc"))
        return len(set((helped.setup.code / "readers").read_text().split())) - 1

    yield compare
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.slow
def test_a_copy_keeps_local_classes_and_global_generators(compare, caplog):
    assert compare("spawn", 2) == 2
    assert "without loader workers" not in caplog.text


@pytest.mark.slow
def test_a_fork_server_serves_too(compare, caplog):
    assert compare("forkserver", 1) == 1
    assert "without loader workers" not in caplog.text


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ("data.lock = threading.Lock()", "cannot pickle"),
        ("data.rows = np.memmap(path, mode='r')", "memory-mapped"),
        pytest.param(
            "data.transforms += (lambda pid=os.getpid(): pid == os.getpid(),)",
            "other values",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_cannot_be_copied_is_read_without_workers(compare, caplog, more, why):
    compare("spawn", 1, more)
    assert why in caplog.text
