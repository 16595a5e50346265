import os

import pytest

# Tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GRPC_VERBOSITY"] = "NONE"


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
