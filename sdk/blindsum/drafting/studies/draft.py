"""`job draft --kind`: the file of a description, a regression or a survival analysis."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from blindsum.drafting.draft import checked, distinct_features, no_columns
from blindsum.drafting.entries import Code, ColumnDescription, ExcludedColumn, Setting, StudyDraft
from blindsum.drafting.render import render_study
from blindsum.drafting.studies import outcomes
from blindsum.drafting.studies.columns import commonest, logarithm, with_headroom, with_other
from blindsum.drafting.studies.covariates import Covariates
from blindsum.drafting.studies.source import Role, Source, from_dictionary, from_sample
from blindsum_common.algorithms.description.task import MOST_COLUMNS
from blindsum_common.algorithms.studies.grouping import MOST_GROUPS, SITE
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.text import count_of, require_name

Entries = list[ColumnDescription | ExcludedColumn]

_CLIPPING = (
    "Numbers are clipped to min and max, so widen a range that the sites' values can pass. A value "
    "that is not among the categories counts as missing, as do codes listed as missing = [...]. If "
    "numbers that were taken as codes are quantities, give min and max instead."
)
_COVARIATES = (
    "Keep only the covariates of your analysis plan, and none that is recorded {}. Each term adds "
    "noise to all the others: `blindsum job plan` shows the intervals to expect. "
)


@dataclass(frozen=True)
class Question:
    """What a study asks of a table, as the options of `job draft` put it."""

    kind: Literal["describe", "regression", "survival"]
    target: str | None = None
    family: str | None = None
    time: str | None = None
    event: str | None = None
    event_values: Sequence[str] | None = None
    by: str | None = None

    @property
    def by_column(self) -> str | None:
        return None if self.by is None or cell_key(self.by) == SITE else self.by

    @property
    def roles(self) -> dict[Role, str]:
        is_quantity = self.family in ("linear", "poisson")
        names: dict[Role, str | None] = {
            "target": None if is_quantity else self.target,
            "quantity": self.target if is_quantity else self.time,
            "event": self.event,
            "groups": self.by_column,
        }
        return {role: name for role, name in names.items() if name is not None}


def draft_study(
    path: Path,
    question: Question,
    *,
    dataset: str,
    person: str | None = None,
    features: Sequence[str] | None = None,
    options: FormOptions = NO_OPTIONS,
    dictionary: bool = False,
) -> str:
    """Return a commented job file for the sample of rows, or the data dictionary, at `path`."""
    require_name(dataset, "a dataset")
    roles = {"--target": question.target, "--time": question.time, "--event": question.event}
    roles |= {"--person": person}
    distinct_features(roles | {"--by": question.by_column}, None)
    if (features := distinct_features(roles, features)) is not None:
        features = [it for it in features if cell_key(it) != cell_key(question.by_column or "")]
    read = from_dictionary if dictionary else from_sample
    source = read(path, question.roles, person, features, options)

    entries = [*filter(None, [_groups(source)]), *source.others]
    if cells := source.cells:
        for place, entry in enumerate(entries):
            if isinstance(entry, ColumnDescription):
                pooled = with_other(entry, cells, in_model=question.kind != "describe")
                entries[place] = with_headroom(pooled, cells)
    if question.kind == "describe":
        draft = _description(path, source, entries)
    else:
        asked = entries if features is not None else entries[: "groups" in source.named]
        draft = _model(question, source, entries, {entry.name for entry in asked})
    if question.kind != "survival" and not (_kept(draft.columns) or question.by):
        raise no_columns(path, draft.columns, dictionary)
    return checked(render_study(_grouped(draft, question.by), dataset, person), path)


def _groups(source: Source) -> ColumnDescription | None:
    """Return the column of --by, or raise InputError if it gives no groups."""
    if (entry := source.named.get("groups")) is None:
        return None
    if isinstance(entry, ColumnDescription) and 1 < len(entry.categories) < MOST_GROUPS:
        return entry
    if isinstance(entry, ExcludedColumn):
        why = entry.reason
    else:
        why = "a number" if entry.bounds else count_of(len(entry.categories), "group")
    raise InputError(
        f"--by needs a column of a few categories, or the word site, and {quoted(entry.name)} is "
        f"none ({why}). To group by a number, draft without --by and cut it with CASE under "
        "[data.derive]."
    )


def _grouped(draft: StudyDraft, by: str | None) -> StudyDraft:
    """Add `task.by`. As in a job, the word site means a column if there is one of that name."""
    if by is None:
        return draft
    setting = Setting("by", SITE, "Each site gets figures of its own, and must consent to that.")
    columns = [*draft.columns]
    for place, entry in enumerate(columns):
        if cell_key(entry.name) != cell_key(by) or isinstance(entry, ExcludedColumn):
            continue
        if entry.bounds:
            columns[place] = ExcludedColumn(entry.name, "a number, under the name of the groups")
        elif cell_key(by) == SITE:
            comment = "This is the column below. To group by the federation's sites, remove that."
            setting = Setting("by", entry.name, comment)
        else:
            setting = Setting("by", entry.name)
    return dataclasses.replace(draft, settings=[*draft.settings, setting], columns=columns)


def _description(path: Path, source: Source, entries: Entries) -> StudyDraft:
    if len(_kept(entries)) > MOST_COLUMNS:
        raise InputError(
            f"{path} has more columns than a job may describe ({MOST_COLUMNS}). Choose some with "
            "--features A,B,..."
        )
    advice = f"{_CLIPPING} The columns share the budget, so remove any that you will not report."
    columns: Entries = [
        dataclasses.replace(it, scale=None) if isinstance(it, ColumnDescription) else it
        for it in entries
    ]
    return StudyDraft("describe", "description", [], source.remarks, columns, advice)


def _model(question: Question, source: Source, entries: Entries, asked: set[str]) -> StudyDraft:
    """Draft a regression or a survival analysis, which have the same kind of covariates."""
    if question.kind == "regression":
        described, settings = _target(question, source)
        subject, advice = f"{described[0].name} regression", "after the outcome"
    else:
        described, settings = _follow_up(question, source)
        subject, advice = "survival", "after follow-up starts"
    covariates = Covariates(described, source.cells)
    columns = covariates.choose(entries, asked)

    derived: dict[str, str] = {}
    references: dict[str, Code] = {}
    taken = {cell_key(entry.name) for entry in [*entries, *described]}
    for place, entry in enumerate(columns):
        if isinstance(entry, ExcludedColumn):
            continue
        if entry.categories:
            first = next(iter(entry.categories))
            references[entry.name] = commonest(entry, source.cells) if source.cells else first
        elif entry.scale and entry.column.bounds[0] >= 0:
            columns[place], expression = logarithm(entry, taken)
            derived[columns[place].name] = expression
            taken.add(cell_key(columns[place].name))
        else:
            columns[place] = dataclasses.replace(entry, scale=None)
    remarks = [*source.remarks, *covariates.warnings]
    advice = _COVARIATES.format(advice) + _CLIPPING
    return StudyDraft(
        question.kind, subject, settings, remarks, columns, advice, derived, references
    )


def _target(question: Question, source: Source) -> tuple[list[ColumnDescription], list[Setting]]:
    target = source.named.get("target") or source.named["quantity"]
    if isinstance(target, ExcludedColumn):
        raise InputError(
            f"--family {question.family} needs a number, and {quoted(target.name)} is none "
            f"({target.reason}). Check --target, or remove --family."
        )
    if source.cells:
        target = with_headroom(target, source.cells)
    if question.event_values:
        target = outcomes.with_event_values(target, question.event_values)
    return [target], outcomes.target_settings(target, question.family, source.values(target))


def _follow_up(question: Question, source: Source) -> tuple[list[ColumnDescription], list[Setting]]:
    time = outcomes.require_time(source.named["quantity"])
    (event,) = _kept([source.named["event"]])
    event = outcomes.as_event(event, source.labels, question.event_values)
    settings = [
        outcomes.time_setting(time, source.values(time), source.values(event)),
        outcomes.event_setting(event),
    ]
    return [time, event], settings


def _kept(entries: Entries) -> list[ColumnDescription]:
    return [entry for entry in entries if isinstance(entry, ColumnDescription)]
