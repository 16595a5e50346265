"""A job's results folder, made from its last finished round."""

from collections.abc import Iterator

from blindsum_common.job.kinds import algorithm_of
from blindsum_common.job.study import Study
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import EVIDENCE_FILE, ROUNDS_FILE, SUMMARY_FILE, Summary
from blindsum_server.storage.checkpoint import JobFolder


class Export:
    """A job's results. Its checkpoints are read at once, before a later round can replace them."""

    def __init__(
        self,
        study: Study,
        summary: Summary,
        rounds: list[str],
        evidence: Evidence,
        folder: JobFolder,
    ) -> None:
        self._algorithm = algorithm_of(study.job, study.manifest, study.digest)
        self._summary = summary
        self._rounds = rounds
        self._evidence = evidence
        self._saved = None
        if self._algorithm and summary.rounds:
            latest, best = folder.load(summary.rounds).snapshot, None
            if summary.best_round == summary.rounds:
                best = latest
            elif summary.best_round:
                best = folder.load(summary.best_round, "best").snapshot
            self._saved = folder.saved(summary, latest, best)

    def files(self) -> Iterator[tuple[str, bytes]]:
        yield SUMMARY_FILE, self._summary.model_dump_json(indent=2).encode() + b"\n"
        yield ROUNDS_FILE, "".join(f"{line}\n" for line in self._rounds).encode()
        yield EVIDENCE_FILE, self._evidence.model_dump_json(indent=2).encode() + b"\n"
        if self._algorithm and self._saved:
            yield from self._algorithm.results(self._saved).items()
