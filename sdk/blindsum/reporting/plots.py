"""A training job's rounds as pictures, each an SVG file in a data URL."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from blindsum.reporting.drawing import add_legend, data_url, styled
from blindsum_common.results.summary import RoundRecord
from blindsum_common.text import printable

_MOST_LINES = 10
Interval = tuple[float, float]
Series = Mapping[str, Sequence[float | None]]


def plots(rounds: Sequence[RoundRecord]) -> Iterator[tuple[str, str]]:
    """Yield the title and the data URL of each chart that has anything to show."""
    charts: dict[str, Series] = {}
    errors: dict[str, list[Interval | None]] = {}
    for name in dict.fromkeys(name for it in rounds for name in it.metrics):
        title = f"Validation {name}"
        charts[title] = {"": [it.metrics.get(name) for it in rounds]}
        errors[title] = [it.metrics_interval.get(name) for it in rounds]
    scores = rounds[-1].contributions if rounds else {}
    lowest = sorted(scores, key=scores.__getitem__)[:_MOST_LINES]
    charts |= {
        "Change in the weights": {"": [it.step for it in rounds]},
        "Epsilon spent": {"": [it.epsilon for it in rounds]},
        "Sites": {
            "in the sum": [it.sites for it in rounds],
            "dropped": [len(it.dropped) for it in rounds],
        },
        "Seconds": {
            "round": [it.seconds for it in rounds],
            "slowest site": [max(it.site_seconds.values(), default=None) for it in rounds],
        },
        "Traffic so far, MB": {
            "up": [*accumulate(it.bytes_up / 1e6 for it in rounds)],
            "down": [*accumulate(it.bytes_down / 1e6 for it in rounds)],
        },
        "Lowest contribution scores": {
            s: [it.contributions.get(s) for it in rounds] for s in lowest
        },
    }
    for title, series in charts.items():
        if any(value is not None for values in series.values() for value in values):
            yield title, _draw([it.round for it in rounds], series, errors.get(title))


def _draw(rounds: list[int], series: Series, intervals: list[Interval | None] | None) -> str:
    with styled():
        figure = Figure((3.6, 2.3), layout="constrained")
        axes = figure.subplots()
        names = []
        for name, values in series.items():
            if known := [(at, value) for at, value in enumerate(values) if value is not None]:
                axes.plot(
                    [rounds[at] for at, _ in known],
                    [value for _, value in known],
                    marker="." if len(known) < 40 else None,
                    linewidth=1.2,
                )
                names.append(printable(name))
        for round, interval in zip(rounds, intervals or [], strict=False):
            if interval:
                axes.vlines(round, *interval, linewidth=1.2)
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if any(names):
            add_legend(axes, axes.get_lines(), names, fontsize=7)
        return data_url(figure)
