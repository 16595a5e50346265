"""A hundred seeds of the deterministic simulation, and proof that it can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def simulate(*arguments):
    environment = os.environ | {"TMPDIR": "/dev/shm"} if Path("/dev/shm").is_dir() else None
    command = [sys.executable, "-m", "deterministic.run", *map(str, arguments)]
    tests = Path(__file__).parents[1]
    return subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True)


def test_a_hundred_seeds_break_no_rule_and_each_replays_exactly():
    whole = simulate("--seeds", 100, "--traces")
    assert whole.returncode == 0, whole.stdout + whole.stderr
    for covered in ("all-or-nothing totals", "totals with dropouts", "take_over", "100 runs"):
        assert covered in whole.stdout
    again = simulate("--first", 96, "--seeds", 4, "--traces").stdout.splitlines()[:4]
    assert again == whole.stdout.splitlines()[96:100]


@pytest.mark.parametrize(
    ("bug", "job", "rule"),
    [
        ("charge_after_sending", "private", "a ledger shows less than was released"),
        ("reuse_sum_numbers", "private", "a sum number was answered twice"),
        ("go_on_before_storing", "exact", "a stored total was asked for again"),
    ],
)
def test_a_planted_bug_is_caught(bug, job, rule):
    run = simulate("--plant", bug, "--job", job, "--seeds", 400)
    assert run.returncode == 1
    assert rule in run.stdout, run.stdout + run.stderr
