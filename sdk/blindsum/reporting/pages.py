"""Filling the report's templates, and escaping whatever a user or a member wrote."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from blindsum.jobs.progress import SITE_HEADINGS, site_rows
from blindsum.reporting import facts
from blindsum.reporting.annex import annex_context
from blindsum.reporting.exhibits import Remark
from blindsum.reporting.history import JobHistory
from blindsum.reporting.methods import methods_paragraph
from blindsum.reporting.plots import plots
from blindsum.reporting.results import exhibits_of
from blindsum_common.errors import InputError
from blindsum_common.results.summary import bytes_text
from blindsum_common.storage.files import write_file
from blindsum_common.text import listing, printable


@dataclass(frozen=True, repr=False)
class Report:
    """The page of results and methods for some jobs, and their annex for a DPIA in Markdown."""

    html: str
    annex: str

    def save(self, out: str | os.PathLike[str]) -> list[Path]:
        """Write `report.html` and `dpia.md` to the folder `out`, and return their paths."""
        Path(out).mkdir(parents=True, exist_ok=True)
        write_file(page := Path(out, "report.html"), self.html)
        write_file(annex := Path(out, "dpia.md"), self.annex)
        return [page, annex]

    def __repr__(self) -> str:
        return "<Report: display it in a notebook, or call save(folder)>"

    def _repr_html_(self) -> str:
        """Show the page in a frame that runs no scripts, and keeps its style from the notebook."""
        style = "width: 100%; height: 45rem; border: 1px solid #d5dbe1; background: white"
        page = Markup.escape(self.html)
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{page}"></iframe>'


def write_report(histories: Sequence[JobHistory], out: Path) -> list[Path]:
    """Write `report.html` and `dpia.md` for some jobs to the folder `out`, and return the paths."""
    return make_report(histories).save(out)


def make_report(histories: Sequence[JobHistory]) -> Report:
    """Return the report of some jobs, in the order given."""
    if not histories:
        raise InputError("A report needs at least one job.")
    for job_id, count in Counter(it.summary.id for it in histories).items():
        if count > 1:
            raise InputError(f"The job {job_id} is named twice. Name each job once.")
    several = len(histories) > 1
    datasets = listing([*dict.fromkeys(it.job.dataset for it in histories)], 5)
    shared = {
        "title": f"Study of {datasets}" if several else histories[0].summary.name,
        "combined": facts.combined_guarantee(histories) if several else "",
    }
    numbers = Counter[str]()
    page = {
        "sections": [_section(it, numbers) for it in histories],
        "site_headings": SITE_HEADINGS,
    }
    return Report(
        _render("report.html", _html, **shared, **page),
        _render("dpia.md", _markdown, **shared, **annex_context(histories)),
    )


def exhibits_html(history: JobHistory) -> str:
    """Return a job's tables and figures, as the report has them, to go inside another page."""
    return _render("exhibits.html", _html, exhibits=exhibits_of(history))


def _render(name: str, escape: Callable[[object], str], /, **context: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        finalize=escape,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"{name}.jinja").render(**context)


def _section(history: JobHistory, numbers: Counter[str]) -> dict[str, object]:
    """One job's part of the page. `numbers` counts the tables and the figures so far."""
    job, summary, rounds = history.job, history.summary, history.rounds
    exhibits = []
    for it in exhibits_of(history):
        label = ""
        if not isinstance(it, Remark) and it.numbered:
            numbers[it.kind] += not it.continued
            label = f"{it.kind} {numbers[it.kind]}{', continued' if it.continued else ''}."
        exhibits.append((label, it))
    return {
        "job": job,
        "summary": summary,
        "evidence": history.evidence,
        "simulated": history.simulated,
        "exhibits": exhibits,
        "methods": methods_paragraph(history),
        "plots": [*plots(rounds)] if job.task.has_model else [],
        "site_rows": site_rows(rounds),
        "up": bytes_text(sum(it.bytes_up for it in rounds)),
        "down": bytes_text(sum(it.bytes_down for it in rounds)),
        "seconds": round(sum(it.seconds for it in rounds)),
        "columns": [*facts.columns(job)],
        "guarantee": facts.guarantee(job, summary),
        "safeguards": [*facts.safeguards(job)],
        "risks": [*facts.risks(job, summary)],
    }


def _html(value: object) -> str:
    return Markup.escape(printable(str(value)))


def _markdown(value: object) -> str:
    text = re.sub(r"[\\`*_\[\]|#!~$=@]|:(?=//)|(?<=www)\.|^[-+]", r"\\\g<0>", printable(str(value)))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
