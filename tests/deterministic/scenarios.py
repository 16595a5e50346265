"""The jobs that are simulated, each with a federation whose folders can be put back as new."""

import gc
import os
import shutil

import pytest

from blindsum.jobs.loading import load_with_model
from blindsum.jobs.results import write_results
from blindsum.simulation.federation import SimulatedFederation
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.study import Study
from deterministic import seams
from deterministic.world import World
from support.studies import table_study

_COLUMNS = 'columns.age = { min = 0, max = 120 }\ncolumns.sex = { categories = ["F", "M"] }\n'
_TRAINING = {"training.rounds": 3, "training.evaluate_every": 2, "privacy.epsilon": 8}
_EXACT = {"privacy.unit": "none", "training.rounds": 2, "training.evaluate_every": 1}
_BRIEF = {"training.rounds": 2, "training.validation": 0, "assess": "never"}
_SURVIVAL = (
    'kind = "survival"\ntime = { column = "age", max = 100 }\n'
    'event = { column = "outcome", values = ["ill"], censored = ["well"] }\nby = "sex"\n'
    'columns.sex = { categories = ["F", "M"] }\n'
)
_REGRESSION = f'kind = "regression"\ntarget = "outcome"\nclasses = ["well", "ill"]\n{_COLUMNS}'

# Each has a weight, its sites, the `[task]` table of a study, and other settings.
JOBS = {
    "private": (5, "abcd", None, _TRAINING),
    "exact": (3, "abc", None, _EXACT),
    "dropouts": (3, "abcd", None, _BRIEF | {"privacy.unit": "none"}),
    "local steps": (
        1,
        "abc",
        None,
        _TRAINING | _BRIEF | {"training.algorithm": "fedavg", "training.local_steps": 1},
    ),
    "sharing": (1, "abcd", None, _TRAINING | _BRIEF | {"aggregation.protocol": "sharing"}),
    "groups": (1, "abcdef", None, _TRAINING | _BRIEF | {"aggregation.group_size": 3}),
    "median": (
        1,
        "abcdef",
        None,
        _BRIEF
        | {
            "privacy.unit": "none",
            "privacy.colluders": 0,
            "aggregation.rule": "median",
            "aggregation.group_size": 2,
            "aggregation.min_sites": 2,
        },
    ),
    "describe": (2, "abc", f'kind = "describe"\nby = "sex"\n{_COLUMNS}', {"privacy.epsilon": 8}),
    "regression": (1, "abc", _REGRESSION, {"privacy.epsilon": 30}),
    "survival": (1, "abc", _SURVIVAL, {"privacy.unit": "none"}),
    "evaluate": (1, "abc", 'kind = "evaluate"\nmodel = "model"\n', {"privacy.epsilon": 8}),
}


class Scenario:
    """One job and its federation. `calm` is a run of it without faults."""

    def __init__(self, name, root):
        _, names, task, settings = JOBS[name]
        self.name, self.calm, self.prepared = name, None, {}
        self._live, self._template = root / name / "live", root / name / "template"
        self._live.mkdir(parents=True)
        file, self.tables = table_study(self._live, names, rows=80)
        with pytest.MonkeyPatch.context() as patch:
            seams.seed_secrets(patch, name)
            if name == "evaluate":
                _train(root / name, self._live / "model")
            if task:
                file.write_text(f'name = "{name}"\ndataset = "clinic"\n[task]\n{task}')
            job = load_with_model(file, settings, simulated=True)
            made = SimulatedFederation(self._live, job, self._live, self.tables)
        self.job, self.package = made.submission.job, made.submission.package
        self.server, self.sites = made.server, made.sites
        short = {"phase_seconds": 1.0, "reconnect_seconds": 0.5}
        self.server.settings = self.server.settings.model_copy(update=short)
        self.weights = root / name / "weights"
        self.weights.write_bytes(made.submission.weights)
        self.queries = Study.parse("job", self.package).queries
        self.calibration = calibration_of(self.job) if self.job.privacy.enabled else None
        # With no noise, and every site in every sum, no fault may change the results.
        self.is_exact = not self.calibration and len(names) == self.job.min_sites
        shutil.rmtree(made.analyst.path)
        shutil.copytree(self._live, self._template)
        self.calm = World(self, 0, 0).run()
        assert not self.calm.checker.violations, (self.calm.checker.violations, self.calm.log)
        gc.freeze()  # Spare every later run's collection from searching all this.

    def reset(self):
        shutil.rmtree(self._live)
        shutil.copytree(self._template, self._live, copy_function=shutil.copy)
        for table in self.tables.values():
            os.utime(table, (0, 0))


def _train(root, out):
    """Write the results of a job that trained a model, for another to evaluate."""
    trained = Scenario("exact", root)
    write_results(out, trained.calm.files.items())
