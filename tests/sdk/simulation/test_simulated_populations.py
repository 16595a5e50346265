import importlib.util
import json
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import blindsum
from blindsum.simulation import on_ray, population
from blindsum.simulation.federation import SimulatedFederation
from blindsum.simulation.split import Split
from blindsum_client.datasets.reading import read_registered
from blindsum_client.datasets.registration import Registration
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import MODEL_FILE, ROUNDS_FILE
from blindsum_common.tabular.reading.form import NO_OPTIONS
from blindsum_common.tabular.settling.settle import load_rows
from support.studies import classifier_study, read_rows, table_study, write_rows, write_table

PLAIN = {"privacy.unit": "none", "training.validation": 0, "training.rounds": 3}


def rounds(out):
    return [*map(json.loads, (out / ROUNDS_FILE).read_text().splitlines())]


@pytest.mark.parametrize("spec", ["even:4", "Dirichlet:4:0.1", "column:SEX"])
def test_a_split_gives_each_row_to_one_site_and_keeps_persons_whole(tmp_path, spec):
    path, _ = table_study(tmp_path)
    job = load_job(path, {"privacy.person": "patient"})
    whole = write_table(tmp_path / "all.csv", 400)
    split = Split(spec, whole, job, NO_OPTIONS, tmp_path)
    parts = [load_rows(split[name], job.task, person="patient", keep_ids=True) for name in split]
    original = load_rows(whole, job.task)

    def counted(tables):
        return Counter(
            (*row, y) for it in tables for row, y in zip(it.values, it.target, strict=True)
        )

    assert counted(parts) == counted([original])
    if spec.startswith("column"):
        assert sorted(split) == ["F", "M"]
        assert [len(set(part.values[:, 2])) for part in parts] == [1, 1]
    else:
        assert sum(len(set(part.ids)) for part in parts) == 200
        spread = np.ptp([part.target.mean() for part in parts if len(part)])
        assert (spread > 0.3) == spec.startswith("Dirichlet")


@pytest.mark.parametrize(("spec", "warned"), [("column:sex", True), ("even:2", False)])
def test_a_split_that_puts_a_person_at_two_sites_says_what_that_costs(
    tmp_path, capsys, spec, warned
):
    job, sites = table_study(tmp_path)
    two = {"privacy.person": "patient", "aggregation.min_sites": 2, "training.rounds": 1}
    blindsum.simulate(job, sites["a"], tmp_path / "out", overrides=two, split=spec, quiet=True)
    assert ("up to 2 times the epsilon" in capsys.readouterr().err) == warned


def test_a_table_saved_another_way_splits_the_same(tmp_path):
    path, sites = table_study(tmp_path)
    job, rows = load_job(path), read_rows(sites["a"])
    text = "Patients\n\n" + "\n".join(";".join(row).replace(".", ",").upper() for row in rows)
    sites["b"].write_text(text, encoding="utf-16")
    one, other = (Split("column:sex", sites[n], job, NO_OPTIONS, tmp_path / n) for n in "ab")
    parts = [
        read_registered(it["F"], Registration(form=it.form), job.task, person=None)
        for it in (one, other)
    ]
    assert parts[0].values.tolist() == parts[1].values.tolist()
    assert parts[0].target.tolist() == parts[1].target.tolist()
    write_rows(sites["c"], [rows[0], *([*row[:3], "<a>/..", row[4]] for row in rows[1:])])
    assert [*Split("column:sex", sites["c"], job, NO_OPTIONS, tmp_path)] == ["1 of the split"]
    write_rows(sites["c"], [rows[0], *([*row[:3], "Zu\u0308rich", row[4]] for row in rows[1:])])
    assert [*Split("column:sex", sites["c"], job, NO_OPTIONS, tmp_path)] == ["Zürich"]


@pytest.mark.parametrize("spec", ["even:3", "dirichlet:3"])
def test_a_python_tasks_dataset_is_split_too(tmp_path, spec):
    path, sites = classifier_study(tmp_path)
    split = Split(spec, sites["a"], load_job(path), None, tmp_path)
    examples = [(n, n % 3) for n in range(60)]
    for dataset in examples, torch.utils.data.TensorDataset(*torch.tensor(examples).T):
        dealt = [int(it[0]) for name in split for it in split.alter(name, dataset)]
        assert sorted(dealt) == [*range(60)]


@pytest.mark.parametrize("spec", ["even", "even:0", "dirichlet:3:0", "column:absent", "by:age"])
def test_a_bad_split_is_explained(tmp_path, spec):
    job, sites = table_study(tmp_path)
    with pytest.raises(blindsum.InputError, match=r"--split|absent"):
        blindsum.simulate(job, sites["a"], tmp_path / "out", split=spec)


def test_of_a_million_sites_only_those_that_are_sampled_are_made(tmp_path, monkeypatch):
    job, sites = classifier_study(tmp_path)
    made, site = [], SimulatedFederation.site
    monkeypatch.setattr(
        SimulatedFederation, "site", lambda it, name: made.append(name) or site(it, name)
    )
    settings = PLAIN | {"training.participation": 4e-6, "privacy.unit": "site"}
    blindsum.simulate(job, sites["a"], tmp_path, overrides=settings, split="even:1000000")
    assert len(set(made)) == len(made) == 12
    assert [line["sites"] for line in rounds(tmp_path)] == [4] * 3


@pytest.mark.slow
def test_sites_take_turns_and_keep_their_ledgers_while_they_are_away(tmp_path, monkeypatch):
    job, sites = classifier_study(tmp_path)
    monkeypatch.setattr(population, "_MOST_LIVE", 0)
    monkeypatch.setattr(blindsum.simulate.__module__ + "._FEW_SITES", 3)
    settings = PLAIN | {"training.participation": 0.5, "privacy.unit": "site", "training.rounds": 4}
    summary = blindsum.simulate(job, sites["a"], tmp_path, overrides=settings, split="even:8")
    turns = Counter(site for line in rounds(tmp_path) for site in line["participants"])
    assert [*turns.values()] == [2] * 8
    assert summary.epsilon == pytest.approx(3, abs=0.01)


@pytest.mark.slow
def test_dropouts_cost_no_round_and_a_folder_can_hold_the_sites(tmp_path):
    job, _ = table_study(tmp_path)
    (folder := tmp_path / "sites").mkdir()
    for stray in "README.md", ".DS_Store", "~$n0.xlsx":
        (folder / stray).write_text("no table")
    with pytest.raises(blindsum.InputError, match="has no sites"):
        blindsum.simulate(job, folder, tmp_path / "out")
    for n in range(9):
        write_table(folder / f"n{n}.csv", 20, n)
    settings = PLAIN | {"training.rounds": 12}
    summary = blindsum.simulate(job, folder, tmp_path / "out", overrides=settings, dropout=0.15)
    assert (summary.rounds, summary.sites) == (12, [f"n{n}" for n in range(9)])
    assert not summary.refusals
    assert min(line["sites"] for line in rounds(tmp_path / "out")) < 9


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`")
def test_ray_on_two_nodes_gives_the_same_model_as_inline(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Otherwise Ray dials this machine's outward address, in place of loopback.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    job, sites = classifier_study(tmp_path, "abcdef")
    settings, cluster = PLAIN | {"training.algorithm": "fedavg"}, Cluster()
    try:
        with on_ray.without_api_server():
            for _ in range(2):
                cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1")
        for engine in "inline", "ray":
            given = {"engine": engine, "overrides": settings, "ray_address": cluster.address}
            blindsum.simulate(job, sites, tmp_path / engine, **given)
    finally:
        cluster.shutdown()
    one, other = (load_file(tmp_path / engine / MODEL_FILE) for engine in ("inline", "ray"))
    assert all(np.array_equal(one[name], other[name]) for name in one)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`")
def test_a_local_ray_stays_on_loopback_and_starts_no_api_server(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    def refuse(*_, **__):
        pytest.fail("Ray's API server would have started")

    def note_nodes():
        addresses.extend(node["NodeManagerAddress"] for node in ray.nodes())
        shutdown()

    addresses, shutdown = [], ray.shutdown
    monkeypatch.setattr("ray._private.services.start_api_server", refuse)
    monkeypatch.setattr(ray, "shutdown", note_nodes)
    job, sites = table_study(tmp_path)
    settings = {"training.rounds": 2}
    summary = blindsum.simulate(job, sites, tmp_path / "out", engine="ray", overrides=settings)
    assert summary.rounds == 2
    assert addresses == ["127.0.0.1"]
