"""Whole vertical jobs, with the real coordinator and sites in one process."""

import asyncio
import math
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from blake3 import blake3
from safetensors.torch import load_file

from blindsum.jobs.submission import Submission, preview
from blindsum_client.executors.interface import SplitStep
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.split import network
from blindsum_client.executors.pytorch.split.executor import SplitExecutor
from blindsum_client.executors.pytorch.split.network import build_part
from blindsum_client.executors.pytorch.split.store import newest_part
from blindsum_client.policy.rules import Policy, RefusalError
from blindsum_client.privacy.ledger import Budget, Dataset
from blindsum_client.vertical.labels import LabelStore, randomised_response
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tabular.settling.settle import load_rows
from blindsum_common.tabular.statistics import row_statistics
from blindsum_common.v1.sum_pb2 import Plan
from blindsum_common.vertical import schedule
from blindsum_common.vertical.channel import PeerChannel
from support.in_process import Federation
from support.studies import read_rows, vertical_study, write_rows


@pytest.fixture(autouse=True)
def known_first_weights(monkeypatch):
    monkeypatch.setattr(network, "seeded", lambda _, device: seeded(0, device))


def part(federation, name):
    path = newest_part(federation.folders[name].jobs / federation.job_id / "state")
    return {
        k.removeprefix("model."): v for k, v in load_file(path).items() if k.startswith("model")
    }


def in_one_process(job, sites):
    """The same network, trained in plain PyTorch on a plain join."""
    task, inputs, labels = job.vertical, {}, None
    tables = {
        name: load_rows(path, task.table_of(name), person="id", need_target=False, keep_ids=True)
        for name, path in sites.items()
    }
    shared = set.intersection(*(set(table.ids) for table in tables.values()))
    shared = sorted(shared, key=lambda name: blake3(name.encode()).digest())
    training, _ = schedule.split(job, np.arange(len(shared)))
    for name, table in tables.items():
        rows = np.array([table.ids.index(key) for key in shared])
        values, target, own = table.values[rows], table.target[rows], task.table_of(name)
        total = row_statistics(own, values[training], target[training]).sum(axis=0)
        inputs[name] = torch.tensor(Preprocessing.from_statistics(own, total, 0).features(values))
        labels = torch.tensor(target).long() if name == "bank" else labels
    parts = torch.nn.ModuleDict({name: build_part(task, name, None) for name in sites})
    optimizer = torch.optim.Adam(parts.parameters(), job.training.learning_rate)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, job.training.rounds)
    for round in range(1, job.training.rounds + 1):
        for rows in schedule.shuffled_batches(job, training, round):
            summed = sum(parts[name]["bottom"](inputs[name][rows]) for name in sites)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(parts["bank"]["top"](summed), labels[rows]).backward()
            optimizer.step()
        decay.step()
    return parts, len(shared)


@pytest.mark.parametrize("model", ["mlp", pytest.param("linear", marks=pytest.mark.slow)])
def test_training_equals_the_same_network_in_one_process(tmp_path, model):
    job, sites = vertical_study(tmp_path)
    federation = Federation(job, sites, {"task.model": model})
    summary = federation.run()
    expected, shared = in_one_process(load_job(job, {"task.model": model}), sites)
    assert (summary.state, summary.shared_ids, summary.epsilon) == ("finished", shared, None)
    assert summary.metrics["auc"] > 0.8
    assert set(federation.files) == {"summary.json", "rounds.jsonl", "evidence.json"}
    for name in sites:
        torch.testing.assert_close(part(federation, name), dict(expected[name].state_dict()))
        assert not federation.budget(name).guaranteed


@pytest.mark.slow
def test_the_coordinator_receives_no_id_embedding_gradient_or_label(tmp_path, monkeypatch):
    job, sites = vertical_study(tmp_path)
    secrets, sent, compute, send = defaultdict(list), [], SplitExecutor.compute, PeerChannel.send

    def computing(self, request, out):
        compute(self, request, out)
        if SplitStep[request.query] in (SplitStep.EMBED, SplitStep.EMBED_FIXED, SplitStep.LEARN):
            fixed = np.rint(out * 2**32).astype("<i8")
            secrets[request.query] += [it.tobytes() for it in (out, out.astype("<f4"), fixed)]

    monkeypatch.setattr(SplitExecutor, "compute", computing)
    monkeypatch.setattr(
        PeerChannel, "send", lambda it, array: sent.append(array) or send(it, array)
    )
    federation = Federation(job, sites)
    assert federation.run().state == "finished"

    frames = [frame for each in federation.received.values() for frame in each]
    stored = (path for path in federation.simulated.server.path.rglob("*") if path.is_file())
    seen = b"".join([*(f.SerializeToString() for f in frames), *map(Path.read_bytes, stored)])
    seen += federation.log("coordinator").encode()
    ids = [row[0].encode() for path in sites.values() for row in read_rows(path)[1:]]
    labels = np.array([row[2] == "yes" for row in read_rows(sites["bank"])[1:]])
    sought = [*ids, *(blake3(name).digest(8) for name in ids), np.packbits(labels).tobytes()]
    sought += [data[:16] for each in secrets.values() for data in each if any(data[:16])]
    sought += [
        array.tobytes()[:32] for array in sent if array.nbytes >= 64 and array.view("u1")[:32].all()
    ]
    assert len(secrets) == 3
    assert not [needle for needle in sought if needle in seen]

    # Beside sealed bytes, which look random, there are only keys and reports.
    steps = {frame.contribution.WhichOneof("step") for frame in frames}
    assert steps == {None, "keys", "envelope", "report"}
    sealed = b"".join(frame.contribution.envelope.sealed for frame in frames)
    assert len(zlib.compress(sealed)) > len(sealed) > 100_000
    # And what the label holder unseals from one party is masked.
    embeddings = np.concatenate([it for it in sent if it.dtype == "<u8" and it.size > 1])
    assert np.mean(np.abs(embeddings.view("<i8")) < 2**56) < 0.02


@pytest.mark.parametrize(
    "victim",
    [
        pytest.param("coordinator", marks=pytest.mark.slow),
        "bank",
        pytest.param("retailer", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "moment",
    [
        pytest.param("matching", marks=pytest.mark.slow),
        "training",
        pytest.param("stored", marks=pytest.mark.slow),
    ],
)
def test_a_stopped_party_or_coordinator_resumes_to_the_same_model(tmp_path, victim, moment):
    job, sites = vertical_study(tmp_path, 200)
    federation, due, envelopes = Federation(job, sites), asyncio.Event(), []

    def watch(site, frame):
        envelopes.extend([site] * frame.contribution.HasField("envelope"))
        stored = frame.contribution.report.round == 3 and site == "retailer"
        reached = {"matching": len(envelopes) == 5, "training": len(envelopes) == 50}
        if not due.is_set() and reached.get(moment, stored):
            due.set()
            frame.contribution.number = 0  # It never arrives.

    async def interrupted():
        async with federation.running():
            job_id = await federation.submit()
            await due.wait()
            if victim == "coordinator":
                await federation.coordinator.close()
                federation.start_coordinator()
            else:
                await federation.stop_site(victim)
                sites[victim].rename(away := tmp_path / "away")  # It goes on from its snapshot.
                sites[victim] = away
                federation.start_site(victim)
            return await federation.until_ended(job_id)

    federation.upward = watch
    assert asyncio.run(interrupted()).state == "finished"
    assert [line["round"] for line in federation.rounds] == [1, 2, 3, 4]
    for name, expected in in_one_process(load_job(job), sites)[0].items():
        torch.testing.assert_close(part(federation, name), dict(expected.state_dict()))


@pytest.mark.parametrize(
    ("change", "public", "private"),
    [
        (lambda rows: [*rows, rows[3]], "an ID is in more than one row", "data rows 3 and 361"),
        (lambda rows: [*rows, [" ", 1]], "some rows have no ID", "first in data row 361"),
        pytest.param(
            lambda rows: [*rows, ["7", 1], ["007", 2]],
            "differ only in case",
            "'7' and '007'",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda rows: [*rows, ["a b", 1], ["AB", 2]],
            "differ only in case",
            "'a b' and 'AB'",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda rows: rows[:40],
            "minimum of 100",
            "39 of 360 IDs at most can be shared",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda rows: [rows[0], *([n, 1] for n in range(200))],
            "share no IDs",
            "0 of 200 IDs are",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda rows: [["key", "b"], *rows[1:]],
            "the table has no 'id'",
            "client update",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_ids_end_the_job_before_training_and_name_no_id(tmp_path, change, public, private):
    job, sites = vertical_study(tmp_path)
    write_rows(sites["insurer"], change(read_rows(sites["insurer"])))
    federation = Federation(job, sites)
    summary = federation.run()
    assert (summary.state, summary.rounds) == ("failed", 0)
    assert public in summary.detail
    assert private in federation.log("bank" if "shared" in private else "insurer")
    assert private not in summary.detail + federation.log("coordinator")


@pytest.mark.slow
def test_ids_that_parties_spell_differently_are_matched_and_that_is_said(tmp_path):
    job, sites = vertical_study(tmp_path)
    clean = Federation(job, sites).run()
    rows = [[f" {name.upper()}", value] for name, value in read_rows(sites["insurer"])]
    write_rows(sites["insurer"], rows)
    summary = Federation(job, sites).run()
    assert (summary.shared_ids, summary.metrics) == (clean.shared_ids, clean.metrics)
    assert "at insurer differ from the label holder's in case" in summary.detail
    assert not clean.detail


def test_a_missing_party_is_named(tmp_path):
    job, sites = vertical_study(tmp_path)
    with pytest.raises(InputError, match="names retailer"):
        Federation(job, {name: sites[name] for name in ("bank", "insurer")})
    federation = Federation(job, sites)

    async def without():
        async with federation.running():
            await federation.stop_site("retailer")
            await federation.until(await federation.submit(), lambda it: "retailer (" in it.detail)

    asyncio.run(without())
    assert (
        not federation.budget("bank").accounts or not federation.budget("bank").accounts[0].released
    )


@pytest.mark.parametrize(
    "trick",
    [
        "drop a party",
        pytest.param("swap a key", marks=pytest.mark.slow),
        pytest.param("replay", marks=pytest.mark.slow),
    ],
)
def test_a_coordinator_that_meddles_gets_no_training(tmp_path, trick):
    federation, kept = Federation(*vertical_study(tmp_path, 150)), []

    def meddle(site, frame):
        if trick == "replay" and frame.instruction.HasField("envelope") and site == "insurer":
            kept.append(frame.instruction.envelope.sealed)
            frame.instruction.envelope.sealed = kept[0]
        elif trick != "replay" and frame.instruction.HasField("plan"):
            plan = Plan.FromString(frame.instruction.plan)
            plan.roster[-1].job_key = plan.roster[-1].job_key[::-1]
            del plan.roster[2 if trick == "drop a party" else 3 :]
            frame.instruction.plan = plan.SerializeToString()

    federation.downward = meddle
    summary = federation.run()
    assert (summary.state, summary.rounds) == ("failed", 0)
    assert "protocol: " in summary.detail


@pytest.mark.parametrize(("classes", "epsilon"), [(2, 3.0), (5, 1.0)])
def test_randomised_response_has_the_stated_odds(classes, epsilon):
    counts = np.bincount(randomised_response(np.zeros(10**6), classes, epsilon).astype(int))
    assert np.log(counts[0] / counts[1:]) == pytest.approx(epsilon, abs=0.03)
    unlabelled = np.bincount(
        randomised_response(np.full(10**5, np.nan), classes, epsilon).astype(int)
    )
    assert unlabelled == pytest.approx(10**5 / classes, rel=0.04)


def test_labels_are_randomised_once_for_a_dataset(tmp_path):
    path, _ = vertical_study(tmp_path)
    job, ids = load_job(path, {"privacy.label_epsilon": 0.5}), np.arange(4000).view("V32")

    budget = Budget(Dataset("customers", None, None, None, 10, 1e-4), [], [], on_hold=False)

    def labels(job, rows, true):
        given = np.full(len(ids[rows]), true)
        return LabelStore(tmp_path, budget).labels_for(
            job, job.vertical, ids[rows], given.view("<u8"), given
        )

    first = labels(job, slice(600), 1.0)
    assert np.mean(first) == pytest.approx(1 / (1 + math.exp(-0.5)), abs=0.1)
    assert np.array_equal(labels(job, slice(None, None, -1), 0.0)[::-1][:600], first)
    for change in {"privacy.label_epsilon": 1}, {"task.id": "z"}, {"task.classes": ["yes", "no"]}:
        with pytest.raises(RefusalError, match="randomised once"):
            labels(load_job(path, {"privacy.label_epsilon": 0.5} | change), slice(9), 1.0)


@pytest.mark.slow
def test_under_label_dp_nothing_depends_on_the_true_labels_again(tmp_path):
    job, sites = vertical_study(tmp_path)
    federation = Federation(job, sites, {"privacy.label_epsilon": 2})
    first, before = federation.run(), part(federation, "insurer")
    header, *rows = read_rows(sites["bank"])
    write_rows(sites["bank"], [header, *([*row[:2], "no" * (n % 2)] for n, row in enumerate(rows))])
    second = federation.run()
    assert (second.metrics, second.shared_ids) == (first.metrics, first.shared_ids)
    torch.testing.assert_close(part(federation, "insurer"), before, rtol=0, atol=0)
    assert (first.label_epsilon, first.epsilon, first.unit) == (2, None, "none")
    assert "label epsilon 2.00, and no other guarantee" in "".join(first.lines())
    assert not any("for each" in it for it in preview(federation.simulated.submission)[1])


def test_a_site_consents_to_vertical_jobs_and_can_demand_label_dp(tmp_path):
    path, _ = vertical_study(tmp_path)

    def rules(policy, settings):
        return [
            r.rule for r in Policy(**policy).refusals(load_job(path, settings), "record", 0, "bank")
        ]

    strict = {"allow_vertical": True, "allow_exact_labels": True, "max_label_epsilon": 2}
    assert rules({"allow_no_privacy": True}, {}) == ["allow_vertical", "allow_exact_labels"]
    assert rules({"allow_vertical": True}, {"privacy.label_epsilon": 5}) == []
    assert rules({"allow_vertical": True}, {"privacy.label_epsilon": 20}) == ["allow_exact_labels"]
    assert rules(strict, {}) == rules(strict, {"privacy.label_epsilon": 3}) == ["max_label_epsilon"]
    assert rules(strict, {"privacy.label_epsilon": 2}) == []
    named = {"allow_vertical": True, "allow_exact_labels": True, "label_column": "Default"}
    disguised = {"task.parties.bank.columns.default\u200b": {"categories": ["no", "yes"]}}
    assert rules(named, {}) == []
    assert rules(named, {"task.target": "z"}) == rules(named, disguised) == ["label_column"]
    assert Federation(*vertical_study(tmp_path), disguised).run().state == "failed"


@pytest.mark.slow
def test_first_weights_are_secret_and_a_few_rows_give_no_metrics(tmp_path, monkeypatch):
    monkeypatch.undo()
    federation = Federation(*vertical_study(tmp_path), {"training.validation": 0.05})
    assert federation.run().metrics == {}
    task = federation.simulated.submission.job.vertical
    assert not torch.equal(*(build_part(task, "insurer", None)["bottom"][0].weight for _ in "ab"))


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"privacy.epsilon": 3}, "label_epsilon protects"),
        ({"privacy.unit": "record"}, "label_epsilon protects"),
        ({"aggregation.protocol": "none"}, "protocol of its own"),
        ({"sites": ["bank", "insurer"]}, "all its parties"),
        ({"task.label_holder": "shop"}, "one of bank, insurer, retailer"),
        ({"task.parties.insurer.columns": {}}, "insurer has no columns"),
        ({"task.id": "A"}, "the target or the id"),
        ({"training.batch_size": 10**6}, "at most 524288"),
    ],
)
def test_an_impossible_job_is_refused(tmp_path, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        load_job(vertical_study(tmp_path)[0], settings)


def test_a_custom_module_of_the_wrong_width_is_refused_at_submission(tmp_path):
    job, _ = vertical_study(tmp_path)
    (tmp_path / "task.py").write_text(
        "import blindsum, torch\nclass Mine(blindsum.SplitTask):\n"
        "    def bottom(self, party, inputs, width):\n        return torch.nn.Linear(inputs, 5)\n"
    )
    with pytest.raises(InputError, match=r"to \[2, 5\]. It must give \[2, 8\]"):
        Submission.build(load_job(job, {"task.entry": "task.py:Mine"}), tmp_path)


def test_a_number_is_predicted_too(tmp_path):
    job, sites = vertical_study(tmp_path)
    other = dict(read_rows(sites["insurer"]))
    header, *rows = read_rows(sites["bank"])
    rows = [[name, a, 100 + 10 * float(other.get(name, 0))] for name, a, _ in rows]
    write_rows(sites["bank"], [header, *rows])
    job.write_text(job.read_text().replace('classes = ["no", "yes"]', "min = 0\nmax = 200"))
    assert Federation(job, sites).run().metrics["rmse"] < 5  # The target's deviation is 10.
