"""A site whose jobs are charged by the real gate, with no data and no coordinator behind it."""

import contextlib
import gc
import json
import types

from typer.testing import CliRunner

from blindsum.cli.main import app
from blindsum.simulation.federation import enrol
from blindsum_client.daemon.admission import Terms, new_account
from blindsum_client.privacy.gate import Gate
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.job.kinds import queries_of
from blindsum_common.job.spec import Job
from blindsum_common.v1.sum_pb2 import Plan
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store

TASK = {"target": "y", "classes": [0, 1], "columns": {"x": {"min": 0, "max": 1}}}


def command(*words, status=0):
    """Run `blindsum` in this process, and return all that it printed."""
    done = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    output = done.output
    del done
    gc.collect(1)  # A command leaves its ledger open until its process ends.
    return output


def shown(folder, dataset="clinic", *options):
    return json.loads(command("client", "budget", folder.path, dataset, "--json", *options))[0]


def new_site(root):
    server = ServerFolder(root / "coordinator")
    server.create(["127.0.0.1"], 50051)
    engine = open_store(server)
    folder = enrol(Registry(server, engine), root / "a", "a", "site")
    engine.dispose()
    return folder


def opened(folder):
    return contextlib.closing(Ledger(folder.ledger))


def lose(folder, *patterns):
    gc.collect()
    for pattern in patterns:
        for path in folder.path.glob(pattern):
            path.unlink()


def terms_of(dataset="clinic", training=None, **privacy):
    """Unless told otherwise, a short job that costs what a default one does: nine fit in 10."""
    privacy = privacy or {"epsilon": 3, "sample_rate": 1}
    settings = {"training": {"rounds": 4} if training is None else training, "privacy": privacy}
    return Terms.of(Job.model_validate({"name": "j", "dataset": dataset, "task": TASK} | settings))


class Accepted:
    """A job that a ledger has accepted. `gate` is the one that charges a real job's releases."""

    def __init__(self, ledger, job_id, terms):
        self.queries = queries_of(terms.job)
        study = types.SimpleNamespace(
            id=job_id, job=terms.job, digest=b"digest", queries=self.queries
        )
        budget = ledger.budget(terms.job.dataset)
        account = new_account(study, terms, budget)
        account = ledger.reserve(account, terms.calibration, budget.dataset.unit)
        self.ledger, self.id, self.terms = ledger, job_id, terms
        self.gate = Gate("a", study, terms.calibration, ledger, account, None)

    def release(self, name):
        """Pay for one run of the query of this name."""
        query = self.queries[name]
        mechanism = self.gate._mechanism(query, self.terms.calibration.noise[name])
        for part in query.parts_charged(self.terms.job.privacy):
            self.gate._charge(part, mechanism, name, Plan(queries=[name]))

    def run(self, rounds=None, units=5000):
        """Make all the releases that the job plans, or only its first rounds, and end it."""
        self.gate.declare(units)
        planned = {name: query.runs for name, query in self.queries.items()}
        for name, runs in (planned if rounds is None else {TRAINING: rounds}).items():
            for _ in range(runs):
                self.release(name)
        self.ledger.end(self.id)


def spend(folder, job_id, terms=None):
    with opened(folder) as ledger:
        Accepted(ledger, job_id, terms or terms_of()).run()
