"""Packages and modules stay small enough to take in."""

from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
GENERATED = ROOT / "common/blindsum_common/v1"
MOST_MODULES, MOST_LINES = 15, 400


@pytest.fixture(params=["common", "server", "client", "sdk"])
def sources(request):
    found = [it for it in (ROOT / request.param).rglob("*.py") if not it.is_relative_to(GENERATED)]
    assert found
    return found


def test_no_package_has_too_many_modules(sources):
    modules = Counter(path.parent for path in sources if path.name != "__init__.py")
    assert {package: count for package, count in modules.items() if count > MOST_MODULES} == {}


def test_no_module_is_too_long(sources):
    lines = {path: len(path.read_bytes().splitlines()) for path in sources}
    assert {path: count for path, count in lines.items() if count > MOST_LINES} == {}
