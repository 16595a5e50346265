"""Make the archive of a federation as release 53b5b1b left it. Only that release's code runs.

    mkdir OLD && git archive 53b5b1b | tar -x -C OLD
    PYTHONPATH=OLD/common:OLD/client:OLD/server:OLD/cli:OLD/tests \\
        python tests/upgrade/make_fixtures.py OLD

Three sites finish one job, and are copied in the middle of a second as a power cut would leave
them. The data are synthetic, and their paths are relative. Every certificate expires within
seconds, so that no test can come to depend on the date.
"""

import asyncio
import contextlib
import dataclasses
import datetime
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from blindsum.identity import fingerprint
from blindsum_cli.main import app
from blindsum_cli.results import write_results
from blindsum_cli.simulation.rehearsal import enrol
from blindsum_client.ledger import Dataset, Ledger
from blindsum_client.pins import Pins, save_pins
from blindsum_server.registry import Registry
from blindsum_server.store import open_store
from in_process import Federation
from studies import table_study, write_table
from typer.testing import CliRunner

from blindsum_server import authority
from blindsum_server.folder import ServerFolder

ARCHIVE = Path(__file__).absolute().with_name("53b5b1b.tar.xz")
SITES = "abc"
ROUNDS = 8


def run(*words):
    done = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def require_release(source):
    for name, module in [*sys.modules.items()]:
        if name.startswith("blindsum") or name in ("in_process", "studies"):
            place = Path(module.__file__ or module.__path__[0]).resolve()
            assert place.is_relative_to(source), f"{name} was imported from {place}"


def other_datasets():
    """They have the forms that a site used to guess for each job."""
    rows = [
        f"k{n // 2};{20 + n};{n / 8:.3f};Orléans {n % 3}\n".replace(".", ",") for n in range(60)
    ]
    Path("visits.csv").write_bytes("".join(["dossier;âge;dose;unité\n", *rows]).encode("cp1252"))
    Path("bare.csv").write_text("".join(f"{30 + n % 7},{n % 2}\n" for n in range(40)))
    return [
        Dataset("visits", "visits.csv", "dossier", None, 5, 1e-5),
        Dataset("bare", "bare.csv", None, ["age", "outcome"], 2, 1e-4),
        Dataset("copy", "a.csv", None, None, 10, 1e-4),
        Dataset("retired", None, None, None, 1, 1e-4),
    ]


def set_up():
    authority._AUTHORITY_LIFE = datetime.timedelta(seconds=5)
    ServerFolder(Path("coordinator")).create(["127.0.0.1"], 50051)
    with Path("coordinator/server.toml").open("a") as file:
        file.write("certificate_days = 5e-5\n")
    server = ServerFolder(Path("coordinator"))
    registry = Registry(server, engine := open_store(server))
    sites = {name: enrol(registry, Path(name), name, "site") for name in SITES}
    engine.dispose()
    keys = {name: fingerprint(site.identity().public) for name, site in sites.items()}
    save_pins(sites["a"].pins, Pins(peers={name: keys[name] for name in "bc"}))
    for name, site in sites.items():
        with contextlib.closing(Ledger(site.ledger)) as ledger:
            ledger.add(Dataset("clinic", f"{name}.csv", None, None, 10, 1e-4))
            for dataset in other_datasets() if name == "a" else ():
                ledger.add(dataset)
    return server, sites


def facts_of(site):
    with contextlib.closing(Ledger(site.ledger)) as ledger:
        accounts = [it for budget in ledger.budgets() for it in budget.accounts]
    return {
        "budgets": json.loads(run("client", "budget", site.path, "--json")),
        "accounts": [dataclasses.asdict(account) for account in accounts],
        "head": json.loads(run("audit", "head", site.path)),
    }


async def two_jobs(federation, out):
    async with federation.running():
        finished = await federation.submit()
        assert (await federation.until_ended(finished)).state == "finished"
        write_results(Path("results"), federation.files.items())
        interrupted = await federation.submit()
        await federation.until(interrupted, lambda summary: summary.rounds >= 3)
        # Nothing is awaited from here on, so all of this sees one moment.
        summary = federation.coordinator.summary(interrupted)
        assert summary.rounds < ROUNDS - 2
        run("client", "backup", "a", "--out", "a.backup")
        run("server", "backup", "coordinator", "--out", "coordinator.backup")
        facts = {
            "finished": finished,
            "interrupted": summary.model_dump(include={"id", "rounds", "epsilon"}),
            "coordinator": {"head": json.loads(run("audit", "head", "coordinator"))},
            **{name: facts_of(site) for name, site in federation.folders.items()},
        }
        Path("facts.json").write_text(json.dumps(facts, indent=1, default=bytes.hex))
        shutil.copytree(".", out, ignore=shutil.ignore_patterns("*-shm", "tmp*"))


def without_owner(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main(source):
    require_release(source)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        (live := Path(scratch, "live")).mkdir()
        out = Path(scratch, "out")
        with contextlib.chdir(live):
            job, tables = table_study(live, SITES)
            federation = Federation(job, tables, {"training.rounds": ROUNDS})
            federation.rehearsal.server, federation.folders = set_up()
            asyncio.run(two_jobs(federation, out))
        with contextlib.chdir(out):
            write_table(Path("new.csv"), rows=20, seed=9)
            run("predict", "results", "new.csv", "--out", "predictions.csv")
        require_release(source)
        for path in filter(Path.is_file, out.rglob("*")):
            for place in (scratch, source, sys.prefix, ARCHIVE.parent):
                assert str(place).encode() not in path.read_bytes(), f"{path} names {place}"
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in sorted(out.iterdir()):
                archive.add(path, path.name, filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
