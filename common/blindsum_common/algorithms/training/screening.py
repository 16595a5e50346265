"""Finding in a table job's paid statistics that it cannot learn, or would learn something wrong.

Each finding needs a count that stands well clear of its noise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from blindsum_common.arrays import Floats
from blindsum_common.tabular.statistics import Count, Faults
from blindsum_common.tasks.table import TableTask
from blindsum_common.text import listing

# How many unknown targets are tolerated: beside the rarer of two classes, or else all rows.
_OF_THE_RARER_CLASS, _OF_ALL_ROWS, _ALWAYS = 0.05, 0.02, 0.001
# The shares of rows from which a blemish is worth a warning, and at which a column is lost.
_MANY, _NEARLY_ALL = 0.1, 0.95
# A share of rows that is no more than the rounding of a sum without noise.
_ROUNDING = 1e-9
_SITES_KNOW = "`blindsum client check DIR --job JOB` shows each site its own values"


@dataclass(frozen=True)
class Finding:
    text: str
    ruins: bool = False


def screen(task: TableTask, total: Floats, noise: float) -> list[Finding]:
    faults = Faults.of(task, total, noise)
    return [*_of_the_target(task, faults), *_of_the_features(faults, task.max_unknown != 1)]


def _of_the_target(task: TableTask, faults: Faults) -> Iterator[Finding]:
    usable, unknown, name = faults.usable, faults.unknown_targets, repr(task.target[:100])
    filled = max(usable.value, 0.0) + max(unknown.value, 0.0)
    may_stop = task.max_unknown != 1
    least = _ALWAYS if task.max_unknown is None else min(_ALWAYS, task.max_unknown + _ROUNDING)
    if unknown.at_least() > least * filled:
        kind = "is not a number" if task.classes is None else "is none of the job's classes"
        text = f"the target {name} {kind} in {_share(unknown, filled)} of the rows that have one"
        if ruins := may_stop and unknown.at_least() > _tolerated(task, faults, filled):
            text += (
                ", and leaving those out would bias the model. Add their spellings to the classes, "
                f"or to task.missing, or raise task.max_unknown. {_SITES_KNOW}"
            )
        yield Finding(text, ruins)
        if ruins:
            return
    missing = faults.missing_targets.at_least()
    rare = max(usable.at_most(2), 0.0) < (1 - _NEARLY_ALL) * missing
    if rare and usable.at_least() <= _ROUNDING * missing:
        yield Finding(f"the target {name} is missing in nearly every row. {_SITES_KNOW}", may_stop)
    elif faults.classes and usable.at_least() > 0:
        yield from _of_the_classes(name, faults, may_stop)
    if usable.value > 0 and faults.clipped_targets.at_least() > _ROUNDING * usable.value:
        yield Finding(
            f"the target {name} is outside its min and max in "
            f"{_share(faults.clipped_targets, usable.value)} of rows. Predictions and scores are "
            "of the clipped target, and can understate it"
        )


def _tolerated(task: TableTask, faults: Faults, filled: float) -> float:
    if task.max_unknown is not None:
        return task.max_unknown * filled
    if len(faults.classes) == 2:
        return _OF_THE_RARER_CLASS * min(count.value for count in faults.classes.values())
    return _OF_ALL_ROWS * filled


def _of_the_classes(name: str, faults: Faults, may_stop: bool) -> Iterator[Finding]:
    least = _ROUNDING * faults.usable.value
    unseen = [label for label, count in faults.classes.items() if count.at_least(2) < least]
    present = [count for count in faults.classes.values() if count.at_most() >= least]
    if len(present) < 2:
        yield Finding(f"the target {name} has one class in all rows. {_SITES_KNOW}", may_stop)
    elif unseen and faults.usable.at_least(20) > 0:
        labels = listing([repr(label[:100]) for label in unseen], 5)
        yield Finding(f"the target {name} has too few rows of {labels} to tell from none")


def _of_the_features(faults: Faults, may_stop: bool) -> Iterator[Finding]:
    usable = faults.usable
    if usable.at_least() <= 0:
        return

    def nearly_always(count: Count) -> bool:
        return (
            count.at_least() > usable.at_most() / 2 and count.at_most() > _NEARLY_ALL * usable.value
        )

    def never_known(name: str) -> bool:
        others = faults.unknown[name], faults.missing[name]
        noise = math.hypot(usable.noise, *(it.noise for it in others))
        known = Count(usable.value - sum(it.value for it in others), noise)
        return (
            known.at_least() <= _ROUNDING * usable.value and known.at_most(2) < _MANY * usable.value
        )

    lost = [name for name, it in faults.unknown.items() if nearly_always(it) and never_known(name)]
    blank = [name for name, count in faults.missing.items() if nearly_always(count)]
    odd = [
        f"{name[:100]!r} ({_share(count, usable.value)})"
        for name, count in faults.unknown.items()
        if name not in lost and count.at_least() > _MANY * usable.value
    ]
    if lost:
        text = f"next to no value of {_named(lost)} is one that the job describes"
        yield Finding(f"{text}. Correct or remove that. {_SITES_KNOW}", may_stop)
    if blank:
        text = f"{_named(blank)} is blank in next to every row that has a target"
        remedy = "If a person's values stand on several rows, join those first"
        yield Finding(f"{text}. {remedy}", may_stop and len(blank) == len(faults.missing))
    if odd:
        yield Finding(f"many values are unknown, and count as missing, in {listing(odd, 10)}")


def _named(columns: list[str]) -> str:
    return listing([repr(name[:100]) for name in columns], 10)


def _share(count: Count, whole: float) -> str:
    share = min(count.value / whole, 1.0)
    return "about " * bool(count.noise) + (f"{share:.0%}" if share >= _MANY else f"{share:.1%}")
