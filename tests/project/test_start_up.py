"""What every process loads before it does anything."""

import subprocess
import sys

import pytest

# Each takes about a second or more to import.
SLOW = {"alembic", "dp_accounting", "matplotlib", "ml_dtypes", "scipy", "sklearn", "torch"}


@pytest.mark.parametrize(
    "modules",
    [
        "blindsum.cli.main, blindsum_server.api.serve, blindsum_client.daemon.run",
        "blindsum_client.worker.__main__, blindsum_client.executors.tabular.executor",
    ],
)
def test_slow_libraries_wait_until_they_are_used(modules):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not SLOW.intersection(loaded)


def test_the_library_loads_a_federation_only_when_it_is_used():
    code = "import sys, blindsum; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {*SLOW, "blindsum_server", "grpc", "pandas", "pyarrow"}.intersection(loaded)
