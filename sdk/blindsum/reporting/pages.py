"""Filling the report's templates, and escaping whatever a user or a member wrote."""

import re
from collections import Counter
from collections.abc import Sequence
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


def write_report(histories: Sequence[JobHistory], out: Path) -> list[Path]:
    """Write `report.html` and `dpia.md` for some jobs to the folder `out`, and return the paths."""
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
    files = ("report.html", _html, page), ("dpia.md", _markdown, annex_context(histories))
    out.mkdir(parents=True, exist_ok=True)
    for name, escape, context in files:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__ or "", "."),
            finalize=escape,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        text = environment.get_template(f"{name}.jinja").render(**shared, **context)
        write_file(out / name, text)
    return [out / "report.html", out / "dpia.md"]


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
