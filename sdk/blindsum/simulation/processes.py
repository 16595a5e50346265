"""The engine `processes`: a real coordinator and real daemons, over TLS on this machine."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.results import write_results
from blindsum.simulation.federation import ANALYST, Show, SimulatedFederation
from blindsum_common.errors import BlindsumError
from blindsum_common.job.study import Study
from blindsum_common.results.summary import Summary
from blindsum_common.runtime.log import make_log
from blindsum_common.v1.site_pb2 import JobPackage

_STOP_SECONDS = 10


def run(
    simulated: SimulatedFederation, out: Path, show: Show, *, coordinator_log: bool = False
) -> tuple[Summary, str]:
    """Simulate a job with a process for the coordinator and one for each site.

    Returns the job's last summary, and a message that says what was written to `out`.
    """
    with _federation(simulated, coordinator_log):
        remote = CoordinatorClient(simulated.analyst.path)
        job_id = remote.submit(simulated.submission)
        package = JobPackage(submitter=ANALYST)
        package.MergeFrom(simulated.submission.package)
        simulated.approve(Study.parse(job_id, package))
        for lines, summary in remote.watch(job_id, persist=False):
            show(lines, summary)
        return summary, write_results(out, remote.fetch(job_id))


@contextlib.contextmanager
def _federation(simulated: SimulatedFederation, coordinator_log: bool) -> Iterator[None]:
    """Keep the coordinator and all daemons running within this context."""
    threads = str(max(1, (os.cpu_count() or 1) // len(simulated.sites)))
    environment = {"OMP_NUM_THREADS": threads, **os.environ}
    coordinator = _Child(
        "server", simulated.server.path, "coordinator", environment, coordinator_log
    )
    daemons: list[_Child] = []
    try:
        coordinator.wait_until_ready()
        for name, folder in simulated.sites.items():
            daemons.append(_Child("client", folder.path, name, environment, False))
        for daemon in daemons:
            daemon.wait_until_ready()
        yield
    finally:
        coordinator.forwards_log = False
        for children in (daemons, [coordinator]):
            for child in children:
                child.process.terminate()
            for child in children:
                child.reap()


class _Child:
    """A `blindsum ... run` process, whose warnings, or whole log, are passed on."""

    def __init__(
        self, side: str, folder: Path, name: str, environment: dict[str, str], verbose: bool
    ) -> None:
        self.forwards_log = True
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "blindsum", side, "run", str(folder), "--json"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the simulator, which stops these in order.
        )
        self._name = name
        self._log = (
            make_log(sys.stdout) if verbose else make_log(sys.stderr, level="warning").bind(at=name)
        )
        self._has_logged = False
        self._started = threading.Event()
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        """Wait for the process's first log line, which says that it is listening or connected."""
        self._started.wait()
        if not self._has_logged:
            raise BlindsumError(f"The process of {self._name} did not start. Its error is above.")

    def reap(self) -> None:
        """Wait for the process to exit, and kill it if it takes too long."""
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reader.join()
        self.process.communicate()

    def _relay(self) -> None:
        for line in self.process.stdout or ():
            if not line.startswith(b"{"):  # Something that a library printed.
                continue
            event = json.loads(line)
            fields = {key: event[key] for key in ("job", "exception") if key in event}
            # The pipe is read to its end even if ours is closed, or the process would block on it.
            with contextlib.suppress(BrokenPipeError):
                if self.forwards_log:
                    getattr(self._log, event["level"])(event["event"], **fields)
            self._has_logged = True
            self._started.set()
        self._started.set()
