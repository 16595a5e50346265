"""The example notebook runs as it is, away from the checkout, on its synthetic data."""

import re
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLE = Path(__file__).parents[2] / "examples/stroke"
# A last cell, which the kernel runs after the notebook's own.
CHECKS = f"""
import sys, psutil
assert sys.prefix == {sys.prefix!r}
assert not psutil.Process().children()
assert not federation.folders["lead"].exists()
assert sum(sizes) in range(5500, 7000)
assert ratios.ratio["RCONSC=impaired"] > 2  # The data are made with exp(1.5).
assert risk[known][outcome].mean() > risk[known][~outcome].mean() + 0.03
"""


def test_the_notebook_has_no_outputs_and_needs_no_shell():
    notebook = nbformat.read(EXAMPLE / "study.ipynb", as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs")
        assert not re.search(r"^\s*[!%]|subprocess|os\.system", cell.source, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_notebook_runs_the_study(tmp_path):
    shutil.copytree(EXAMPLE / "study", tmp_path / "study")
    notebook = nbformat.read(EXAMPLE / "study.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    NotebookClient(notebook, startup_timeout=300).execute(cwd=str(tmp_path))

    outputs = [it for cell in notebook.cells for it in cell.get("outputs", [])]
    [printed] = [it.text for it in outputs if it.output_type == "stream"]
    assert "SYNTHETIC" in printed
    assert all("text/html" in it.data for it in outputs if it.output_type != "stream")
    assert any("drawn from the sample" in it.data["text/html"] for it in outputs if "data" in it)
    report = (tmp_path / "out/report/report.html").read_text(encoding="utf-8")
    assert "Study of synthetic-stroke" in report
    assert report.count("<td>finished</td>") == 8
