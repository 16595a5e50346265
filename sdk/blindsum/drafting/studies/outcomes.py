"""The settings of a study's outcome: a regression's target, or a follow-up time and its event."""

import dataclasses
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from decimal import ROUND_FLOOR, Context

import numpy as np

from blindsum.drafting.columns.classes import events_among
from blindsum.drafting.entries import (
    Code,
    ColumnDescription,
    ExcludedColumn,
    Setting,
    as_code,
    tidy,
    wording,
)
from blindsum_client.datasets.identifiers import name_words
from blindsum_common.arrays import Floats
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import match_key
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.text import listing, printable

_LOST = re.compile(r"lost( to follow.?up)?|ltfu")
# Under such a name, 1 or yes may say that there was no event, as in CDISC's CNSR.
_OPPOSITE_NAME = re.compile(r"(^| )(cens\w*|cnsr|alive|living|surviv(ed|or|al)?|\w*free)( |$)")
_YES = re.compile(r"[0-9.]+|\w|yes|true|ja|oui|s[ií]")
# Beyond the time at which so few are still at risk, a curve is mostly noise.
_AT_RISK_SHARE, _AT_RISK_ROWS = 0.05, 5
_SHOWN = 12


def with_event_values(entry: ColumnDescription, given: Sequence[str]) -> ColumnDescription:
    """Return the column as two classes, of which the second has the `given` values."""
    if entry.bounds:
        raise InputError(
            f"{quoted(entry.name)} is a number, so --event-values cannot list its events. Remove "
            "that option, and make two classes with a condition under [data.derive]."
        )
    groups = [*entry.column.groups.values(), *([code] for code in entry.missing)]
    known = {match_key(code): group for group in groups for code in group}
    for text in given:
        if match_key(as_code(text)) not in known:
            raise InputError(
                f"--event-values names {quoted(text)}, which is no common value of "
                f"{quoted(entry.name)}. Choose among {_listed([it[0] for it in groups])}."
            )
    chosen = {code for text in given for code in known[match_key(as_code(text))]}
    codes = [code for group in entry.column.groups.values() for code in group]
    events = [code for code in [*codes, *entry.missing] if code in chosen]
    others = [code for code in codes if code not in chosen]
    if not others:
        raise InputError(
            f"--event-values names every value of {quoted(entry.name)}. Leave out those that "
            "mean no event."
        )
    categories: list[Code] | dict[str, list[Code]] = {"no": [*others], "yes": [*events]}
    if len(others) == len(events) == 1:
        categories = [others[0], events[0]]
    missing = [code for code in entry.missing if code not in chosen]
    note = "Check each value that counts as no event, and list one that means unknown as missing."
    return dataclasses.replace(entry, categories=categories, missing=missing, note=note)


def target_settings(
    target: ColumnDescription, family: str | None, values: Floats | None
) -> list[Setting]:
    """Return a regression's target and family. `values` are the sample's, if there is one."""
    name, settings = quoted(target.name), [Setting("target", target.name)]
    note = target.note[:1].upper() + target.note[1:]
    if target.bounds is None:
        if family not in (None, "logistic"):
            raise InputError(f"--family {family} needs a number, and {name} has classes.")
        if len(target.categories) > 2:
            raise InputError(
                f"The target {name} has {len(target.categories)} classes "
                f"({_listed([*target.categories])}), and logistic regression needs two. Merge them "
                "by naming those that are the event, as in --event-values "
                f"{_example([*target.categories][-2:])}, which writes classes = "
                "{ no = [...], yes = [...] }. If it is a count or a score, give --family poisson "
                "or --family linear."
            )
        settings += [Setting("family", "logistic"), Setting("classes", target.categories, note)]
    else:
        low, high = target.bounds
        if family == "logistic":
            raise InputError(
                f"--family logistic needs two classes, and {name} is a number. Draft it without "
                "--family, and make the classes with a condition under [data.derive]."
            )
        if family == "poisson" and low < 0:
            raise InputError(f"--family poisson is for counts, and {name} can be below 0.")
        is_whole = values is None or not np.nan_to_num(values % 1).any()
        hint = ""
        if family is None and low >= 0 and is_whole:
            hint = 'If the target is a count, family = "poisson" gives rate ratios.'
        settings += [
            Setting("family", family or "linear", hint),
            Setting("min", tidy(low), note),
            Setting("max", tidy(high)),
        ]
    return [*settings, *([Setting("missing", target.missing)] if target.missing else [])]


def require_time(entry: ColumnDescription | ExcludedColumn) -> ColumnDescription:
    """Return the column of follow-up times, or raise InputError if it holds none."""
    if isinstance(entry, ColumnDescription) and entry.bounds and entry.bounds[1] > 0:
        return entry
    why = entry.reason if isinstance(entry, ExcludedColumn) else "no range above 0"
    raise InputError(
        f"--time needs a length of follow-up, and {quoted(entry.name)} is none ({why}). For dates, "
        "add their difference to the sample as a column, and derive that in the job, as in "
        '[data.derive] days = "last_seen - enrolled".'
    )


def time_setting(time: ColumnDescription, times: Floats | None, events: Floats | None) -> Setting:
    """Return `task.time`. `times` and `events` are the sample's, with 1 for an event."""
    longest = time.column.bounds[1]
    comment = "Follow-up is censored at max, in the column's own unit. Set it to your horizon."
    if times is not None and events is not None:
        longest = _horizon(np.sort(times[times > 0])) or longest
        if (later := times[events == 1] > longest).any():
            comment += f" In the sample, {percent(later.mean())} of the events come later."
    value = {"column": time.name, "max": tidy(longest)}
    if time.missing:
        comment += " Check that the codes under missing are no times."
    return Setting("time", value | ({"missing": time.missing} if time.missing else {}), comment)


def _horizon(times: Floats) -> float | None:
    """Return a round time at which some of these rising times are still followed, if any is."""
    at_risk = max(math.ceil(_AT_RISK_SHARE * len(times)), _AT_RISK_ROWS)
    if len(times) < 2 * at_risk:
        return None
    time = float(times[-at_risk])
    if np.count_nonzero(times == time) >= at_risk:  # The planned end of follow-up, such as 365.
        return time
    return float(Context(prec=2, rounding=ROUND_FLOOR).create_decimal(repr(time)))


def as_event(
    entry: ColumnDescription, labels: Mapping[Code, str], given: Sequence[str] | None
) -> ColumnDescription:
    """Return the column as two classes, censored and event. Raises InputError if that is unclear.

    `labels` are what a data dictionary calls its codes, and `given` is `--event-values`.
    """
    name = quoted(entry.name)
    if entry.bounds:
        raise InputError(
            f"--event needs a column that says whether the event happened, and {name} is a number "
            "with many values. Check --time and --event."
        )
    # Whoever was lost to follow-up was at risk until then, so such rows are censored, not missing.
    lost = [code for code in entry.missing if _LOST.fullmatch(wording(labels.get(code) or code))]
    if isinstance(entry.categories, list):
        missing = [code for code in entry.missing if code not in lost]
        entry = dataclasses.replace(entry, categories=[*entry.categories, *lost], missing=missing)
    if given:
        return with_event_values(entry, given)

    codes = [*entry.categories]
    words = [labels.get(code) or code for code in codes]
    found = events_among(["censored" if _LOST.fullmatch(wording(it)) else it for it in words])
    doubt = f"Its values are {_listed(codes)}."
    word = words[found.index(True)] if found else ""
    if _YES.fullmatch(wording(word)) and _OPPOSITE_NAME.search(name_words(entry.name)):
        found, doubt = None, f"By its name, {word!r} may mean that there was no event."
    if not found:
        raise InputError(
            f"It is not clear which values of {name} mean the event. {doubt} Name them, as in "
            f"--event-values {_example(codes[-1:])}. The others then count as censored."
        )
    return with_event_values(entry, [str(codes[found.index(True)])])


def event_setting(event: ColumnDescription) -> Setting:
    """Return `task.event`, from the result of `as_event`."""
    censored, values = event.column.groups.values()
    value = {"column": event.name, "values": values, "censored": censored}
    return Setting(
        "event",
        value | ({"missing": event.missing} if event.missing else {}),
        "Check which values mean the event. A row with a value in neither list is left out.",
    )


def percent(share: float) -> str:
    """Return a share of the sample, rounded as befits a public file."""
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _listed(codes: Sequence[object]) -> str:
    return printable(listing([*map(repr, codes)], _SHOWN))


def _example(codes: Sequence[object]) -> str:
    return printable(shlex.quote(",".join(map(str, codes))))
