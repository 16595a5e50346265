"""The hook in conftest.py, by which CI notices a test that did not run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

@pytest.fixture
def program():
    pytest.skip("needs a program")

def test_in_a_fixture(program): ...

@pytest.mark.skip(reason="needs an extra")
def test_by_a_mark(): ...

@pytest.mark.skip(reason="needs the public data in ../shared/data")
def test_expected(): ...

@pytest.mark.xfail(strict=True)
def test_known_to_fail():
    assert False
"""


@pytest.fixture
def run(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    environment = os.environ | {"PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(*words):
        command = [sys.executable, "-m", "pytest", *words]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


@pytest.mark.parametrize("workers", ["0", "1"])
def test_each_unexpected_skip_fails_the_run_and_is_named(run, workers):
    done = run("--strict-skips", "-p", "xdist.plugin", "--numprocesses", workers)
    named = [line for line in done.stdout.splitlines() if line.startswith("Unexpected skip")]
    assert done.returncode == 1, done.stdout + done.stderr
    assert named == [
        "Unexpected skip of test_some.py::test_by_a_mark: needs an extra",
        "Unexpected skip of test_some.py::test_in_a_fixture: needs a program",
        "Unexpected skip of test_whole.py: could not import 'no_such_module': "
        "No module named 'no_such_module'",
    ]


def test_an_expected_skip_or_failure_passes(run):
    done = run("--strict-skips", "test_some.py", "-k", "expected or known")
    assert (done.returncode, "1 skipped" in done.stdout) == (0, True), done.stdout


def test_elsewhere_any_test_may_skip(run):
    done = run()
    assert (done.returncode, "4 skipped" in done.stdout) == (0, True), done.stdout
