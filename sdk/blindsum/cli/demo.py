"""`blindsum demo`: three hospitals, played by three daemons, on real data and default settings."""

import contextlib
import csv
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from sklearn.datasets import load_breast_cancer

from blindsum.drafting import draft_job
from blindsum.jobs.progress import ProgressDisplay
from blindsum.jobs.results import check_writable
from blindsum.models import scoring
from blindsum.simulation import processes
from blindsum.simulation.federation import SimulatedFederation
from blindsum.terminal import say
from blindsum_common.errors import BlindsumError
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import Summary, epsilon_text

_SITES = ("north", "south", "west")
_TARGET = "diagnosis"
# Where there is no terminal, the progress bar is printed this many times.
_LINES_OF_ROUNDS, _BAR_WIDTH = 5, 20


def run_demo(out: Path) -> None:
    """Train on three local sites, write the results to `out`, and print the model's scores."""
    check_writable(out)
    say("Three sites train one model on the Wisconsin breast-cancer data, which scikit-learn ships")
    say("(Wolberg, Street and Mangasarian; CC BY 4.0). Only clipped, noised, masked sums leave.")
    say("These are the main events in the coordinator's log:")
    say()
    with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
        job_file, sites, test = _write_inputs(out / "demo-inputs", Path(scratch))
        simulated = SimulatedFederation(Path(scratch), load_job(job_file), job_file.parent, sites)
        summary = _train(simulated, out)
    if summary.state != "finished":
        raise BlindsumError(f"The demo's job {summary.state}: {summary.detail}.")

    result = scoring.evaluate(out, test)
    scores = ", ".join(
        f"{label} {result.metrics[label.lower()]:.3f}" for label in ("AUC", "accuracy")
    )
    options = [word for name, path in sites.items() for word in ("--site", f"{name}={path}")]
    again = ["simulate", job_file, *options, "--out", out / "again", "--set", "privacy.epsilon=1"]
    say()
    say(f"Score on {result.rows} rows that no site had: {scores}")
    say(f"Privacy: {summary.privacy_text()}")
    say(f"The model, its summary and its rounds are in {out}. Try next:")
    # `make demo` runs the command from a virtual environment that need not be active.
    program = "blindsum" if shutil.which("blindsum") else Path(sys.executable).with_name("blindsum")
    for command in (
        ["predict", out, test, "--out", out / "predictions.csv"],
        again,
        ["job", "draft", "YOUR.csv", "--target", "COLUMN", "--dataset", "NAME"],
    ):
        say(f"  {shlex.join(map(str, [program, *command]))}")


def _train(simulated: SimulatedFederation, out: Path) -> Summary:
    """Run the job. The log's line for each round gives way to a progress bar."""
    rounds, is_terminal = simulated.submission.job.training.rounds, sys.stdout.isatty()
    step = max(rounds // _LINES_OF_ROUNDS, 1)

    def show_event(event: processes.Event) -> None:
        if "round" not in event:
            level = "" if event["level"] == "info" else f"{event['level']}: "
            for line in [level + event["event"], *event.get("exception", "").splitlines()]:
                say(f"  {line}")
        elif not is_terminal and event["round"] % step == 0:
            bar = "#" * (_BAR_WIDTH * event["round"] // rounds)
            spent = epsilon_text(event["epsilon"])
            say(f"  [{bar:.<{_BAR_WIDTH}}] round {event['round']}/{rounds}, epsilon {spent}")

    with ProgressDisplay(sys.stdout) if is_terminal else contextlib.nullcontext() as display:

        def show_progress(_: list[str], summary: Summary) -> None:
            if display:
                display.advance(summary)

        summary, _ = processes.run(simulated, out, show_progress, coordinator_log=show_event)
    return summary


def _write_inputs(folder: Path, scratch: Path) -> tuple[Path, dict[str, Path], Path]:
    """Write the job file, each site's table and a test table, and return their paths.

    Every fifth row is for the test. The data are public, so the job is drafted from the rest.
    """
    data = load_breast_cancer()
    rows = [
        [*row, data.target_names[k]] for row, k in zip(data.data.tolist(), data.target, strict=True)
    ]
    training = [row for index, row in enumerate(rows) if index % 5 != 4]
    sites = {name: folder / f"{name}.csv" for name in _SITES}
    tables = {path: training[index :: len(sites)] for index, path in enumerate(sites.values())}
    test, sample, job_file = folder / "test.csv", scratch / "sample.csv", folder / "job.toml"
    folder.mkdir(exist_ok=True)
    for path, table in (tables | {test: rows[4::5], sample: training}).items():
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([[*data.feature_names, _TARGET], *table])
    job_file.write_text(
        draft_job(sample, target=_TARGET, dataset="breast-cancer"), encoding="utf-8"
    )
    return job_file, sites, test
