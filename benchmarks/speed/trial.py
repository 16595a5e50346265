"""One contender's run: its processes, their memory, and the time between its rounds."""

import contextlib
import os
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import workload

HERE = Path(__file__).parent
_LIMIT_SECONDS = 900


@dataclass(frozen=True)
class Figures:
    seconds: float  # The median round, without the first.
    server_megabytes: float
    upload_ratio: float | None = None  # To float32.


@dataclass
class Trial:
    folder: Path
    sites: int
    size: int
    rounds: int
    port: int = field(default_factory=lambda: free_port())
    _started: list[psutil.Popen] = field(default_factory=list)
    _servers: list[psutil.Popen] = field(default_factory=list)
    _peak: int = 0

    def environment(self) -> dict[str, str]:
        given = {"folder": self.folder, "sites": self.sites, "size": self.size}
        given |= {"rounds": self.rounds, "port": self.port}
        ours = {f"SPEED_{name.upper()}": str(value) for name, value in given.items()}
        home = dict.fromkeys(("HOME", "TMPDIR"), str(self.folder))
        return (
            {"PATH": os.environ["PATH"], "PYTHONPATH": str(HERE), "OMP_NUM_THREADS": "1"}
            | home
            | ours
        )

    def start(
        self,
        command: Sequence[object],
        *,
        server: bool = False,
        cwd: Path | None = None,
        **more: str,
    ) -> None:
        with (self.folder / f"{len(self._started)}.log").open("w") as log:
            process = psutil.Popen(
                [*map(str, command)],
                cwd=cwd or self.folder,
                env=self.environment() | more,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        if server:
            self._servers.append(process)
            self.wait(self._listening)

    def call(self, command: Sequence[object], **more: str) -> None:
        words, environment = [*map(str, command)], self.environment() | more
        subprocess.run(
            words, cwd=self.folder, env=environment, check=True, stdout=subprocess.DEVNULL
        )

    def log(self, number: int) -> str:
        return (self.folder / f"{number}.log").read_text()

    def wait(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _LIMIT_SECONDS
        while not condition():
            failed = [n for n, process in enumerate(self._started) if process.poll()]
            if (failed and not condition()) or time.monotonic() > deadline:
                raise RuntimeError(
                    f"A contender failed:\n{self.log(failed[0] if failed else 0)[-3000:]}"
                )
            self._peak = max(self._peak, sum(map(_peak_memory, _families(self._servers))))
            time.sleep(0.25)

    def finish(self, noise: float = 0.0) -> Figures:
        """For a contender that reports through `workload`."""
        self.wait((self.folder / "step.npy").exists)
        closed = [*map(float, (self.folder / "closed").read_text().split())]
        return self.figures(np.diff(closed), np.load(self.folder / "step.npy"), noise)

    def figures(
        self, seconds: Sequence[float], step: workload.Vector, noise: float = 0.0
    ) -> Figures:
        """`noise` is what the mean step should be off by: no less, and no more."""
        mean = workload.mean_step(self.sites, self.size).astype(np.float64)
        error, along = np.sqrt(np.mean(np.square(step - mean))), step @ mean / (mean @ mean)
        off_course = abs(along - 1) > 0.05 + 5 * noise / np.linalg.norm(mean)
        if abs(error - noise) > 0.15 * noise + workload.SPREAD / 100 or off_course:
            raise RuntimeError(f"The model is {along:.3g} averages, give or take {error:.2g}.")
        peak = max(self._peak, sum(map(_peak_memory, _families(self._servers))))
        return Figures(statistics.median(seconds), peak / 1e6)

    def stop(self) -> None:
        processes = _families(self._started)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=10)

    def _listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _families(parents: Sequence[psutil.Process]) -> list[psutil.Process]:
    found = []
    for parent in parents:
        with contextlib.suppress(psutil.Error):
            found += [parent, *parent.children(recursive=True)]
    return found


def _peak_memory(process: psutil.Process) -> int:
    """The kernel's high-water mark, which no sampling can miss."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return 1024 * int(line.split()[1])
    return 0
