"""Running a study on a data frame, dealt evenly to some sites in memory."""

import io
from pathlib import Path

import numpy as np
import pandas as pd

from blindsum.jobs.submission import Submission
from blindsum.simulation.in_memory import run_in_memory
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.tabular.reading.rows import Rows

SITES = ["a", "b", "c", "d"]
NO_DP = {"unit": "none"}


def study_of(task, privacy):
    raw = {"name": "n", "dataset": "d", "task": task, "privacy": privacy, "sites": SITES}
    return Study.parse("job", Submission.build(Job.model_validate(raw), Path()).package)


def run_study(study, frame, seed=0):
    """A categorical column holds its categories' indices. `site` and `person` are optional."""
    schema = study.job.task.schema_at("")
    sites = frame["site"] if "site" in frame else np.arange(len(frame)) % len(SITES)
    tables = {}
    for index, name in enumerate(SITES):
        own = frame[sites == index]
        target = own[schema.target].to_numpy(float) if schema.target else np.zeros(len(own))
        persons = own["person"].to_numpy() if "person" in frame else None
        unknown = np.zeros((len(own), len(schema.columns) + 1), bool)
        tables[name] = Rows(
            own[[*schema.columns]].to_numpy(float), target, persons, unknown=unknown
        )
    return run_in_memory(study, tables, np.random.default_rng(seed))


def table_of(results, name="estimates.csv", index="term"):
    return pd.read_csv(io.BytesIO(results.files[name]), index_col=index)
