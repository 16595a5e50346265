"""What comes before a job is submitted, and spends nothing: its draft and its plan."""

import contextlib
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blindsum.api.federation import Federation
from blindsum.api.options import form_options, texts
from blindsum.drafting.request import DraftRequest, Family, Kind
from blindsum.jobs.loading import JobSource
from blindsum.planning.plan import Plan, plan_job
from blindsum.simulation.federation import site_files
from blindsum.tables import TableSource, table_file
from blindsum_common.results.display import html_box, html_preformatted


@dataclass(frozen=True, repr=False)
class Draft:
    """The text of a job file, whose comments say what to check."""

    text: str

    def to_dict(self) -> dict[str, Any]:
        """Return the job as a new dict, to change, plan, simulate or submit."""
        return tomllib.loads(self.text)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the job file."""
        Path(path).write_text(self.text, encoding="utf-8")

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return html_box("", html_preformatted(self.text.splitlines()))


def draft(
    sample: TableSource = None,
    *,
    kind: Kind = "table",
    dataset: str | None = None,
    target: str | None = None,
    family: Family | None = None,
    time: str | None = None,
    event: str | None = None,
    event_values: Iterable[object] | None = None,
    by: str | None = None,
    person: str | None = None,
    features: Iterable[object] | None = None,
    dictionary: bool = False,
    parties: Mapping[str, TableSource] | None = None,
    id: str | None = None,
    form: Mapping[str, Any] | None = None,
    federation: Federation | None = None,
) -> Draft:
    """Draft a job from a table that is fit to publish, with the options of `job draft`.

    To evaluate, `sample` is a results folder, or with `federation` a job's id.
    """
    with contextlib.ExitStack() as stack:
        request = DraftRequest(
            kind=kind,
            dataset=dataset,
            target=target,
            family=family,
            by=by,
            time=time,
            event=event,
            event_values=texts(event_values),
            person=person,
            features=texts(features),
            dictionary=dictionary,
            parties=site_files(parties or {}, stack),
            id=id,
            connect=federation._remote if federation and kind == "evaluate" else None,
            form=form_options(form),
        )
        path = None if sample is None else stack.enter_context(table_file(sample, "the sample"))
        return Draft(request.draft(path))


def plan(
    job: JobSource,
    sizes: Iterable[int] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    sample: TableSource = None,
    event_rate: float | None = None,
    bandwidth: float = 100,
    latency: float = 30,
    speed: float | None = None,
    form: Mapping[str, Any] | None = None,
    federation: Federation | None = None,
) -> Plan:
    """Estimate a job's noise or its intervals, epsilon, traffic and time, as `job plan` does.

    `sizes` has each site's rows. With `federation`, the plan allows for its unconfirmed sites.
    """
    with contextlib.ExitStack() as stack:
        path = None if sample is None else stack.enter_context(table_file(sample, "the sample"))
        found = plan_job(
            job,
            overrides,
            federation._remote() if federation else None,
            sizes=texts(sizes),
            bandwidth=bandwidth,
            latency=latency,
            speed=speed,
            sample=path,
            event_rate=event_rate,
            form=form_options(form),
        )
    if path is None or isinstance(sample, str | os.PathLike):
        return found
    # The plan names the file that it read, which was a temporary one.
    return replace(found, lines=[it.replace(str(path), "the sample") for it in found.lines])
