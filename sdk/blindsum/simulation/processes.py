"""The engine `processes`: a real coordinator and real daemons, over TLS on this machine."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.results import write_results
from blindsum.simulation.federation import ANALYST, Show, SimulatedFederation
from blindsum_common.errors import BlindsumError
from blindsum_common.job.study import Study
from blindsum_common.results.summary import Summary
from blindsum_common.runtime.log import Log, make_log
from blindsum_common.v1.site_pb2 import JobPackage

Event: TypeAlias = dict[str, Any]  # A line of a process's log.
Listener: TypeAlias = Callable[[Event], None]

_STOP_SECONDS = 10
_COORDINATOR = "coordinator"


class StartError(BlindsumError):
    """A process ended before it was ready, and has written why to its standard error."""


def run(
    simulated: SimulatedFederation,
    out: Path,
    show: Show,
    *,
    coordinator_log: Listener | None = None,
) -> tuple[Summary, str]:
    """Simulate a job with a process for the coordinator and one for each site.

    Returns the job's last summary, and a message that says what was written to `out`.
    """
    sites = {name: folder.path for name, folder in simulated.sites.items()}
    log = make_log(sys.stderr, level="warning")
    with running(simulated.server.path, sites, log, coordinator_log=coordinator_log):
        remote = CoordinatorClient(simulated.analyst.path)
        job_id = remote.submit(simulated.submission)
        package = JobPackage(submitter=ANALYST)
        package.MergeFrom(simulated.submission.package)
        simulated.approve(Study.parse(job_id, package))
        for lines, summary in remote.watch(job_id, persist=False):
            show(lines, summary)
        return summary, write_results(out, remote.fetch(job_id))


@contextlib.contextmanager
def running(
    server: Path,
    sites: Mapping[str, Path],
    log: Log,
    *,
    coordinator_log: Listener | None = None,
    stderr: TextIO | None = None,
) -> Iterator[None]:
    """Keep the coordinator and the daemons of these folders running within this context.

    Their events go to `log`, unless `coordinator_log` takes the coordinator's. Whatever they write
    to standard error goes to the file `stderr`, or else to this process's.
    """
    threads = str(max(1, (os.cpu_count() or 1) // len(sites)))
    environment = {"OMP_NUM_THREADS": threads, **os.environ}
    listener = coordinator_log or _logging(log, _COORDINATOR)
    coordinator = _Child("server", server, _COORDINATOR, environment, listener, stderr)
    daemons: list[_Child] = []
    try:
        coordinator.wait_until_ready()
        for name, folder in sites.items():
            daemons.append(_Child("client", folder, name, environment, _logging(log, name), stderr))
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


def _logging(log: Log, name: str) -> Listener:
    """Return a listener that writes a process's events to `log`, under its name."""

    def write(event: Event) -> None:
        fields = {key: event[key] for key in ("job", "exception") if key in event}
        getattr(log, event["level"])(event["event"], at=name, **fields)

    return write


class _Child:
    """A `blindsum ... run` process, whose log is passed on. It does not outlive this one."""

    def __init__(
        self,
        side: str,
        folder: Path,
        name: str,
        environment: dict[str, str],
        listener: Listener,
        stderr: TextIO | None,
    ) -> None:
        self.forwards_log = True
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "blindsum.child", side, "run", str(folder), "--json"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the simulator, which stops these in order.
        )
        self._name = name
        self._listener = listener
        self._has_logged = False
        self._started = threading.Event()
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        """Wait for the process's first log line, which says that it is listening or connected."""
        self._started.wait()
        if not self._has_logged:
            raise StartError(f"The process of {self._name} did not start. Its error is above.")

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
            # The pipe is read to its end even if ours is closed, or the process would block on it.
            with contextlib.suppress(BrokenPipeError):
                if self.forwards_log:
                    self._listener(json.loads(line))
            self._has_logged = True
            self._started.set()
        self._started.set()
