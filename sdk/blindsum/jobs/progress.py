"""Showing a job as it runs: a bar on a terminal, a line for each round elsewhere."""

import contextlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Self, TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

from blindsum.terminal import note, warn
from blindsum_common.results.summary import RoundRecord, Summary, epsilon_text
from blindsum_common.text import aligned, printable

SITE_HEADINGS = "site", "rounds", "dropped", "median seconds", "contribution"


class ProgressDisplay(contextlib.AbstractContextManager["ProgressDisplay"]):
    """Shows a job's rounds, refusals and warnings as they arrive, and keeps the records."""

    def __init__(self, stream: TextIO, *, json: bool = False) -> None:
        self._stream = stream
        self._json = json
        self._refusals_shown: set[str] = set()
        self._warned: set[str] = set()
        self._detail = ""
        self.records: list[RoundRecord] = []
        self._bar = None
        if stream.isatty() and not json:
            self._bar = Progress(
                "round",
                MofNCompleteColumn(),
                BarColumn(),
                TimeRemainingColumn(),
                TextColumn("{task.description}", markup=False),
                console=Console(file=stream),
            )
            self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, lines: Iterable[str], summary: Summary) -> None:
        """Show new lines of `rounds.jsonl`, and whatever has changed in the summary."""
        if not summary.ended:  # Whoever ends the display prints the last summary in full.
            for site in sorted(summary.refusals.keys() - self._refusals_shown):
                note(f"{site} refused ({summary.refusals[site]})")
            self._refusals_shown |= summary.refusals.keys()
            if summary.detail and summary.detail != self._detail and not self._bar:
                note(summary.detail)
            self._detail = summary.detail
            for text in sorted({*summary.warnings.values()} - self._warned):
                warn(text)
            self._warned = {*summary.warnings.values()}
        for line in lines:
            record = RoundRecord.model_validate_json(line)
            self.records.append(record)
            if self._json:
                print(record.model_dump_json(), file=self._stream, flush=True)
            elif not self._bar:
                print(printable(record.line(summary.rounds_planned)), file=self._stream, flush=True)
            elif record.metrics or record.dropped:
                note(record.line(summary.rounds_planned))
        self.advance(summary)

    def advance(self, summary: Summary) -> None:
        """Move the bar, if there is one, and print nothing else."""
        if self._bar:
            spent = "" if summary.epsilon is None else f"epsilon {epsilon_text(summary.epsilon)}"
            self._bar.update(
                self._task,
                total=summary.rounds_planned,
                completed=summary.rounds,
                description=printable(summary.detail if summary.state == "waiting" else spent),
            )


def follow(
    news: Iterable[tuple[list[str], Summary]], stream: TextIO, *, json: bool = False
) -> Summary:
    """Show a job's updates until they end, then a table of sites, and return the last summary."""
    with ProgressDisplay(stream, json=json) as display:
        for lines, summary in news:
            display.show(lines, summary)
    if display.records and not json:
        for line in aligned([SITE_HEADINGS, *site_rows(display.records)]):
            note(line)
    return summary


def site_rows(records: Sequence[RoundRecord]) -> list[list[str]]:
    """Return a row for each site, with the columns of `SITE_HEADINGS`."""
    joined = Counter(site for record in records for site in record.participants)
    dropped = Counter(site for record in records for site in record.dropped)
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    for record in records:
        for site, taken in record.site_seconds.items():
            seconds[site].append(taken)
    scores = records[-1].contributions if records else {}
    return [
        [
            site,
            str(joined[site]),
            str(dropped[site]),
            f"{statistics.median(seconds[site]):.2f}" if seconds[site] else "",
            f"{scores[site]:.2f}" if site in scores else "",
        ]
        for site in sorted(joined | dropped)
    ]
