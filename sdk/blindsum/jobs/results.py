"""Writing a results folder, without losing what it held if the new one does not arrive whole."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from blindsum_common.errors import InputError, ProtocolError
from blindsum_common.job.kinds import output_files
from blindsum_common.job.spec import Job
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import (
    BEST_FILE,
    EVIDENCE_FILE,
    LOST_CHECKPOINT,
    MODEL_FILE,
    ROUNDS_FILE,
    SOFT_LABELS_FILE,
    SUMMARY_FILE,
    VERTICAL,
    Summary,
)
from blindsum_common.storage.files import write_file
from blindsum_common.tasks.yolo import YoloTask

# All that a coordinator may send for a results folder. No other path is written for it.
RESULT_FILES = SUMMARY_FILE, ROUNDS_FILE, EVIDENCE_FILE, *output_files()
# Pickles, so they are made here from the tensors, and never taken from the coordinator.
CHECKPOINTS = {MODEL_FILE: "model/model.pt", BEST_FILE: "model/best.pt"}


def check_writable(out: Path) -> None:
    """Fail now, rather than after training."""
    out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out).close()


def write_results(out: Path, parts: Iterable[tuple[str, bytes]]) -> str:
    """Take the files' parts in order, and say what was done."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".part-", dir=out) as scratch:
        new = Path(scratch)
        for name, data in parts:
            if name not in RESULT_FILES:
                raise ProtocolError("The coordinator sent a file that is not part of a result.")
            (new / name).parent.mkdir(exist_ok=True)
            with (new / name).open("ab") as file:
                file.write(data)
        return move_results(new, out)


def move_results(new: Path, out: Path) -> str:
    """Replace the results in `out` with the whole ones in `new`, and say what was done."""
    has_output = _has_output(new)
    summary = Summary.model_validate_json((new / SUMMARY_FILE).read_bytes())
    at_parties = summary.algorithm == VERTICAL and summary.rounds
    if not (has_output or at_parties) and _has_output(out):
        return f"This job has no model or estimates, so the earlier results in {out} were kept."
    for name in (*RESULT_FILES, *CHECKPOINTS.values()):
        if (new / name).exists():
            (out / name).parent.mkdir(exist_ok=True)
            (new / name).replace(out / name)
        else:
            (out / name).unlink(missing_ok=True)
    if at_parties:
        return f"Wrote {out}. Each party keeps its own part of the model."
    if lost := summary.warnings.get(LOST_CHECKPOINT):
        return f"Wrote {out}, but {lost}."
    complete = has_output or not summary.rounds_planned
    return f"Wrote {out}." if complete else f"Wrote {out}, with no model: no round has finished."


def write_student(job: Job, source: Path, out: Path) -> str:
    """Add the model to a distill job's results. `source` holds the job file."""
    if job.compression.method != "distill":
        raise InputError('Only a job with compression.method = "distill" has a student.')
    from blindsum.models.initial import student_model

    write_file(out / MODEL_FILE, student_model(job, source, out / SOFT_LABELS_FILE))
    return f"Trained the student, and wrote {out / MODEL_FILE}."


def holds_detector(out: Path) -> bool:
    if not ((out / MODEL_FILE).exists() and (out / EVIDENCE_FILE).exists()):
        return False
    task = Evidence.model_validate_json((out / EVIDENCE_FILE).read_bytes()).job.get("task")
    return isinstance(task, dict) and task.get("kind") == "yolo"


def write_checkpoints(job: Job, out: Path) -> str:
    """Add to a yolo job's results the files that Ultralytics loads."""
    if not isinstance(job.task, YoloTask):
        raise InputError('Only a job with task.kind = "yolo" has an Ultralytics checkpoint.')
    from blindsum.models.yolo import checkpoint

    for tensors, name in CHECKPOINTS.items():
        if tensors == MODEL_FILE or (out / tensors).exists():
            write_file(out / name, checkpoint(job.task, out / tensors))
    return f"Ultralytics loads {out / CHECKPOINTS[MODEL_FILE]}."


def _has_output(folder: Path) -> bool:
    return any((folder / name).exists() for name in output_files())
