"""`job draft --kind evaluate`: the file of a job that scores a finished model at the sites."""

from pathlib import Path
from typing import cast

from blindsum.drafting.entries import Setting, StudyDraft
from blindsum.drafting.render import render_study
from blindsum.models.trained import Remote, trained_job
from blindsum_common.algorithms.studies.grouping import SITE, group_column
from blindsum_common.errors import InputError
from blindsum_common.tasks.table import TableTask
from blindsum_common.text import listing, printable, require_name


def draft_evaluation(
    model: str, dataset: str | None = None, by: str | None = None, remote: Remote | None = None
) -> str:
    """Return a commented job file for the model of a results folder, or of a job's id."""
    job, summary = trained_job(model, Path(), remote)
    task = cast(TableTask, job.task)
    dataset = require_name(dataset or job.dataset, "a dataset")
    settings = [Setting("model", model, "A job's id, or a results folder relative to this file.")]
    if by is not None:
        try:
            settings.append(Setting("by", group_column(by, task.columns) or SITE))
        except ValueError:
            names = [name for name, column in task.columns.items() if column.groups]
            raise InputError(
                "--by takes site, or one of the model's columns of categories "
                f"({printable(listing(names, 10)) or 'it has none'}). For any other, draft without "
                "--by, set task.by, and list its categories under [task.columns]."
            ) from None
    if len(task.outcome.groups) == 2:
        comment = "The predicted risks at which to give sensitivity and specificity."
        settings.append(Setting("thresholds", [0.5], comment))
    remark = (
        f"Scores the model of {job.name}, on the same cohort. The sites that trained it "
        f"({listing(summary.sites, 20)}) score the units that they held out, and any others score "
        "all their rows. Every site that takes part receives the model."
    )
    person = job.privacy.person if job.privacy.unit == "person" else None
    return render_study(StudyDraft("evaluate", "evaluation", settings, [remark]), dataset, person)
