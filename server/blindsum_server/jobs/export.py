"""A job's results folder, made from its last finished round."""

from collections.abc import Iterator

import safetensors.numpy

from blindsum_common.job.study import Study
from blindsum_common.model.state_dict import state_dict
from blindsum_common.results import summary as files
from blindsum_common.results.evidence import Evidence
from blindsum_common.results.summary import Summary
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tasks.table import TableTask
from blindsum_server.storage.checkpoint import JobFolder


class Export:
    """Reads the checkpoints at once, before a later round can replace them."""

    def __init__(
        self,
        study: Study,
        summary: Summary,
        rounds: list[str],
        evidence: Evidence,
        folder: JobFolder,
    ) -> None:
        self._study = study
        self._summary = summary
        self._rounds = rounds
        self._evidence = evidence
        self._folder = folder
        self._last = (
            folder.load(summary.rounds) if summary.rounds and not study.job.vertical else None
        )
        self._best = self._last if summary.best_round else None
        if summary.best_round and summary.best_round != summary.rounds:
            self._best = folder.load(summary.best_round, "best")

    def files(self) -> Iterator[tuple[str, bytes]]:
        yield files.SUMMARY_FILE, self._summary.model_dump_json(indent=2).encode() + b"\n"
        yield files.ROUNDS_FILE, "".join(f"{line}\n" for line in self._rounds).encode()
        yield files.EVIDENCE_FILE, self._evidence.model_dump_json(indent=2).encode() + b"\n"
        if self._last is None:
            return
        frozen = self._folder.frozen
        fixed = safetensors.numpy.load_file(frozen) if frozen.exists() else {}
        models = {files.MODEL_FILE: self._last, files.BEST_FILE: self._best}
        if self._study.job.compression.method == "distill":
            models = {files.SOFT_LABELS_FILE: self._last}
        for name, checkpoint in models.items():
            if checkpoint:
                tensors = state_dict(checkpoint.result(), fixed)
                yield name, safetensors.numpy.save(tensors, {"format": "pt"})
        task, moments = self._study.job.task, self._last.statistics
        if isinstance(task, TableTask) and moments is not None:
            preprocessing = Preprocessing.from_statistics(task, moments[1:], float(moments[0]))
            for_training = {"task": {"max_unknown", "rarest_share"}}
            text = preprocessing.model_dump_json(indent=2, exclude=for_training)
            yield files.PREPROCESSING_FILE, text.encode()
