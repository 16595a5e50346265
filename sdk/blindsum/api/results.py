"""A job's results as typed values, and the report of some results."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path

from blindsum.api.rows import CalibrationRow, CurveRow, DescriptionRow, EstimateRow, EvaluationRow
from blindsum.api.table import RowT, Table
from blindsum.reporting.history import JobHistory
from blindsum.reporting.pages import Report, exhibits_html, make_report
from blindsum_common.algorithms.description.algorithm import DESCRIPTION_FILE
from blindsum_common.algorithms.regression.estimates import ESTIMATES_FILE
from blindsum_common.algorithms.survival.curves import CURVES_FILE
from blindsum_common.algorithms.validation.tables import CALIBRATION_FILE, EVALUATION_FILE
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.results.display import html_box
from blindsum_common.results.summary import RoundRecord, Summary, epsilon_text
from blindsum_common.text import printable

_ROUND_COLUMNS = "round", "sites", "seconds", "bytes_up", "bytes_down", "epsilon", "metrics"


class Results:
    """The summary, rounds and tables of one job. Asking for a table that it lacks is an error."""

    def __init__(self, history: JobHistory, folder: Path | None = None) -> None:
        self._history = history
        self.folder = folder  # None unless they were fetched to a folder, or loaded from one.

    @property
    def summary(self) -> Summary:
        """The job's state, privacy cost and scores."""
        return self._history.summary

    @property
    def rounds(self) -> Table[RoundRecord]:
        """The record of each round."""
        rounds = self._history.rounds
        return Table(
            RoundRecord, rounds, _ROUND_COLUMNS, {"epsilon": spent_text, "metrics": _metrics_text}
        )

    @property
    def description(self) -> Table[DescriptionRow]:
        """The counts, means, quantiles and shares of a job of kind "describe"."""
        return self._table(DESCRIPTION_FILE, DescriptionRow)

    @property
    def estimates(self) -> Table[EstimateRow]:
        """The coefficients and ratios of a regression, or of a survival job with covariates."""
        return self._table(ESTIMATES_FILE, EstimateRow)

    @property
    def curves(self) -> Table[CurveRow]:
        """The Kaplan-Meier curves of a survival job."""
        return self._table(CURVES_FILE, CurveRow)

    @property
    def evaluation(self) -> Table[EvaluationRow]:
        """The metrics of a job of kind "evaluate"."""
        return self._table(EVALUATION_FILE, EvaluationRow)

    @property
    def calibration(self) -> Table[CalibrationRow]:
        """The calibration curves of a job of kind "evaluate"."""
        return self._table(CALIBRATION_FILE, CalibrationRow)

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.summary.lines()))

    def _repr_html_(self) -> str:
        if self._history.job.task.has_model or not self._history.tables:
            return self.summary._repr_html_()
        # The tables and figures have all that the headlines and scores say.
        brief = self.summary.model_copy(update={"headlines": [], "metrics": {}})
        return html_box("", brief._repr_html_(), exhibits_html(self._history))

    def _table(self, file: str, row_type: type[RowT]) -> Table[RowT]:
        history, summary = self._history, self.summary
        if history.denial:
            raise BlindsumError(history.denial)
        if file not in history.tables:
            others = ", ".join(Path(it).stem for it in history.tables) or "no tables"
            raise InputError(
                f"The results of {summary.id} have no {Path(file).stem}. The job is of kind "
                f'"{history.job.task.kind}", its state is {summary.state}, and it has {others}.'
            )
        try:
            return Table(row_type, history.rows(file, row_type), [*row_type.model_fields])
        except (ValueError, csv.Error):
            raise InputError(f"{file} of {summary.id} was changed. Fetch it again.") from None


def load_results(folder: str | os.PathLike[str]) -> Results:
    """Read the folder that `simulate` or `Job.fetch` wrote."""
    return Results(JobHistory.read(Path(folder)), Path(folder))


def report(results: Iterable[Results | str | os.PathLike[str]]) -> Report:
    """Return the report of some results, or of their folders, in the order given."""
    given = [results] if isinstance(results, Results | str | os.PathLike) else results
    loaded = (it if isinstance(it, Results) else load_results(it) for it in given)
    return make_report([it._history for it in loaded])


def spent_text(epsilon: float | None) -> str:
    """Format the epsilon that a job has spent."""
    return "no DP" if epsilon is None else epsilon_text(epsilon)


def _metrics_text(metrics: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {it:.4g}" for name, it in metrics.items() if it is not None)
