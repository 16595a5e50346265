"""Ways in which a job might learn of one row without paying for it."""

import asyncio

import numpy as np
import pytest

from blindsum.simulation.inline import InlineWorker
from blindsum_client.daemon.site_job import worker_setup
from blindsum_client.datasets.examining import Choices, examine
from blindsum_client.datasets.reading import read_registered
from blindsum_client.datasets.registration import require_columns
from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import Dataset
from blindsum_common.job.load import load_job
from blindsum_common.job.study import Study
from blindsum_common.tabular.reading import limits
from blindsum_common.v1.site_pb2 import DECISION_ACCEPTED
from support.in_process import Federation
from support.studies import VECTOR_TASK, table_study, vector_study

BROKEN_TASK = VECTOR_TASK.replace("return -model(batch[0])[:, 0]", "raise ValueError('broken')")
SPLITTING_TASK = VECTOR_TASK.replace(
    "return torch.utils.data.TensorDataset(torch.from_numpy(np.load(path)).float())",
    "whole = torch.utils.data.TensorDataset(torch.from_numpy(np.load(path)).float())\n"
    "        kept = torch.utils.data.random_split(whole, [0.5, 0.5])[0]\n"
    "        path.with_suffix('.kept').write_text(str(kept.indices))\n"
    "        return kept",
)


def with_task(folder, rows_by_site, code):
    job, sites = vector_study(folder, rows_by_site)
    (folder / "task.py").write_text(code)
    return job, sites


def on_default_policies(job, sites):
    federation = Federation(job, sites)
    for folder in federation.folders.values():
        folder.policy.write_text("")
    return federation


def test_a_broken_task_does_not_tell_a_small_site_from_one_with_a_row_more(tmp_path):
    sizes = {"a": 15, "b": 16, "c": 1}
    study = with_task(tmp_path, {k: np.ones((n, 2)) for k, n in sizes.items()}, BROKEN_TASK)
    federation = on_default_policies(*study)
    assert federation.run().state == "finished"
    for site in sizes:
        statuses = [it.status for it in federation.received[site] if it.HasField("status")]
        assert statuses[-1].decision == DECISION_ACCEPTED
        assert "Training failed on all" in federation.log(site)


def test_a_site_that_has_declared_a_large_size_says_that_the_task_is_broken(tmp_path):
    study = with_task(tmp_path, {name: np.ones((3000, 2)) for name in "abc"}, BROKEN_TASK)
    federation = on_default_policies(*study)
    summary = federation.run()
    assert summary.state == "failed"
    assert "the task raised an error" in "\n".join(summary.lines())
    assert not federation.uploads("a")
    assert 0 < federation.budget("a").committed < federation.budget("a").accounts[0].reserved / 20


def test_a_random_split_in_the_task_is_secret_and_outlasts_a_restart(tmp_path):
    job, sites = with_task(tmp_path, {name: np.ones((60, 2)) for name in "abc"}, SPLITTING_TASK)
    study = Study.parse("job", Federation(job, sites).simulated.submission.package)
    dataset = Dataset("clinic", str(sites["a"]), None, None, 10, 1e-4)

    def kept(secret):
        (folder := tmp_path / "work").mkdir(exist_ok=True)
        asyncio.run(InlineWorker(worker_setup("a", study, dataset, folder, secret)).prepare())
        return (tmp_path / "a.kept").read_text()

    assert kept(b"1" * 16) == kept(b"1" * 16) != kept(b"2" * 16)


def test_the_limit_on_values_follows_from_the_registration_and_not_from_the_rows(
    tmp_path, monkeypatch
):
    path, sites = table_study(tmp_path, rows=100)
    job = load_job(path)
    monkeypatch.setattr(limits, "MAX_VALUES", 400)  # Just enough for the job's four columns.
    registration = examine(sites["a"], Choices(), None, bytes(32)).registration
    with sites["a"].open("a") as file:
        file.write("one more,50,0.5,F,ill\n")
    require_columns(job, "a", registration)
    assert len(read_registered(sites["a"], registration, job.task, person=None)) == 101

    larger = examine(sites["a"], Choices(), None, bytes(32)).registration
    with pytest.raises(RefusalError, match="at most 2 columns"):
        require_columns(job, "a", larger)
