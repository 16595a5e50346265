import gc
import os

import pytest

# Tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GRPC_VERBOSITY"] = "NONE"

# All that CI may lack. `.ci/run` installs whatever else a test needs.
SKIPS_IN_CI = {
    "needs the public data in ../shared/data",
    "needs the stroke trial",  # Also in ../shared/data.
    "needs a GPU",
    "needs the right to mount a small disk",
    "needs the right to make network namespaces",
}


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips", action="store_true", help="fail on a skip that CI does not expect"
    )


def pytest_collection_finish():
    """Spare the garbage collector from searching every library again and again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish(session):
    """The terminal has the reports of collection, and those of all xdist's workers."""
    yield
    config = session.config
    if not config.getoption("--strict-skips") or hasattr(config, "workerinput"):
        return
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    for report in sorted(terminal.stats.get("skipped", []), key=lambda it: it.nodeid):
        if (reason := report.longrepr[2].removeprefix("Skipped: ")) not in SKIPS_IN_CI:
            terminal.write_line(f"Unexpected skip of {report.nodeid}: {reason}", red=True)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def site_template(tmp_path_factory):
    from support.site_commands import enrolled

    return enrolled(tmp_path_factory.mktemp("federation"))


@pytest.fixture
def site(site_template, tmp_path):
    from support.site_commands import Site

    return Site(site_template, tmp_path)


@pytest.fixture(scope="module")
def new_database():
    """Gives a function that makes an empty database in a PostgreSQL server of its own."""
    from support.postgres import server

    yield from server()
