"""The options of `job draft`: checking that they fit together, and drafting what they ask for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from blindsum.drafting.draft import draft_job
from blindsum.drafting.parties import draft_vertical
from blindsum.drafting.studies.draft import Question, draft_study
from blindsum.drafting.studies.evaluation import draft_evaluation
from blindsum.models.trained import Remote
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.form import FormOptions

Kind: TypeAlias = Literal["table", "describe", "regression", "survival", "evaluate"]
Family: TypeAlias = Literal["logistic", "linear", "poisson"]

# For each kind of job, the options of `draft` that it needs, and the others that it takes.
_TABLE_OPTIONS = ["person", "features", "dictionary"]
_DRAFT_OPTIONS = {
    "table": (["target", "dataset"], [*_TABLE_OPTIONS, "party", "id"]),
    "describe": (["dataset"], ["by", *_TABLE_OPTIONS]),
    "regression": (["target", "dataset"], ["family", "event-values", *_TABLE_OPTIONS]),
    "survival": (["time", "event", "dataset"], ["event-values", "by", *_TABLE_OPTIONS]),
    "evaluate": ([], ["dataset", "by", "as"]),
}


@dataclass(frozen=True, kw_only=True)
class DraftRequest:
    """The options of `job draft`. One that was not given is None, false or empty."""

    kind: Kind
    dataset: str | None
    target: str | None
    family: Family | None
    by: str | None
    time: str | None
    event: str | None
    event_values: Sequence[str] | None
    person: str | None
    features: Sequence[str] | None
    dictionary: bool
    parties: Mapping[str, Path]
    id: str | None
    connect: Callable[[], Remote] | None  # To the coordinator that has a model.
    form: FormOptions

    def draft(self, sample: Path | None) -> str:
        """Return the text of the job file. To evaluate, `sample` names the model."""
        self._check_options()
        if self.parties or self.id:
            return self._vertical(sample)
        if sample is None:
            raise InputError(
                "Name the model: a results folder, or with --as a job's id."
                if self.kind == "evaluate"
                else "Name the SAMPLE: a table, or with --dictionary a data dictionary."
            )
        if self.kind == "evaluate":
            remote = self.connect() if self.connect else None
            return draft_evaluation(sample.as_posix(), self.dataset, self.by, remote)
        source: dict[str, Any] = {
            "dataset": self.dataset or "",
            "person": self.person,
            "features": self.features,
            "options": self.form,
            "dictionary": self.dictionary,
        }
        if self.kind == "table":
            return draft_job(sample, target=self.target or "", **source)
        question = Question(
            self.kind, self.target, self.family, self.time, self.event, self.event_values, self.by
        )
        return draft_study(sample, question, **source)

    def _vertical(self, sample: Path | None) -> str:
        has_others = sample or self.person or self.form.columns or self.dictionary
        if not (self.parties and self.id) or has_others:
            raise InputError(
                "A vertical job takes --id COL and a --party NAME=SAMPLE for each party, and no "
                "other SAMPLE, --person, --columns or --dictionary."
            )
        target, dataset = self.target or "", self.dataset or ""
        return draft_vertical(self.parties, self.id, target, dataset, self.features, self.form)

    def _check_options(self) -> None:
        given = {
            "dataset": self.dataset,
            "target": self.target,
            "family": self.family,
            "by": self.by,
            "time": self.time,
            "event": self.event,
            "event-values": self.event_values,
            "person": self.person,
            "features": self.features,
            "dictionary": self.dictionary or None,
            "party": self.parties or None,
            "id": self.id,
            "as": self.connect,
        }
        kind = self.kind
        if kind not in _DRAFT_OPTIONS:
            raise InputError(f"There is no kind {kind!r}. Use one of: {', '.join(_DRAFT_OPTIONS)}.")
        if self.family not in (None, *get_args(Family)):
            known = ", ".join(get_args(Family))
            raise InputError(f"There is no family {self.family!r}. Use one of: {known}.")
        needed, allowed = _DRAFT_OPTIONS[kind]
        for option, value in given.items():
            if value is not None and option not in (*needed, *allowed):
                kinds = [
                    k for k, lists in _DRAFT_OPTIONS.items() if any(option in it for it in lists)
                ]
                raise InputError(
                    f"--{option} is for --kind {' or '.join(kinds)}, and this draft is of kind "
                    f"{kind}. Remove it, or change --kind."
                )
        if absent := [f"--{option}" for option in needed if given[option] is None]:
            raise InputError(f"A draft of kind {kind} needs {' and '.join(absent)}. See --help.")
