"""FedAvg and FedProx without per-example clipping, on models as they really are."""

import numpy as np
import pytest
import safetensors
import torch

from blindsum_client.executors.interface import WorkError
from support.rig import SITE, line

FULL = {"algorithm": "fedavg", "batch_size": 10**6}
NORMED = """
    def model(self):
        model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        model.register_buffer("flag", torch.tensor(True))
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return model
"""
COUNTING = """
    def train(self, model, batches, optimizer):
        for x, _ in batches:
            time.sleep({pause})
            model.weight.data += torch.tensor([1.0, len(x)])
"""


def test_the_worked_example(rig):
    torch.manual_seed(0)
    sites = []
    for count in (50, 200, 500):
        x = torch.randn(count, 2)
        y = x @ torch.tensor([2.0, -3.0]) + 0.1 * torch.randn(count)
        sites.append(rig.site(list(zip(x, y, strict=True)), local_steps=5, **FULL))
    history = []
    for round in range(1, 6):
        change = sum(site.train(round) * site.prepared.units / 750 for site in sites)
        for site in sites:
            site.flat.weights[:] += change
            site.send()
        history.append(sites[0].flat.weights.copy())
    expected = [[1.354, -2.023], [1.935, -2.898], [1.995, -2.99]]
    np.testing.assert_allclose(history[::2], expected, atol=1e-3)


def test_a_round_repeats_exactly_and_leaves_the_process_as_it_was(rig):
    site, other = (rig.site(line(33), NORMED, name=n, algorithm="fedavg") for n in "ab")
    state = torch.get_rng_state()
    first = site.train(1)
    assert not np.array_equal(first, other.train(1))
    assert not np.array_equal(first, site.train(2))
    np.testing.assert_array_equal(first, site.train(1))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("algorithm", "batches"), [("fedavg", 4), ("fedsgd", 5)])
def test_buffers_follow_the_weights(rig, algorithm, batches):
    site = rig.site(line(129), NORMED, algorithm=algorithm)
    buffers = site.train()[site.manifest.weight_count :]
    change = {info.name: buffers[span] for info, span in site.manifest.spans("buffer")}
    assert change["1.num_batches_tracked"] == batches
    assert change["1.running_mean"].all()
    assert not change["flag"].any()
    assert not change["mask"].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_on_load_is_not_a_change(rig, dtype):
    body = f"def model(self): return nn.Linear(2, 1).to(torch.{dtype})"
    rows = [(x.to(getattr(torch, dtype)), y) for x, y in line(8)]
    changes = []
    for rate in (1e-12, 0.1):
        site = rig.site(rows, body, learning_rate=rate, **FULL)
        site.flat.weights[:] = 1.0003
        site.send()
        changes.append(site.train())
    assert not changes[0].any()
    assert changes[1].all()


@pytest.mark.parametrize(
    ("settings", "steps", "examples"),
    [({}, 4, 100), ({"local_epochs": 0.5}, 2, 64), ({"local_steps": 5}, 5, 132)],
)
def test_epochs_and_steps(rig, settings, steps, examples):
    site = rig.site(line(100), COUNTING.format(pause=0), algorithm="fedavg", **settings)
    assert site.train().tolist() == [steps, examples]


def test_a_slow_site_does_fewer_steps(rig):
    settings = {"algorithm": "fedprox", "local_steps": 50, "round_seconds": 0.1}
    slow = rig.site(line(100), COUNTING.format(pause=0.02), **settings)
    assert all(1 <= slow.train(round)[0] <= 5 for round in (1, 2))
    hopeless = rig.site(line(9), COUNTING.format(pause=0.02), **settings | {"round_seconds": 1e-3})
    assert hopeless.train()[0] == 1
    fast = rig.site(line(9), COUNTING.format(pause=0), **settings | {"round_seconds": 100})
    assert fast.train()[0] == 50


@pytest.mark.parametrize(
    "body",
    [
        "",
        "def loss(self, model, batch): return super().loss(model, batch).mean()",
        """
        def train(self, model, batches, optimizer):
            super().train(model, batches, torch.optim.SGD(model.parameters(), 0.1))
        """,
        """
        def train(self, model, batches, optimizer):
            for batch in batches:
                def closure():
                    optimizer.zero_grad()
                    self.loss(model, batch).mean().backward()
                optimizer.step(closure)
        """,
    ],
)
def test_the_proximal_term_applies_to_any_loop(rig, body):
    rows = line(20)
    x, y = (torch.stack(column).double().numpy() for column in zip(*rows, strict=True))
    weights = np.ones(2)
    for _ in range(4):
        weights = weights - 0.1 * (2 * x.T @ (x @ weights - y) / 20 + 3 * (weights - 1))
    site = rig.site(rows, body, **FULL | {"algorithm": "fedprox"}, mu=3, local_steps=4)
    site.flat.weights[:] = 1
    site.send()
    np.testing.assert_allclose(site.train(), weights - 1, atol=1e-5)


def test_the_schedule_follows_the_global_round(rig):
    site = rig.site(line(9), "def schedule(self, round, rounds): return round / rounds", **FULL)
    np.testing.assert_allclose(site.train(6), 3 * site.train(2), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_loader_workers_change_nothing(rig):
    rows = [*line(70), "unreadable"]
    alone, helped = (
        rig.site(rows, NORMED, algorithm="fedavg", loader_workers=count, validation=0.2)
        for count in (0, 2)
    )
    np.testing.assert_array_equal(alone.train(), helped.train())
    np.testing.assert_array_equal(alone.evaluate(), helped.evaluate())


def test_local_tensors_move_on_only_when_committed_and_survive_a_restart(rig):
    site = rig.site(line(60), NORMED, keep_local=["3", "1.running_*"], validation=0.3, **FULL)
    local = {info.name for info in site.manifest.of("local")}
    assert local == {"3.weight", "3.bias", "1.running_mean", "1.running_var"}
    before, second = site.evaluate(1), site.train(2)
    first = site.train(1)
    np.testing.assert_array_equal(site.evaluate(1), before)
    site.executor.commit()
    after, onward = site.evaluate(1), site.train(2)
    assert after[0] != before[0]
    assert not np.array_equal(onward, second)

    site.start()
    np.testing.assert_array_equal(site.evaluate(0), before)
    np.testing.assert_array_equal(site.evaluate(1), after)
    np.testing.assert_array_equal(site.train(1), first)
    np.testing.assert_array_equal(site.train(2), onward)
    for round in range(2, 9):
        site.train(round)
        site.executor.commit()
    files = list(site.setup.state.iterdir())
    assert len(files) == 3
    assert safetensors.safe_open(files[0], "pt").metadata()["format"] == "1"


@pytest.mark.parametrize(("keep", "gain"), [(True, 1.5), (False, 1.0)])
def test_momentum_carries_over_if_asked(rig, keep, gain):
    body = "def optimizer(self, weights, rate): return torch.optim.SGD(weights, rate, 0.5)"
    site = rig.site(line(9), body, keep_optimizer_state=keep, **FULL)
    first = site.train(1)
    site.executor.commit()
    np.testing.assert_allclose(site.start().train(2), gain * first, rtol=1e-5)


@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg"])
def test_a_result_that_is_not_finite(rig, algorithm):
    rows = [*line(20), (torch.full((2,), torch.nan), torch.tensor(0.0))]
    with pytest.raises(WorkError) as caught:
        rig.site(rows, algorithm=algorithm).train()
    assert caught.value.kind == "not finite"
    assert not rig.site(rows, "", SITE, algorithm=algorithm).train().any()


def test_a_few_unreadable_examples_are_skipped_and_many_refused(rig, caplog):
    rows = line(98)
    found = rig.site([*rows, "unreadable", "exit"]).train()
    np.testing.assert_allclose(found, rig.site(rows).train(), rtol=1e-5)
    assert "left out 2 examples" in caplog.text
    with pytest.raises(WorkError, match="20 of the 118") as caught:
        rig.site(rows + ["unreadable"] * 20).train()
    assert caught.value.kind == "data"
    assert rig.site(rows + ["unreadable"] * 20, "", SITE).train().all()


@pytest.mark.parametrize("algorithm", ["fedsgd", "fedavg"])
def test_site_privacy_survives_an_example_of_the_wrong_shape(rig, algorithm):
    rows, settings = line(40), FULL | {"algorithm": algorithm, "validation": 0.3}
    site = rig.plan(rows + [(torch.ones(3), torch.tensor(0.0))] * 9, "", SITE, **settings)
    clean = rig.plan(rows, "", SITE, **settings)
    for each in (site, clean):  # So that two different files hold out the same examples.
        each.setup = each.setup.model_copy(update={"split_by_place": True})
        each.start()
    np.testing.assert_allclose(site.train(), clean.train(), rtol=1e-5)
    np.testing.assert_allclose(site.evaluate(), clean.evaluate(), rtol=1e-5)
