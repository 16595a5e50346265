"""Real ranks on gloo. Starting one takes seconds, so each group answers several questions."""

import asyncio
import contextlib
import os
import sys

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from blindsum_client.executors.interface import LocalNoise, Request, WorkError
from blindsum_client.policy.ranks import Ranks
from blindsum_client.policy.rules import DEFAULT_POLICY, load_policy
from blindsum_client.worker.process import ProcessWorker
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.errors import InputError
from support.rig import PERSON, PLAIN, RECORD, SITE, as_bytes, line

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

TWO = Ranks(local=2)
RANK = [sys.executable, "-m", "blindsum_client.ranks"]
# A frozen layer and an unused one. Files beside the data make the second rank misbehave.
NETWORK = """
    def model(self):
        layers = nn.Linear(2, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 1)
        model = nn.Sequential(*layers)
        model.unused = nn.Parameter(torch.ones(3))
        return model
    def data(self, path):
        self.folder = path.parent
        return super().data(path)
    def loss(self, model, batch):
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            if (self.folder / "raise").exists():
                raise ValueError("only here")
            if (self.folder / "die").exists():
                import os
                os._exit(9)
        return super().loss(model, batch)
    def optimizer(self, parameters, learning_rate):
        return torch.optim.AdamW(parameters, learning_rate)
"""
# Example k moves only weight k, so a sum shows how often each was counted.
INDICATORS = """
    def model(self):
        return nn.Linear(4000, 1, bias=False)
    def loss(self, model, batch):
        return -100 * model.weight[0, batch]
    def persons(self, dataset, column):
        return [row // 4 for row in dataset]
"""


@pytest.fixture
def shared(monkeypatch):
    """Starts a planned site with this process as its rank 0."""
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, "lo")
    before = set(psutil.Process().children(recursive=True))
    with contextlib.ExitStack() as stack:

        def start(site, ranks=TWO):
            site.setup = site.setup.model_copy(update={"ranks": ranks})
            if team := site.start().executor.team:
                stack.callback(team.close)
            return site

        yield start
    assert set(psutil.Process().children(recursive=True)) <= before


def pair(rig, shared, *args, ranks=TWO, **more):
    """The same site on one rank and on two, sent weights that differ from a fresh model's."""
    one, two = (rig.plan(*args, **more) for _ in range(2))
    one.tensors = two.tensors = {name: tensor + 0.25 for name, tensor in one.tensors.items()}
    shared(two, ranks)
    assert two.prepared.report[-1] == "2 ranks share the training"
    return one.start(), two


@pytest.mark.slow
def test_local_steps_equal_one_ranks_and_outlast_a_ranks_error(rig, shared):
    steps = {"algorithm": "fedprox", "mu": 0.5, "batch_size": 5, "local_epochs": 2}
    one, two = pair(rig, shared, line(21), NETWORK, **steps)  # The last batch has one example.
    expected = one.train()
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(two.train(), expected, atol=1e-5)

    (two.setup.code / "raise").touch()
    with pytest.raises(WorkError, match=r"Rank 1: .*only here") as caught:
        two.train(2)
    assert caught.value.kind == "task"
    (two.setup.code / "raise").unlink()
    np.testing.assert_allclose(two.train(3), one.train(3), atol=1e-5)


@pytest.mark.slow
def test_a_rank_started_by_a_command_gives_one_ranks_gradient(rig, shared):
    ranks = Ranks(remote=[RANK], address="127.0.0.1")
    one, two = pair(rig, shared, [*line(70), "unreadable"], NETWORK, SITE, ranks=ranks)
    expected = one.train()
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(two.train(), expected, atol=1e-5)
    assert listening(psutil.Process()) == {"127.0.0.1"}


@pytest.mark.slow
def test_ranks_collate_objects_and_use_the_jobs_statistics(rig, shared):
    body = """
    def model(self):
        norm = nn.BatchNorm1d(2).eval()
        norm.num_batches_tracked = None  # `pair` adds a fraction to every tensor.
        return nn.Sequential(norm, nn.Linear(2, 1))
    def data(self, path):
        from types import SimpleNamespace
        return [SimpleNamespace(x=x, y=y) for x, y in torch.load(path)]
    def collate(self, examples):
        return torch.stack([it.x for it in examples]), torch.stack([it.y for it in examples])
    """
    one, two = pair(rig, shared, line(20), body, RECORD)
    expected = one.train()
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(two.train(), expected, atol=1e-5)


@pytest.mark.slow
def test_each_person_is_sampled_clipped_and_counted_once_under_one_noise(rig, shared):
    steps = {"algorithm": "fedavg", "learning_rate": 1.0}
    one, two = pair(rig, shared, list(range(2000)), INDICATORS, PERSON, **steps)

    def step(site, sigma, rate):
        noise = LocalNoise(sigma=sigma, rate=rate, steps=1, expected_units=1)
        return site.train(clip=2.0, noise=noise)

    # Four equal rows clipped together to 2 give 1 each. Clipped in two parts, they would give more.
    np.testing.assert_allclose(step(two, 0, 1), step(one, 0, 1), atol=1e-5)
    persons = step(two, 0, 0.3)[:2000].reshape(500, 4)
    np.testing.assert_allclose(persons, persons[:, :1].round().repeat(4, axis=1), atol=1e-4)
    assert set(persons[:, 0].round()) == {0, 1}
    assert 95 < persons[:, 0].sum() < 205  # 150, with a deviation of 10.
    assert step(two, 3, 0.001)[2000:].std() == pytest.approx(6, rel=0.1)  # Twice would give 8.5.


def listening(*processes):
    connections = [each for process in processes for each in process.net_connections()]
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.mark.slow
def test_a_worker_equals_one_rank_and_reports_a_dead_one(rig):
    site = rig.site(line(40), NETWORK, RECORD)
    expected = site.train(clip=0.5)
    frozen = {info.name: site.tensors[info.name] for info in site.manifest.of("frozen")}
    inputs = {"frozen": as_bytes(safetensors.torch.save(frozen)), "model": site.flat.data}
    request = Request(query=TRAINING, round=1, clip=0.5)

    async def run():
        worker = ProcessWorker(site.setup.model_copy(update={"ranks": TWO}))
        before = set(psutil.Process().children(recursive=True))
        try:
            await worker.prepare()
            ranks = set(psutil.Process().children(recursive=True)) - before
            assert len(ranks) == 2
            assert listening(*ranks) == {"127.0.0.1"}
            found = await worker.compute(inputs, request, len(expected))
            np.testing.assert_allclose(found, expected, atol=1e-5)
            (site.setup.code / "die").touch()
            with pytest.raises(WorkError, match="A rank has ended") as caught:
                await asyncio.wait_for(worker.compute({}, request, len(expected)), 30)
            assert caught.value.kind == "crash"
        finally:
            await worker.close()
        return ranks

    for process in psutil.wait_procs(asyncio.run(run()), timeout=0.2)[1]:
        assert process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_ranks_that_order_the_data_differently_are_not_used(rig, shared):
    body = f"""
        def data(self, path):
            import os
            rows = super().data(path)
            if os.getpid() != {os.getpid()}:
                rows[301], rows[303] = rows[303], rows[301]
            return rows
    """
    site = shared(rig.plan(line(400), body, RECORD))
    assert "one rank, since the ranks do not read the same" in site.prepared.warnings[-1]
    assert not torch.distributed.is_initialized()
    assert site.train().any()


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("def train(self, model, batches, optimizer): pass", "Task.train"),
        ("def model(self): return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))", "BatchNorm"),
    ],
)
def test_what_cannot_be_divided_trains_on_one_rank(rig, shared, body, why):
    site = shared(rig.plan(line(8), body, PLAIN, algorithm="fedavg"))
    assert site.executor.team is None
    assert why in site.prepared.warnings[-1]


@pytest.mark.parametrize(
    ("command", "words"),
    [(["sh", "-c", "exit 7"], "Rank 1 ended with status 7"), (["/no/such"], "Cannot start")],
)
def test_a_command_that_starts_no_rank_is_reported(rig, shared, command, words):
    with pytest.raises(WorkError, match=words):
        shared(rig.plan(line(8)), Ranks(remote=[command], address="127.0.0.1"))


def test_the_policy_sets_the_ranks(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text(DEFAULT_POLICY.replace("# [ranks]\n# local", "[ranks]\nlocal"))
    assert load_policy(path).ranks == TWO
    for bad in "local = 0", 'remote = [["ssh"]]', 'address = "0.0.0.0"', 'address = "gpu1"':
        path.write_text(f"[ranks]\n{bad}")
        with pytest.raises(InputError, match="ranks"):
            load_policy(path)
