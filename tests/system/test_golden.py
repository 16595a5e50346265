import json

import pytest

from support import golden_cases as cases

RECORDED = json.loads(cases.GOLDEN.read_text())


def leaves(value, path=()):
    """Every number or name in nested lists and tables, by where it is."""
    if value is None:
        return {}
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, it in items for k, v in leaves(it, (*path, key)).items()}


@pytest.mark.parametrize("case", cases.PLANNED)
def test_noise_is_as_recorded(case):
    expected = leaves(RECORDED[f"noise: {case}"])
    assert leaves(cases.noise(case)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("case", cases.PLANNED)
def test_plans_are_as_recorded(case):
    assert cases.plans(case) == RECORDED[f"plans: {case}"]


@pytest.mark.parametrize("case", cases.TRAINED)
def test_models_without_privacy_are_as_recorded(case, tmp_path):
    assert cases.model(case, tmp_path) == pytest.approx(RECORDED[f"models: {case}"], abs=2e-5)
