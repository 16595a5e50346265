"""Only `make test-lowest` collects this: its environment must be what it claims to be."""

import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = [PROJECT["optional-dependencies"][it] for it in ("homomorphic", "postgres", "tensorboard")]
DIRECT = [Requirement(line) for lines in (PROJECT["dependencies"], *EXTRAS) for line in lines]


@pytest.mark.parametrize("wanted", [it for it in DIRECT if it.name != "torch"], ids=str)
def test_the_lower_bound_is_what_is_installed(wanted):
    (bound,) = (it.version for it in wanted.specifier if it.operator == ">=")
    assert Version(version(wanted.name)) == Version(bound)
