"""What must hold after every step of a simulated run.

Each rule is about messages sent, totals opened and transactions committed, so it is checked at each
of those. Databases are read with connections of their own, which see only what is durable.
"""

import functools
import hashlib
import json
import sqlite3
from collections import Counter, defaultdict

import numpy as np

from blindsum_common.privacy.accounting import Gaussian
from blindsum_common.privacy.calibration import local_training

COORDINATOR = "coordinator"
_divergence = functools.cache(Gaussian.divergence)


class Checker:
    """Watches one run, and lists the rules that it breaks."""

    def __init__(self, scenario, loop):
        self.violations = []
        self.seen = Counter()  # What the run covered.
        self.trace = hashlib.sha256()
        self.summary = None  # As last committed.
        self._scenario = scenario
        self._loop = loop
        paths = {name: folder.ledger for name, folder in scenario.sites.items()}
        paths[COORDINATOR] = scenario.server.database
        self._databases = {name: sqlite3.connect(path) for name, path in paths.items()}
        self._plans = {}  # By site and sum number.
        self._integers = defaultdict(list)  # Before masking, by site and sum number.
        self._answers = {}
        self._released = defaultdict(Counter)  # By site and query.
        self._mechanisms = defaultdict(Counter)  # By site, and then part and mechanism.
        self._declared, self._rows = {}, {}  # By site.
        self._epsilons = Counter()  # What each site had reported at its last upload.
        self._reported = Counter()
        self._opened_epsilon = 0.0
        self._rounds = []
        self._step, self._passed = None, set()
        self._may_rewind = False

    def close(self):
        for database in self._databases.values():
            database.close()

    def require(self, holds, rule, detail=""):
        if not holds:
            self.violations.append(f"{rule} (at {self._loop.now:.3f} s) {detail}")

    def note(self, *event):
        self.trace.update(repr((self._loop.now, *event)).encode())

    def computed(self, site, rows):
        """A site's worker computes on a table of so many rows. Every change of data adds one."""
        self.require(self._rows.setdefault(site, rows) == rows, "a job saw two versions", site)

    def masked(self, site, plan, integers):
        self._plans[site, plan.number] = plan
        self._integers[site, plan.number].append(integers)
        self.note(site, plan.number, integers.tobytes())

    def sent_up(self, process, message):
        site = process.name
        for frame in (message, *message.following):
            part = frame.contribution
            step = part.WhichOneof("step")
            self.note(site, frame.WhichOneof("body"), step, part.number)
            self._reported[site] = max(self._reported[site], frame.status.epsilon)
            if step == "keys" and part.keys.units:
                self._released[site]["size"] = 1
                self._declared[site] = part.keys.units
                self._check_ledger(site)
            if step in ("shares", "upload", "agreement", "opening"):
                key, answer = (
                    (site, part.number, step, part.upload.offset),
                    part.SerializeToString(),
                )
                if step == "upload" and not part.upload.offset and key not in self._answers:
                    self._count_release(site, self._plans[site, part.number])
                same = self._answers.setdefault(key, answer) == answer
                self.require(same, "a sum number was answered twice", key)

    def sent_down(self, site, message):
        for frame in (message, *message.following):
            self.note(COORDINATOR, site, frame.WhichOneof("body"), frame.instruction.number)

    def planned(self, plan):
        """The coordinator asks for a sum. Asking for a new one says that it has stored the last."""
        step = plan.round, *plan.queries
        self.require(step not in self._passed, "a stored total was asked for again", step)
        if self._step and step != self._step:
            self._passed.add(self._step)
            stored = self.summary["epsilon"] or 0.0
            self.require(stored >= self._opened_epsilon, "the summary understates epsilon")
        self._step = step

    def opened(self, plan, survivors, total):
        parts = [np.concatenate(self._integers[site, plan.number]) for site in survivors]
        expected = np.sum(parts, axis=0, dtype=total.dtype)
        self.require(np.array_equal(total, expected), "a total is not its survivors' sum")
        self.require(len(survivors) >= self._scenario.job.min_sites, "too few sites in a total")
        self._opened_epsilon = max(self._epsilons[site] for site in survivors)
        self.seen["all-or-nothing totals" if plan.all_or_nothing else "threshold totals"] += 1
        self.seen["totals with dropouts"] += len(survivors) < len(plan.roster)

    def committed(self, name):
        if name != COORDINATOR:
            self._check_ledger(name)
            return
        database = self._databases[COORDINATOR]
        rounds = database.execute("SELECT round, record FROM rounds ORDER BY round").fetchall()
        if self._may_rewind and len(rounds) < len(self._rounds):
            self._rounds, self._may_rewind = self._rounds[:-1], False
        self.require(rounds[: len(self._rounds)] == self._rounds, "a finished round was undone")
        self._rounds = rounds
        for text, index in database.execute("SELECT summary, checkpoints FROM jobs").fetchall():
            before, self.summary = self.summary, json.loads(text)
            self.checkpoints = json.loads(index)["entries"]
            numbers = [number for number, _ in rounds]
            self.require(numbers == [*range(1, self.summary["rounds"] + 1)], "rounds are missing")
            if before and before["state"] in ("finished", "failed", "cancelled"):
                self.require(before == self.summary, "an ended job changed")

    def damaged_last_checkpoint(self):
        """Allow the job to go back, by one round at most."""
        self._may_rewind = True
        self._step, self._passed = None, set()

    def open_accounts(self, site):
        return self._databases[site].execute("SELECT * FROM accounts WHERE NOT closed").fetchall()

    def _count_release(self, site, plan):
        job, calibration = self._scenario.job, self._scenario.calibration
        self._released[site].update(plan.queries)
        self._epsilons[site] = self._reported[site]
        for index, name in enumerate(plan.queries if calibration else []):
            query = self._scenario.queries[name]
            if plan.noise_multipliers:
                mechanism = Gaussian(plan.noise_multipliers[index], query.sample_rate or 1.0)
            else:
                mechanism = local_training(job, calibration, self._declared[site])
            for part in query.parts_charged(job.privacy):
                self._mechanisms[site][part, mechanism] += 1
        self._check_ledger(site)

    def _check_ledger(self, site):
        if not (released := self._released[site]):
            return
        database, rule = self._databases[site], "a ledger shows less than was released"
        kinds = "SELECT json_extract(entry, '$.kind'), count(*) FROM audit GROUP BY 1"
        self.require(released <= Counter(dict(database.execute(kinds))), rule, site)
        columns = "renyi_order, training, validation, cap"
        columns += ", ledger_order, ledger_training, ledger_validation, reserved"
        row = database.execute(f"SELECT {columns} FROM accounts").fetchone() or (2, 0, 0, 0) * 2
        for order, training, validation, cap in row[:4], row[4:]:  # The job's, and the lifetime's.
            least = Counter()
            for (part, mechanism), count in self._mechanisms[site].items():
                least[part] += count * _divergence(mechanism, order)
            self.require(training >= least["training"] * (1 - 1e-9), rule, site)
            self.require(validation >= least["validation"] * (1 - 1e-9), rule, site)
            self.require(max(training, validation) <= cap * (1 + 1e-9), "a job overspent", site)
