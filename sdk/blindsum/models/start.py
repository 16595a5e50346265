"""Starting a table job from the earlier model that its `task.start` names."""

from collections.abc import Iterator
from pathlib import Path

from blindsum.models.trained import Remote, TrainedModel, trained_model, training_history
from blindsum_common.arrays import Singles
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import Column, Schema, match_key
from blindsum_common.settings.data import Data, with_data
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.network import layer_widths
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tasks.start import Start
from blindsum_common.tasks.table import TableTask
from blindsum_common.text import listing


def resolve_start(
    task: TableTask, data: Data, folder: Path, remote: Remote | None
) -> tuple[TableTask, dict[str, Singles]]:
    """Return the task with the earlier model's scaling in place of its name, and its weights."""
    if not isinstance(task.start, str):
        raise InputError("task.start should be a job's id or a results folder, in quotes.")
    earlier = trained_model(task.start, folder, remote)
    differences = [
        *_differences(task, earlier.preprocessing.task),
        *_derivation_differences(with_data(task, data), earlier.preprocessing.table_schema),
    ]
    if differences:
        more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise InputError(
            f"The job cannot start from {task.start}: {'; '.join(differences[:5])}{more}. "
            "Copy those settings from that model's job, or remove task.start."
        )
    return task.model_copy(update={"start": _start_of(earlier, task.start)}), earlier.tensors


def _start_of(earlier: TrainedModel, reference: str) -> Start:
    job = earlier.job
    private, validation = job.privacy.enabled, job.training.validation
    if isinstance(job.task, TableTask) and isinstance(before := job.task.start, Start):
        private, validation = private and before.private, min(validation, before.validation)
    scaling = earlier.preprocessing.model_dump(include={*Start.model_fields})
    origin = {"job": earlier.summary.id, "private": private, "validation": validation}
    history = {"trained_on": [it.model_dump() for it in training_history(job, earlier.summary)]}
    return validate(Start, origin | history | scaling, reference)


def _differences(here: TableTask, there: TableTask) -> Iterator[str]:
    """Yield each way in which the earlier weights would mean something else in this task."""
    if match_key(here.target) != match_key(there.target):
        yield f"the target is {quoted(here.target)} here and {quoted(there.target)} there"
    yield from _column_differences("the target", here.outcome, there.outcome, "classes")
    if here.model != there.model:
        yield f"model is {here.model} here and {there.model} there"
    elif layer_widths(here)[1:-1] != layer_widths(there)[1:-1]:
        yield f"hidden is {here.hidden} here and {there.hidden} there"

    ours, theirs = ({match_key(name): name for name in it.columns} for it in (here, there))
    if new := [quoted(name) for key, name in ours.items() if key not in theirs]:
        yield f"that model lacks {listing(new, 10)}"
    if lacking := [quoted(name) for key, name in theirs.items() if key not in ours]:
        yield f"this job lacks {listing(lacking, 10)}"
    if not new and not lacking and [*ours] != [*theirs]:
        yield f"the columns are in another order there: {listing([*theirs.values()], 10)}"
    for key, name in ours.items():
        if key in theirs:
            columns = here.columns[name], there.columns[theirs[key]]
            yield from _column_differences(quoted(name), *columns, "categories")


def _derivation_differences(here: Schema, there: Schema) -> Iterator[str]:
    """Compare the derivations behind the features and the target. The cohort may be another."""
    ours, theirs = (Program.of(it).only(it.described, where=False).derived for it in (here, there))
    for key, either in {**theirs, **ours}.items():
        if key not in ours or key not in theirs or ours[key].meaning != theirs[key].meaning:
            now, then = (quoted(it[key].text) if key in it else "not used" for it in (ours, theirs))
            yield f"{either.key} is {now} here and {then} there"


def _column_differences(name: str, here: Column, there: Column, groups_key: str) -> Iterator[str]:
    """Codes for missing may differ, since other sites have others and no weight depends on them."""
    if _members(here) != _members(there):
        both = f"{_groups_text(here)} here and {_groups_text(there)} there"
        yield f"{name} has the {groups_key} {both}"
        return
    for key in ("min", "max", "scale", "wildcards"):
        if (ours := getattr(here, key)) != (theirs := getattr(there, key)):
            yield f"{key} of {name} is {ours} here and {theirs} there"


def _members(column: Column) -> list[set[str]]:
    return [{*map(match_key, values)} for values in column.groups.values()]


def _groups_text(column: Column) -> str:
    groups = [" or ".join(map(repr, values)) for values in column.groups.values()]
    return f"[{listing(groups, 10)}]"
