"""The algorithm of a description: one sum, or three where there are numbers."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from blindsum_common.algorithms.base import Arrays, Findings, Saved, Step
from blindsum_common.algorithms.description import bins
from blindsum_common.algorithms.description.findings import findings_of
from blindsum_common.algorithms.description.queries import DESCRIPTION, EDGES, RANGES, Layout
from blindsum_common.algorithms.description.table import description_file
from blindsum_common.algorithms.description.task import DescribeTask
from blindsum_common.algorithms.description.totals import SUMS, Totals, noise_key
from blindsum_common.algorithms.studies.base import StudyAlgorithm
from blindsum_common.arrays import Floats
from blindsum_common.privacy.query import Parameters, Query
from blindsum_common.results.summary import Summary
from blindsum_common.secagg.aggregate import Aggregate

DESCRIPTION_FILE = "description.csv"


class Description(StudyAlgorithm[DescribeTask]):
    """Finds where each number's values lie, and then adds up all that is reported in one sum."""

    name = "description"
    result_files = (DESCRIPTION_FILE,)

    @functools.cached_property
    def _layout(self) -> Layout:
        return self.task.layout(self.job)

    @property
    def rounds(self) -> int:
        return len(self.queries())

    def queries(self) -> Sequence[Query]:
        return self._layout.queries()

    def next(self, state: Arrays) -> Step | None:
        if (done := _sums_done(state)) == self.rounds:
            return None
        query, layout, inputs = self.queries()[done], self._layout, {}
        if done:
            totals, last = Totals(layout, state), query.name == DESCRIPTION
            inputs[EDGES] = np.ravel([_edges(totals, name, last) for name in layout.numbers])
            if last:
                inputs[RANGES] = np.ravel([_ranges(totals, name) for name in layout.numbers])
        elif layout.numbers:
            bounds = [layout.columns[name].bounds for name in layout.numbers]
            first = [bins.first_edges(it, layout.exact) for it in bounds]
            inputs[EDGES] = np.repeat(first, len(layout.groups), axis=0).ravel()
        return Step([query], round=done + 1, inputs=inputs)

    def update(self, state: Arrays, step: Step, aggregate: Aggregate) -> tuple[Arrays, Findings]:
        state = {**state, **step.inputs, SUMS: np.array([step.round])}
        for segment in step.queries[0].segments(Parameters()):
            values, noise = aggregate[segment.name]
            state |= {segment.name: values, noise_key(segment.name): np.array([noise])}
        if step.round < self.rounds:
            return state, Findings(ends_round=True)
        noun = "people" if self.job.privacy.unit == "person" else "rows"
        return state, findings_of(Totals(self._layout, state), noun)

    def results(self, saved: Saved) -> Mapping[str, bytes]:
        if _sums_done(state := self.restore(saved)) < self.rounds:
            return {}
        return {DESCRIPTION_FILE: description_file(Totals(self._layout, state))}

    def methods(self, summary: Summary) -> str:
        layout = self._layout
        noise = "" if layout.exact else " and privacy noise together"
        sentences = ["Counts were added up over the sites."]
        if not layout.exact:
            sentences.append("Their 95% intervals cover privacy noise.")
        if self.job.privacy.unit == "person":
            sentences.append(
                "Each person had a weight of one, divided equally among their rows, so counts are "
                "of people and other figures are averages over people."
            )
        if layout.numbers:
            sentences.append(
                "Numbers were clipped to prespecified bounds. Means and standard deviations came "
                "from summed moments, and quartiles from a histogram that was refined twice, with "
                "intervals between order statistics."
            )
        if summary.figures.get("narrowed"):
            sentences.append(
                "Where the bounds were far wider than the values, moments were of values clipped "
                "to a narrower range, chosen from a noisy histogram."
            )
        if layout.described:
            sentences.append(
                "A category's share is of those with a value, and unrecognised cells counted as "
                "missing. Shares have Wilson intervals."
            )
        if layout.described and len(layout.groups) > 2:
            corrected = "" if layout.exact else ", less the expected contribution of noise"
            sentences.append(
                "Standardised differences compare each group with the first, for categorical "
                f"variables by the method of Yang and Dalton (2012){corrected}."
            )
        if layout.described:
            sentences.append(f"Intervals other than for counts are 95%, and cover sampling{noise}.")
        return " ".join(sentences)


def _sums_done(state: Arrays) -> int:
    return int(state[SUMS][0]) if state else 0


def _edges(totals: Totals, name: str, last: bool) -> list[Floats]:
    """Each group's bins for the next sum."""
    seen = [totals.histogram(name, group) for group in range(len(totals.layout.groups))]
    if totals.layout.exact:
        return [bins.exact_edges(it) for it in seen]
    choose = bins.quartile_edges if last else bins.spread_edges
    return [choose(it, seen[0], totals.is_whole(name)) for it in seen]


def _ranges(totals: Totals, name: str) -> list[tuple[float, float]]:
    """Each stratum's range for moments. With noise, all take that of all rows."""
    layout = totals.layout
    ranges = [bins.moment_range(totals.histogram(name, 0))] * layout.strata
    if layout.exact:
        for group in range(1, len(layout.groups)):
            ranges[group - 1] = bins.moment_range(totals.histogram(name, group))
    return ranges
