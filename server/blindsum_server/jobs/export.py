"""A job's results folder, made from the last finished round whose checkpoint is whole."""

from collections.abc import Iterator
from dataclasses import replace

from blindsum_common.algorithms.base import Saved
from blindsum_common.errors import BlindsumError
from blindsum_common.job.kinds import algorithm_of
from blindsum_common.job.study import Study
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import (
    EVIDENCE_FILE,
    LOST_CHECKPOINT,
    ROUNDS_FILE,
    SUMMARY_FILE,
    Summary,
)
from blindsum_server.storage.checkpoint_index import CheckpointIndex
from blindsum_server.storage.job_folder import JobFolder


class Export:
    """A job's results. Its checkpoints are read at once, before a later round can replace them."""

    def __init__(
        self,
        study: Study,
        summary: Summary,
        rounds: list[str],
        evidence: Evidence,
        folder: JobFolder,
        index: CheckpointIndex,
    ) -> None:
        self._algorithm = algorithm_of(study.job, study.manifest, study.digest)
        self._summary = summary
        self._evidence = evidence
        self._saved = None
        if self._algorithm and summary.rounds:
            self._saved = _last_whole(folder, index, summary)
            self._summary = self._saved.summary
        self._rounds = rounds[: self._summary.rounds]

    def files(self) -> Iterator[tuple[str, bytes]]:
        yield SUMMARY_FILE, self._summary.model_dump_json(indent=2).encode() + b"\n"
        yield ROUNDS_FILE, "".join(f"{line}\n" for line in self._rounds).encode()
        yield EVIDENCE_FILE, self._evidence.model_dump_json(indent=2).encode() + b"\n"
        if self._algorithm and self._saved:
            yield from self._algorithm.results(self._saved).items()


def _last_whole(folder: JobFolder, index: CheckpointIndex, latest: Summary) -> Saved:
    """Read the checkpoints for a job's results. The summary warns of any that could not be read."""
    entry, _, saved, faults = folder.load(index, latest, mid_round=False)
    summary, notes = saved.summary, []
    if faults:
        if not summary.rounds:
            raise BlindsumError(
                f"The job's only result is lost: {faults[0]}. The coordinator's operator can copy "
                f"it from a backup, to jobs/{latest.id} in its folder."
            )
        notes.append(
            f"these results are of round {summary.rounds}, and not of round {latest.rounds}, "
            f"since {faults[0]} at the coordinator"
        )
    if summary.best_round == summary.rounds:
        saved = replace(saved, best=saved.latest)
    elif summary.best_round and entry.best:
        if fault := folder.fault(entry.best):
            notes.append(f"the best model is left out, since {fault} at the coordinator")
        else:
            saved = replace(saved, best=folder.read(entry.best).snapshot)
    if notes:
        warnings = summary.warnings | {LOST_CHECKPOINT: "; ".join(notes)}
        saved = replace(saved, summary=summary.model_copy(update={"warnings": warnings}))
    return saved
