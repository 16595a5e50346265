"""Running a whole federation on one machine. The engines differ only in where sites run."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from blindsum.errors import BlindsumError, InputError
from blindsum.job.load import load_job
from blindsum.summary import Summary
from blindsum_cli.progress import Display
from blindsum_cli.results import check_writable, write_student
from blindsum_cli.simulation.rehearsal import Rehearsal, Show
from blindsum_cli.submission import preview
from blindsum_cli.terminal import note, warn


def simulate(
    job: str | os.PathLike[str],
    sites: Mapping[str, str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    engine: Literal["inline", "processes"] = "inline",
    columns: Sequence[str] | None = None,
    quiet: bool = False,
    misbehave: Mapping[str, str] | None = None,
) -> Summary:
    """Run the job file `job` with one site for each name and path, and write results to `out`.

    `overrides` maps dotted keys to values, as in `{"training.rounds": 50}`. `columns` names the
    columns of tables that have no header. `misbehave` maps sites to ways of going wrong.
    Returns the contents of summary.json, as attributes.
    Raises InputError for a bad argument or file, and BlindsumError if the job fails.
    """
    run: Callable[[Rehearsal, Path, Show], tuple[Summary, str]]
    if engine == "inline":
        from blindsum_cli.simulation import inline, misbehaviour

        run = functools.partial(inline.run, bad=misbehaviour.Misbehaviour(misbehave or {}, sites))
    elif engine == "processes":
        from blindsum_cli.simulation import processes

        if misbehave:
            raise InputError("Real daemons cannot misbehave. Use --engine inline.")
        run = processes.run
    else:
        raise InputError(f'There is no engine {engine!r}. Use "inline" or "processes".')
    paths = {name: Path(path) for name, path in sites.items()}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="blindsum-")))
        loaded = load_job(Path(job), overrides)
        if loaded.vertical and (misbehave or loaded.vertical.score):
            raise InputError(
                "A simulated vertical job can neither misbehave nor score. "
                "To score, submit the job to a coordinator."
            )
        rehearsal = Rehearsal(scratch, loaded, Path(job).parent, paths, columns)
        check_writable(Path(out))
        show: Show = lambda lines, summary: None  # noqa: E731
        if not quiet:
            lines, warnings = preview(rehearsal.submission)
            for line in [*lines, *rehearsal.consents()]:
                note(line)
            for warning in warnings:
                warn(warning)
            show = stack.enter_context(Display(sys.stderr)).show
        summary, written = run(rehearsal, Path(out), show)
    if loaded.compression.method == "distill" and summary.state == "finished":
        written += " " + write_student(loaded, Path(job).parent, Path(out))
    if not quiet:
        note(written)
    if summary.state != "finished":
        raise BlindsumError(f"The job {summary.state}: {summary.detail}.")
    return summary
