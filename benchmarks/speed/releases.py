"""The stroke example, run by this checkout and by an earlier commit with the same commands."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trial import HERE, Trial

sys.path += [str(HERE.parent), str(HERE.parents[1] / "tests")]
from harness import EXAMPLES, module, write_rows

from support.relay import Relay

BASELINE = "53b5b1b"
JOB = EXAMPLES / "stroke" / "job.toml"


@dataclass(frozen=True)
class Release:
    """A version of Blindsum: its command's module, and the folders of its packages."""

    program: str
    folders: Sequence[Path]
    confirms_peers: bool

    def command(self, *words: object) -> list[str]:
        return [sys.executable, "-m", self.program, *map(str, words)]

    @property
    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": os.pathsep.join(map(str, self.folders))}

    def run(self, *words: object) -> str:
        environment = os.environ | self.environment
        done = subprocess.run(self.command(*words), env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{self.program} failed:\n{done.stderr[-3000:]}")
        return done.stdout


def both(peers: Path) -> list[Release]:
    """Return this checkout, and the baseline, which is unpacked from its history."""
    root, old = HERE.parents[1], peers / BASELINE
    archive = subprocess.check_output(["git", "archive", BASELINE], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(old, filter="data")
    shared = ["common", "server", "client"]
    return [
        Release("blindsum", [root / name for name in (*shared, "sdk")], True),
        Release("blindsum_cli", [old / name for name in (*shared, "cli")], False),
    ]


def stroke_job(trial: Trial, release: Release, source: Path, delay: float) -> float:
    """Return the seconds from submission to model, with eight daemons that dial through a relay."""
    server, lead = trial.folder / "coordinator", trial.folder / "lead"
    prepare = [sys.executable, JOB.with_name("prepare.py"), source, trial.folder]
    subprocess.run(prepare, check=True, stdout=subprocess.DEVNULL)
    release.run("server", "init", server, "--host", "127.0.0.1", "--port", trial.port)
    trial.start(release.command("server", "run", server), server=True, **release.environment)

    def join(folder: Path, role: str) -> Path:
        invite = folder.with_suffix(".invite")
        release.run("server", "invite", server, folder.name, "--role", role, "--out", invite)
        release.run("client", "join", folder, invite)
        return folder

    join(lead, "analyst")
    tables = sorted((trial.folder / "sites").iterdir())
    sites = [join(trial.folder / table.stem, "site") for table in tables]
    for site, table in zip(sites, tables, strict=True):
        release.run("client", "add", site, "stroke", table, "--epsilon", 10)
    if release.confirms_peers:
        listed = json.loads(release.run("client", "trust", sites[0], "--json"))["federation"]
        for site in sites:
            release.run("client", "trust", site, "--federation", listed)
    with Relay(trial.port, delay=delay) as relay:
        for site in sites:
            member = json.loads((site / "member.json").read_text())
            member["address"] = f"127.0.0.1:{relay.port}"
            (site / "member.json").write_text(json.dumps(member))
            trial.start(release.command("client", "run", site), **release.environment)
        trial.wait(lambda: all("connected to" in trial.log(n + 1) for n in range(len(sites))))
        began = time.monotonic()
        job_id = release.run("job", "submit", JOB, "--as", lead).strip()
        trial.wait(lambda: " rounds | " in trial.log(0)[-2000:])
        release.run("job", "fetch", job_id, "--as", lead, "--out", trial.folder / "results")
        seconds = time.monotonic() - began
    _require_whole(trial.folder / "results", len(sites))
    return seconds


def hospitals(trial: Trial, release: Release, source: Path) -> float:
    """Return the processor seconds that a simulation takes, with each hospital as a site."""
    names, rows = module(JOB.with_name("prepare.py")).read(source)
    training = [row for number, row in enumerate(rows) if number % 5 != 4]
    data = write_rows(trial.folder / "all.csv", [names, *training])
    words = ["simulate", JOB, "--data", data, "--split", "column:HOSPNUM"]
    words += ["--set", f"training.rounds={trial.rounds}"]
    command = release.command(*words, "--out", trial.folder / "results")
    with (trial.folder / "0.log").open("w") as log:
        environment = os.environ | release.environment | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{release.program} failed:\n{trial.log(0)[-3000:]}")
    _require_whole(trial.folder / "results", trial.sites)
    return used.ru_utime + used.ru_stime


def _require_whole(results: Path, sites: int) -> None:
    summary = json.loads((results / "summary.json").read_text())
    if summary["rounds"] < summary["rounds_planned"] or len(summary["sites"]) < sites:
        raise RuntimeError(f"The job went without some of its rounds or sites: {summary}")
