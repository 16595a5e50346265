import pytest

from tables.site_commands import Site, enrolled


@pytest.fixture(scope="session")
def site_template(tmp_path_factory):
    return enrolled(tmp_path_factory.mktemp("federation"))


@pytest.fixture
def site(site_template, tmp_path):
    return Site(site_template, tmp_path)
