"""Simulate a federation under faults, each run decided by its seed. From the repository's root:

    PYTHONPATH=tests .venv/bin/python -m deterministic.run --seeds 10000
    PYTHONPATH=tests .venv/bin/python -m deterministic.run --first 4711 --seeds 1 --log

The real coordinator and sites run in this process, on a virtual clock, with real SQLite files and
the NumPy executor. gRPC, TLS and worker processes are left out. The seed picks a job from
scenarios.py, and every delay, secret and fault (faults.py). invariants.py and ending.py have the
rules. The status is 1 if any is broken. Runs are faster with TMPDIR on a RAM disk.
"""

import argparse
import functools
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from deterministic.planted import BUGS
from deterministic.scenarios import JOBS, Scenario
from deterministic.world import World


def simulations(seeds, root, bug=None, job=None):
    """Yield each seed's finished run."""
    scenario_of = functools.cache(lambda name: Scenario(name, root))
    for seed in seeds:
        (name,) = random.Random(seed).choices([*JOBS], [it[0] for it in JOBS.values()])
        scenario = scenario_of(job or name)
        with pytest.MonkeyPatch.context() as patch:
            if bug:
                BUGS[bug](patch)
            yield World(scenario, seed, scenario.calm.faults.events).run()


def main():
    # The order of a set of strings is part of a run.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    parser = argparse.ArgumentParser(
        "python -m deterministic.run",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--seeds", type=int, default=100, help="how many to run")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--job", choices=JOBS, help="run this job with every seed")
    parser.add_argument("--log", action="store_true", help="print every process's log")
    parser.add_argument("--traces", action="store_true", help="print a hash of each run's events")
    parser.add_argument("--plant", choices=BUGS, help="plant a bug, and stop when it is caught")
    given = parser.parse_args()
    totals, failures = Counter(), 0
    with tempfile.TemporaryDirectory() as root:
        seeds = range(given.first, given.first + given.seeds)
        for world in simulations(seeds, Path(root), given.plant, given.job):
            checker, title = world.checker, f"seed {world.seed} ({world.scenario.name})"
            totals += checker.seen + world.faults.struck + Counter(runs=1)
            if given.log:
                print(world.log)
            if given.traces:
                print(f"{title}: {checker.trace.hexdigest()}")
            if checker.violations:
                failures += 1
                print(f"{title}: {checker.violations[0]}", flush=True)
                if given.plant:
                    break
    for name, count in sorted(totals.items()):
        print(f"{count:8,} {name}")
    print(f"{failures:8,} runs broke a rule")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
