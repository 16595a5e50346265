"""Parametrised sweeps of which only a few cases run in the quick suite."""

import pytest


def slow_except(cases, *quick):
    """The cases for `parametrize`, all marked slow but the `quick` ones."""
    cases = list(cases)
    assert all(case in cases for case in quick), "a quick case is not in the sweep"
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]
