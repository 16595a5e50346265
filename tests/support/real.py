"""A federation of real processes, set up with the commands that users type."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import safetensors.numpy

from blindsum.cli.main import app
from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.results import write_results
from blindsum.jobs.submission import Submission
from blindsum.simulation.federation import enrol, free_port
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import Approvals
from blindsum_client.policy.pins import Pins, save_pins
from blindsum_client.privacy.ledger import Dataset, Ledger
from blindsum_common.job.load import load_job
from blindsum_common.job.study import Study
from blindsum_common.membership.identity import fingerprint
from blindsum_common.results.summary import MODEL_FILE, ROUNDS_FILE
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store

NO_PRIVACY = "allow_no_privacy = true\n"

LONG = {"training.rounds": 100_000, "training.validation": 0}

COMMAND = [sys.executable, "-m", "blindsum"]


def blindsum(*words, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found


class RealFederation:
    def __init__(self, root, settings="", options=(), host="127.0.0.1"):
        self.root, self.port, self.processes = root, free_port(), {}
        self.server, self.lead = root / "coordinator", root / "lead"
        self.commands = {}  # By name, what to start in place of the plain command.
        words = "server", "init", self.server, "--host", host, "--port", self.port, *options
        app([*map(str, words)], standalone_mode=False)
        with (self.server / "server.toml").open("a") as file:
            file.write(settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.stop(name)

    def open(self):
        self.start("coordinator")
        self.join("lead", "analyst")

    def invite(self, name, role="site"):
        path = self.root / f"{name}.invite"
        blindsum("server", "invite", self.server, name, "--role", role, "--out", path)
        return path

    def join(self, name, role="site"):
        blindsum("client", "join", self.root / name, self.invite(name, role))
        return self.root / name

    def add_site(self, name, data, epsilon=100, policy=None):
        folder = self.join(name)
        budget = "--epsilon", epsilon, "--delta", 1e-3
        blindsum("client", "add", folder, "clinic", data, *budget, "--one-row-each")
        if policy is not None:
            (folder / "policy.toml").write_text(policy)
        self.start(name)

    def enrol(self, name, role="site", data=None, policy=None):
        """What `invite`, `join` and `add` do, without starting three processes."""
        server = ServerFolder(self.server)
        engine = open_store(server)
        folder = enrol(Registry(server, engine), self.root / name, name, role)
        engine.dispose()
        if data:
            with contextlib.closing(Ledger(folder.ledger)) as ledger:
                ledger.add(Dataset("clinic", str(data), None, None, 1000, 1e-2))
        if policy:
            folder.policy.write_text(policy)
        return folder

    def populate(self, sites, policy=None, confirmed=True):
        self.enrol("lead", "analyst")
        folders = {name: self.enrol(name, data=data, policy=policy) for name, data in sites.items()}
        keys = {name: fingerprint(folder.identity().public) for name, folder in folders.items()}
        for folder in folders.values() if confirmed else ():
            save_pins(folder.pins, Pins(peers=keys, exclusive=False))

    def start_all(self, *names):
        """They start side by side, the daemons perhaps before the coordinator."""
        for started in [self.start(name, wait=False) for name in ("coordinator", *names)]:
            eventually(started)

    def redirect(self, name, address):
        file = self.root / name / "member.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"address": address}))

    def start(self, name, wait=True):
        serves = (self.root / name / "server.toml").exists()
        side, sign = ("server", "listening on") if serves else ("client", "connected to")
        with (self.root / f"{name}.log").open("a") as log:
            before = self.log(name).count(sign)
            command = [*self.commands.get(name, COMMAND), side, "run", str(self.root / name)]
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log)

        def started():
            return self.log(name).count(sign) > before

        return eventually(started) if wait else started

    def stop(self, name, kill=False):
        process = self.processes.pop(name)
        process.kill() if kill else process.terminate()
        return process.wait(60)

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def job(self, *words, **options):
        return blindsum("job", *words, "--as", self.lead, **options)

    def submit(self, job, *settings):
        options = [word for setting in settings for word in ("--set", setting)]
        return self.job("submit", job, *options).stdout.strip()

    def status(self, job_id):
        return json.loads(self.job("status", job_id, "--json").stdout)

    def send(self, job, overrides=None):
        """As `submit`, from this process. Every site approves its code, or a vertical job."""
        submission = Submission.build(load_job(job, overrides), job.parent)
        if code := Study.parse("job", submission.package).code_hash:
            for policy in self.root.glob("*/policy.toml"):
                Approvals(MemberFolder(policy.parent).approvals).approve(code)
        if submission.job.training.rounds == LONG["training.rounds"]:
            self.lower_priority()
        job_id = CoordinatorClient(self.lead).submit(submission)
        if submission.job.vertical:
            submission.package.submitter = "lead"
            whole = Study.parse(job_id, submission.package).digest.hex()
            for policy in self.root.glob("*/policy.toml"):
                Approvals(MemberFolder(policy.parent).approvals).approve(whole)
        return job_id

    def lower_priority(self):
        """Keep the daemons of a job that never ends from starving commands and other tests."""
        for name, process in self.processes.items():
            if not (self.root / name / "server.toml").exists():
                for thread in psutil.Process(process.pid).threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.setpriority(os.PRIO_PROCESS, thread.id, 7)

    def until(self, job_id, condition=lambda summary: summary.ended):
        for _, summary in CoordinatorClient(self.lead).watch(job_id):
            if condition(summary):
                return summary
        raise AssertionError(f"the job ended otherwise: {summary}")

    def results(self, job_id):
        """The model's tensors and the rounds of a job that finishes."""
        summary = self.until(job_id)
        assert summary.state == "finished", summary
        write_results(out := self.root / job_id, CoordinatorClient(self.lead).fetch(job_id))
        rounds = [json.loads(line) for line in (out / ROUNDS_FILE).read_text().splitlines()]
        return safetensors.numpy.load_file(out / MODEL_FILE), rounds

    def budget(self, name):
        with contextlib.closing(Ledger(MemberFolder(self.root / name).ledger)) as ledger:
            return ledger.budgets()[0]
