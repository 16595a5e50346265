"""Filling the report's two templates, and escaping whatever a user or a member wrote."""

import re
from pathlib import Path

import jinja2
from markupsafe import Markup

from blindsum.jobs.progress import SITE_HEADINGS, site_rows
from blindsum.reporting import facts
from blindsum.reporting.history import JobHistory
from blindsum.reporting.plots import plots
from blindsum.simulation.federation import ANALYST
from blindsum_common.results.summary import bytes_text
from blindsum_common.storage.files import write_file
from blindsum_common.text import printable


def write_report(history: JobHistory, out: Path) -> list[Path]:
    """Write `report.html` and `dpia.md` to the folder `out`, and return their paths."""
    job, summary, rounds = history.job, history.summary, history.rounds
    context = {
        "job": job,
        "summary": summary,
        "evidence": history.evidence,
        "simulated": summary.submitter == ANALYST,
        "sites": sorted({*summary.sites, *summary.accepted}),
        "plots": [*plots(rounds)],
        "site_headings": SITE_HEADINGS,
        "site_rows": site_rows(rounds),
        "up": bytes_text(sum(it.bytes_up for it in rounds)),
        "down": bytes_text(sum(it.bytes_down for it in rounds)),
        "seconds": round(sum(it.seconds for it in rounds)),
        "columns": [*facts.columns(job)],
        "flows": [*facts.flows(job, summary)],
        "guarantee": facts.guarantee(job, summary),
        "safeguards": [*facts.safeguards(job)],
        "risks": [*facts.risks(job, summary)],
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, escape in ("report.html", _html), ("dpia.md", _markdown):
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__ or "", "."),
            finalize=escape,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        write_file(out / name, environment.get_template(f"{name}.jinja").render(context))
    return [out / "report.html", out / "dpia.md"]


def _html(value: object) -> str:
    return Markup.escape(printable(str(value)))


def _markdown(value: object) -> str:
    text = re.sub(r"[\\`*_\[\]|#!~$=@]|:(?=//)|(?<=www)\.|^[-+]", r"\\\g<0>", printable(str(value)))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
