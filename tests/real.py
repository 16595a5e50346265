"""A federation of real processes, set up with the commands that users type."""

import json
import subprocess
import sys
import time

from blindsum_cli.simulation.rehearsal import free_port

COMMAND = [sys.executable, "-m", "blindsum_cli"]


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
    def __init__(self, root, settings=""):
        self.root, self.port, self.processes = root, free_port(), {}
        self.server, self.lead = root / "coordinator", root / "lead"
        blindsum("server", "init", self.server, "--host", "127.0.0.1", "--port", self.port)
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
        blindsum("client", "add", folder, "clinic", data, "--epsilon", epsilon, "--delta", 1e-3)
        if policy is not None:
            (folder / "policy.toml").write_text(policy)
        self.start(name)

    def start(self, name, wait=True, prefix=()):
        side, sign = ("server", "listening") if name == "coordinator" else ("client", "connected")
        with (self.root / f"{name}.log").open("a") as log:
            before = self.log(name).count(sign)
            command = [*prefix, *COMMAND, side, "run", str(self.root / name)]
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log)
        if wait:
            eventually(lambda: self.log(name).count(sign) > before)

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
