"""Published privacy tests, run in simulation on a study lead's own job and own files."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from blindsum.jobs.results import check_writable
from blindsum.leakage import canaries, final_model, gradient_inversion, pictures
from blindsum.leakage.report import REPORT_FILE, NotApplicableError, Report
from blindsum.leakage.trial import LeakageSetup, require_data
from blindsum_common.job.load import load_job
from blindsum_common.job.spec import Job
from blindsum_common.storage.files import write_file
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions


def check_leakage(
    job: str | os.PathLike[str],
    sites: Mapping[str, str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    options: FormOptions = NO_OPTIONS,
    tell: Callable[[str], None] = lambda line: None,
) -> Report:
    """Test the job file `job`, and write leakage.json and any pictures to `out`.

    The arguments are those of `simulate`. `tell` hears of each test as it starts.
    Raises InputError for a bad argument or file, and BlindsumError if the job fails.
    """
    loaded, folder = load_job(Path(job), overrides), Path(out)
    subject = LeakageSetup(
        loaded, Path(job).parent, {k: Path(v) for k, v in sites.items()}, options
    )
    require_data(subject)
    check_writable(folder)
    report = Report(job=loaded.name, protected=loaded.privacy.enabled)
    sheets: dict[str, pictures.Sheet] = {}

    def updates() -> None:
        report.gradient_inversion, sheets[pictures.GRADIENTS] = gradient_inversion.run(subject)

    def planted() -> None:
        report.gradient_canaries = canaries.run(subject)

    def trained() -> None:
        sheets[pictures.CLASSES] = final_model.run(subject, report)

    for names, words, test in (
        (["gradient_inversion"], "Inverting single updates", updates),
        (["gradient_canaries"], "Planting canaries in the updates", planted),
        (["model_inversion", "model_membership"], "Training and testing the model", trained),
    ):
        try:
            _require_testable(loaded, of_updates=test is not trained)
            tell(f"{words}, with protections off and on.")
            test()
        except NotApplicableError as error:
            report.not_applicable |= dict.fromkeys(names, str(error))

    for name in (pictures.GRADIENTS, pictures.CLASSES):
        if sheet := sheets.get(name):
            write_file(folder / name, pictures.png(sheet))
            report.pictures.append(name)
        else:  # One from an earlier check would pass for this one's.
            (folder / name).unlink(missing_ok=True)
    write_file(folder / REPORT_FILE, report.model_dump_json(indent=2) + "\n")
    return report


def _require_testable(job: Job, *, of_updates: bool) -> None:
    if job.vertical:
        raise NotApplicableError(
            "a vertical job sends the coordinator no updates and no model, and what its parties "
            "learn from each other is not tested"
        )
    if not job.trains:
        raise NotApplicableError("the job trains nothing, so there are no updates and no model")
    if job.compression.method == "distill":
        raise NotApplicableError("a distill job sends soft labels, not updates to a shared model")
    if job.compression.method == "submodel" and of_updates:
        raise NotApplicableError("under submodel, each update is of a different, narrower network")
