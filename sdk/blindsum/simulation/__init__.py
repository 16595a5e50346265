"""Running a whole federation on one machine. The engines differ only in where sites run."""

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from blindsum.jobs.errors import JobFailedError
from blindsum.jobs.loading import JobSource, folder_of, held_out_warning, load_with_model
from blindsum.jobs.progress import ProgressDisplay
from blindsum.jobs.results import check_writable, write_checkpoints, write_student
from blindsum.jobs.submission import preview
from blindsum.models.trained import Remote
from blindsum.simulation.federation import Show, SimulatedFederation, site_files
from blindsum.simulation.split import Split
from blindsum.tables import TableSource, table_file
from blindsum.terminal import note, warn
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.results.summary import Summary
from blindsum_common.tabular.reading.form import FormOptions

# So few are all made at once, so that any refusal is heard before training.
_FEW_SITES = 50
# Hidden files, notes, and what Windows and an open workbook leave in a folder.
_NO_SITE = re.compile(r"(\.|~\$).*|readme(\..*)?|thumbs\.db|desktop\.ini|.*\.sas7bcat", re.I)


def simulate(
    job: JobSource,
    sites: Mapping[str, TableSource] | TableSource,
    out: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    engine: Literal["inline", "processes", "ray"] = "inline",
    columns: Sequence[str] | None = None,
    quiet: bool = False,
    misbehave: Mapping[str, str] | None = None,
    split: str | None = None,
    dropout: float = 0.0,
    ray_address: str | None = None,
    form: Mapping[str, Any] | None = None,
    remote: Remote | None = None,
) -> Summary:
    """Run a job, which is a file or a dict, with a site for each of `sites`. Results go to `out`.

    `sites` maps each name to a path, or to a pandas, Polars or Arrow table. It can also be a folder
    with an entry for each site, or one path or table to cut as `split` says.
    `overrides` maps dotted keys to values, as in `{"training.rounds": 50}`. `columns` names the
    columns of tables that have no header, and `form` settles whatever else is in doubt about them,
    as in `{"decimal": "comma"}`. `misbehave` maps sites to ways of going wrong.
    `remote` is the coordinator to fetch a model from, if the job names one by its id.
    Returns the contents of summary.json, as attributes.
    Raises InputError for a bad argument or file, and JobFailedError if the job fails.
    """
    if engine not in ("inline", "processes", "ray"):
        raise InputError(f'There is no engine {engine!r}. Use "inline", "processes" or "ray".')
    if (misbehave and engine != "inline") or (dropout and engine == "processes"):
        raise InputError("--misbehave needs --engine inline, and --dropout inline or ray.")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="blindsum-")))
        loaded = load_with_model(job, overrides, remote, simulated=True)
        options = FormOptions(**{"columns": columns, **(form or {})})
        paths = _paths(sites, split, loaded, options, scratch, stack)
        if (caveat := held_out_warning(loaded, paths)) and not quiet:
            warn(caveat)
        run: Callable[[SimulatedFederation, Path, Show], tuple[Summary, str]]
        if engine == "processes":
            from blindsum.simulation import processes

            if split and loaded.task.executor != "tabular":
                raise InputError("Real daemons can split only a table. Use --engine inline.")
            run = processes.run
        else:
            from blindsum.simulation import inline, misbehaviour, on_ray

            bad = misbehaviour.Misbehaviour(misbehave or {}, paths, dropout)
            run = functools.partial(inline.run, bad=bad)
            if engine == "ray":
                run = functools.partial(on_ray.run, bad=bad, address=ray_address)
        if loaded.vertical and (misbehave or loaded.vertical.score):
            raise InputError(
                "A simulated vertical job can neither misbehave nor score. "
                "To score, submit the job to a coordinator."
            )
        sampled = loaded.training.selected < 1 and not loaded.sites and len(paths) > _FEW_SITES
        lazy = sampled and engine != "processes"
        simulated = SimulatedFederation(
            scratch, loaded, folder_of(job), paths, options, on_demand=lazy, remote=remote
        )
        check_writable(Path(out))
        show: Show = lambda lines, summary: None  # noqa: E731
        if not quiet:
            lines, warnings = preview(simulated.submission, len(paths))
            for line in [*lines, *simulated.consents()]:
                note(line)
            for warning in warnings:
                warn(warning)
            show = stack.enter_context(ProgressDisplay(sys.stderr)).show
        summary, written = run(simulated, Path(out), show)
    if loaded.compression.method == "distill" and summary.state == "finished":
        written += " " + write_student(loaded, folder_of(job), Path(out))
    if loaded.task.kind == "yolo" and summary.state == "finished" and summary.rounds:
        written += " " + write_checkpoints(loaded, Path(out))
    if not quiet:
        note(written)
    if summary.state != "finished":
        raise JobFailedError(summary)
    return summary


def _paths(
    sites: Mapping[str, TableSource] | TableSource,
    split: str | None,
    job: Job,
    options: FormOptions,
    scratch: Path,
    stack: contextlib.ExitStack,
) -> Mapping[str, Path]:
    """Return each site's data as a path. The file of a table lasts as long as `stack`."""
    if isinstance(sites, Mapping):
        if split:
            raise InputError("--split cuts one dataset. Give that with --data, and no --site.")
        return site_files(sites, stack)
    if split:
        whole = stack.enter_context(table_file(sites))
        return Split(split, whole.absolute(), job, options, scratch)
    if not isinstance(sites, str | os.PathLike):
        raise InputError(
            'Give the sites as a dict of names and tables, or one table with split="column:NAME" '
            'or split="even:SITES".'
        )
    entries = [path for path in sorted(Path(sites).iterdir()) if not _NO_SITE.fullmatch(path.name)]
    paths = {path.name if path.is_dir() else Path(path.stem).stem: path for path in entries}
    if len(paths) < len(entries):
        raise InputError(f"Two entries of {sites} would give one site's name. Remove one.")
    return paths
