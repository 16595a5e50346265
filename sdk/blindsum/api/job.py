"""A job at a coordinator: following it, ending it and fetching its results."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from blindsum.api.results import Results, load_results
from blindsum.jobs.errors import JobFailedError, WaitTimeoutError
from blindsum.jobs.remote import CoordinatorClient
from blindsum.reporting.history import JobHistory
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.results.display import html_box, html_lines
from blindsum_common.results.summary import RoundRecord, Summary
from blindsum_common.text import printable


@dataclass(frozen=True, repr=False)
class Progress:
    """A job's latest summary, and the rounds that have finished since the last update."""

    summary: Summary
    new_rounds: Sequence[RoundRecord]

    def __repr__(self) -> str:
        return printable(self.summary.lines()[0])

    def _repr_html_(self) -> str:
        summary = self.summary
        bar = f'<progress value="{summary.rounds}" max="{summary.rounds_planned}"></progress>'
        lines = [*filter(None, [summary.detail]), f"Privacy: {summary.privacy_text()}"]
        lines += [f"Warning: {it}" for it in summary.warnings.values()]
        return html_box(summary.lines()[0], bar, html_lines(lines))


class Job:
    """A job that was submitted. It runs at the coordinator, whatever becomes of this process."""

    def __init__(
        self,
        remote: Callable[[], CoordinatorClient],
        id: str,
        notes: Sequence[str] = (),
        warnings: Sequence[str] = (),
    ) -> None:
        self._remote = remote
        self.id = id
        # What `job submit` prints: the job's privacy and traffic, and any doubts about it.
        self.notes, self.warnings = [*notes], [*warnings]

    def status(self) -> Summary:
        """Ask where the job stands."""
        return self._remote().status(self.id)

    def progress(self, timeout: float | None = None) -> Iterator[Progress]:
        """Yield an update whenever the job changes, from its first round until it ends.

        This outlasts a restart of the coordinator. Raises WaitTimeoutError if the job has not
        ended after `timeout` seconds.
        """
        seconds = math.inf if timeout is None else timeout
        if not seconds >= 0:
            raise InputError(f"The timeout is {timeout}. Give seconds from 0, or None.")
        summary, seen = self.status(), 0
        # A job that has ended gives its rounds, however little time is allowed.
        updates = self._remote().watch(self.id, timeout=math.inf if summary.ended else seconds)
        for lines, summary in updates:
            seen += len(lines)
            yield Progress(summary, [*map(RoundRecord.model_validate_json, lines)])
        if not summary.ended or seen < summary.rounds:
            raise WaitTimeoutError(
                f"Stopped waiting after {seconds:g} s, at {printable(summary.lines()[0])}. "
                "The job goes on. Wait again, or cancel it."
            )

    def wait(
        self, timeout: float | None = None, on_progress: Callable[[Progress], object] | None = None
    ) -> Summary:
        """Wait until the job has finished, and return its summary.

        Raises JobFailedError if it failed or was cancelled, and WaitTimeoutError after `timeout`
        seconds. Neither a timeout nor an interrupt stops the job.
        """
        try:
            for update in self.progress(timeout):
                if on_progress:
                    on_progress(update)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The job {self.id} goes on. Wait again, or cancel it.")
            raise
        if update.summary.state != "finished":
            raise JobFailedError(update.summary)
        return update.summary

    def cancel(self) -> Summary:
        """End the job, keeping its model so far. What sites have spent stays spent."""
        return self._remote().cancel(self.id)

    def delete(self) -> None:
        """Remove an ended job of your own, with its results, for good. No budget comes back."""
        self._remote().delete(self.id)

    def results(self) -> Results:
        """Return the job's summary, rounds and tables so far, without its model or any file."""
        return Results(JobHistory.ask(self._remote(), self.id))

    def fetch(self, out: str | os.PathLike[str] | None = None) -> Results:
        """Write the job's results so far to a folder, by default one named by its id.

        If the job has no model or tables and the folder has another's, those are kept, and this
        raises BlindsumError.
        """
        folder = Path(self.id if out is None else out)
        summary, done = self._remote().download(self.id, folder)
        results = load_results(folder)
        if results.summary != summary:
            raise BlindsumError(done)
        return results

    def __repr__(self) -> str:
        return "\n".join(map(printable, [f"Job {self.id}", *self._lines()]))

    def _repr_html_(self) -> str:
        return html_box(f"Job {self.id}", html_lines(self._lines()))

    def _lines(self) -> list[str]:
        return [*self.notes, *(f"Warning: {it}" for it in self.warnings)]
