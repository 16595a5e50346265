"""An algorithm that is restored from any of its checkpoints takes the step that it would have."""

import numpy as np
import pytest

from blindsum_common.algorithms.training import algorithm as training
from blindsum_server.jobs.runner import Runner
from support.in_process import Federation
from support.studies import table_study

COLUMNS = 'columns.age = { min = 0, max = 120 }\ncolumns.sex = { categories = ["F", "M"] }\n'
STUDIES = {
    "describe": 'kind = "describe"\nby = "sex"\n',
    "survival": (
        'kind = "survival"\ntime = { column = "marker", max = 10 }\n'
        'event = { column = "outcome", values = ["ill"], censored = ["well"] }\n'
    ),
}


@pytest.fixture
def checked(monkeypatch):
    """The queries that came after each checkpoint, once a restored state has agreed with them."""
    report, found = Runner._report, []

    async def compared(runner, number, findings):
        await report(runner, number, findings)
        await runner._saved()
        algorithm, folder = runner._algorithm, runner._folder
        restored = algorithm.restore(
            folder.load(runner._index, runner._summary, mid_round=True).saved
        )
        found.append([described(algorithm.next(it)) for it in (runner._state, restored)])

    monkeypatch.setattr(Runner, "_report", compared)
    return found


def described(step):
    if step is None:
        return None
    inputs = {name: np.asarray(array).tobytes() for name, array in step.inputs.items()}
    return [query.name for query in step.queries], step.round, inputs


def test_preparation_and_an_early_stop_are_not_forgotten(tmp_path, checked, monkeypatch):
    # A falling loss then counts as getting worse.
    monkeypatch.setattr(training, "higher_is_better", lambda *_: True)
    settings = {"privacy.unit": "none", "training.evaluate_every": 1, "training.patience": 1}
    settings |= {"training.rounds": 30, "training.server_learning_rate": 0.3}
    summary = Federation(*table_study(tmp_path), settings).run()
    assert "stopped early" in summary.detail
    assert len(checked) > summary.rounds + 2
    assert [live == restored for live, restored in checked] == [True] * len(checked)


@pytest.mark.parametrize("kind", STUDIES)
def test_a_study_goes_on_from_each_sum(tmp_path, checked, kind):
    job, sites = table_study(tmp_path)
    job.write_text(f'name = "n"\ndataset = "d"\n[task]\n{STUDIES[kind]}{COLUMNS}')
    summary = Federation(job, sites).run()
    assert summary.state == "finished"
    assert len(checked) == summary.rounds > 1
    assert [live == restored for live, restored in checked] == [True] * len(checked)
