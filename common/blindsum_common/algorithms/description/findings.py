"""What a description says in its summary: the counts, and the cells that did not fit the job."""

import math
from collections.abc import Mapping, Sequence

from pydantic import JsonValue

from blindsum_common.algorithms.base import Findings
from blindsum_common.algorithms.description.queries import ABOVE, BELOW, MISSING, UNKNOWN
from blindsum_common.algorithms.description.table import group_names
from blindsum_common.algorithms.description.totals import Totals, count_estimate
from blindsum_common.metrics.estimates import Estimate
from blindsum_common.text import listing, printable

# How many standard deviations of its noise a count must be above zero to be worth a warning.
_CLEAR = 4.5
_SHOWN = 10


def findings_of(totals: Totals, noun: str) -> Findings:
    """`noun` is what is counted, in the plural."""
    layout = totals.layout
    counts = {name: totals.count(group) for group, name in enumerate(group_names(layout))}
    clipped = {name: _cells(totals, name, [BELOW, ABOVE]) for name in layout.numbers}
    unknown = {name: _cells(totals, name, [UNKNOWN]) for name in layout.columns}
    narrowed = _narrowed(totals)
    figures: dict[str, JsonValue] = {
        "counts": {name: _json(it) for name, it in counts.items()},
        "clipped": {name: _json(it) for name, (it, _) in clipped.items()},
        "unknown": {name: _json(it) for name, (it, _) in unknown.items()},
        "narrowed": {name: [*ends] for name, ends in narrowed.items()},
    }

    everyone, *groups = counts.items()
    headlines = [f"{noun.capitalize()}: {_text(everyone[1])}"]
    if groups:
        each = [f"{printable(name)}: {_text(it)}" for name, it in groups]
        headlines.append(f"By {printable(layout.by_column or 'site')}: {listing(each, _SHOWN)}")
    if layout.by_column:
        ungrouped, clear = _cells(totals, layout.by_column, [MISSING, UNKNOWN])
        figures["ungrouped"] = _json(ungrouped)
        if clear:
            headlines.append(f"In no group: {_text(ungrouped)}")

    warnings = {}
    if everyone[1].low <= 0:
        warnings["empty cohort"] = (
            "The cohort is empty. Check the job's filter."
            if layout.exact
            else "The cohort is empty, or too small to be seen at this epsilon."
        )
    if text := _clear_counts(clipped):
        warnings["clipped values"] = (
            f"Values beyond min or max were clipped: {text}. Widen the bounds, or list a code "
            "that stands for no value under `missing`."
        )
    if text := _clear_counts(unknown):
        warnings["unknown cells"] = (
            "Cells that hold neither a number nor one of the job's categories count as missing: "
            f"{text}. Check the categories' spelling. A site sees such cells with "
            "`blindsum client check`."
        )
    if narrowed:
        each = [f"{printable(k)} {low:.4g} to {high:.4g}" for k, (low, high) in narrowed.items()]
        warnings["narrowed bounds"] = (
            "Some bounds are far wider than the values that show through the noise, so means and "
            f"standard deviations are of values clipped to: {listing(each, _SHOWN)}. A few rows "
            "may lie further out. Set min and max to the range that is meant."
        )
    summary = {"headlines": headlines, "figures": figures}
    return Findings(ends_round=True, summary=summary, warnings=warnings)


def _cells(totals: Totals, name: str, kinds: Sequence[int]) -> tuple[Estimate, bool]:
    """A count of some kinds of cell, and whether it is clear of noise, in all or in one stratum."""
    cells, noise = totals.cells(name)
    own = cells[:, kinds]
    pooled = own.sum(axis=0).max() / math.sqrt(len(own))
    clear = own.max() > 0.5 and max(own.max(), pooled) > _CLEAR * noise
    return count_estimate(float(own.sum()), noise * math.sqrt(own.size)), bool(clear)


def _narrowed(totals: Totals) -> dict[str, tuple[float, float]]:
    """The ranges that replaced bounds. Without noise, a range is known to hold every value."""
    layout, found = totals.layout, {}
    for name in [] if layout.exact else layout.numbers:
        low, high = totals.ranges(name)[0].tolist()
        if (low, high) != layout.columns[name].bounds:
            found[name] = low, high
    return found


def _clear_counts(counts: Mapping[str, tuple[Estimate, bool]]) -> str:
    each = [f"{_text(it)} in {printable(k)}" for k, (it, clear) in counts.items() if clear]
    return listing(each, _SHOWN)


def _text(count: Estimate) -> str:
    interval = f" (95% interval {count.low:,.0f} to {count.high:,.0f})" if count.noise else ""
    return f"{count.value:,.0f}{interval}"


def _json(count: Estimate) -> JsonValue:
    return {"value": count.value, "low": count.low, "high": count.high}
