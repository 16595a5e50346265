"""The scripts that cut images and text into sites and run an example, on made-up files."""

import csv
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

EXAMPLES = Path(__file__).parents[2] / "examples"


def script(example, name):
    return runpy.run_path(str(EXAMPLES / example / f"{name}.py"))


def test_published_nuclei_go_to_labs_by_kind_with_their_masks_merged(tmp_path):
    forms = [((256, 256), (9, 9, 9))] * 5 + [((320, 256), (200, 90, 200)), ((64, 64), (9, 9, 9))]
    for number, (size, colour) in enumerate(forms):
        folder = tmp_path / "source" / str(number)
        for part in "images", "masks":
            (folder / part).mkdir(parents=True)
        Image.new("RGBA", size, colour).save(folder / "images" / f"{number}.png")
        for nucleus in range(2):
            mask = Image.new("L", size)
            mask.putpixel((nucleus, 0), 255)
            mask.save(folder / "masks" / f"{nucleus}.png")
    sites = script("nuclei", "prepare")["prepare"](tmp_path / "source", tmp_path)
    folders = sites | {"test": tmp_path / "test" / "fluorescence"}
    held = {name: sorted(f.stem for f in path.glob("images/*")) for name, path in folders.items()}
    labs = {"fluorescence1": ["0", "3"], "fluorescence2": ["1"], "fluorescence3": ["2"]}
    assert held == labs | {"histology": ["5"], "test": ["4"]}
    ((image, mask),) = script("nuclei", "task")["Nuclei"]().data(sites["histology"])
    assert image.shape == (3, 256, 320)
    assert mask.nonzero().tolist() == [[0, 0], [0, 1]]


def test_no_devices_word_enters_the_vocabulary(tmp_path):
    files, task = script("shakespeare", "prepare"), script("shakespeare", "task")
    assert (files["WORDS"], files["CONTEXT"]) == (task["WORDS"], task["CONTEXT"])
    public = ["x" * length for length in range(1, files["WORDS"] + 1)]
    speeches = [f"A:\n{' '.join(public)}", *(f"{name}:\nX, secret secret!" for name in "BCDEFG")]
    (tmp_path / "play.txt").write_text("\n\n".join(speeches))
    sites = files["prepare"](tmp_path / "play.txt", tmp_path)
    assert list(sites) == list("bcdeg")  # A is public, and F is for testing.
    assert (tmp_path / "vocabulary.txt").read_text().split() == public
    start, unknown = files["START"], files["UNKNOWN"]
    expected = [[start, start, 0], [start, 0, unknown], [0, unknown, unknown]]
    np.testing.assert_array_equal(load_file(sites["b"])["rows"], expected)


def run(*arguments):
    command = [sys.executable, EXAMPLES / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_one_command_prepares_trains_and_scores_an_example(tmp_path):
    words = " ".join("x" * length for length in range(1, 251))
    speeches = [f"A:\n{words}", *(f"{name}:\n{'xx ' * 40}" for name in "BCDEFG")]
    (source := tmp_path / "a play.txt").write_text("\n\n".join(speeches))
    plain = "--set", "privacy.unit=none", "--set", "training.participation=1", "--dropout", "0"
    done = run("shakespeare", *plain[:2], source, "--out", tmp_path / "out", *plain[2:])
    assert done.returncode == 0, done.stderr
    assert re.search(r"On the 40 examples of .*accuracy 1\.0000", done.stdout)

    failed = run("shakespeare", tmp_path / "absent.txt", "--out", tmp_path / "other")
    assert (failed.returncode, "absent.txt" in failed.stderr) == (2, True)
    assert "simulate" not in failed.stdout
    assert "required: DOWNLOADED_DATA" in run("stroke").stderr


def test_no_definition_is_in_two_files_and_each_file_is_balanced(tmp_path):
    files = script("lora", "prepare")
    count = sum(files["SHARES"].values())
    lines = [
        f'0 {number:02} n 01 word 0 000 | kind {n} of {label}, roughly; "as used here"  \n'
        for number, label in [*files["CLASSES"].items(), (3, "other")]
        for n in range(count)
    ]
    (tmp_path / "data.noun").write_text("  1 The licence\n" + "".join(lines * 2))
    assert list(files["deal"](tmp_path, tmp_path)) == ["site0", "site1", "site2"]
    texts = set()
    for name, share in files["SHARES"].items():
        _, *rows = csv.reader((tmp_path / f"{name}.csv").read_text().splitlines())
        assert all(text.endswith(f" of {label}, roughly") for text, label in rows)
        assert Counter(label for _, label in rows) == dict.fromkeys(
            files["CLASSES"].values(), share
        )
        texts |= {text for text, _ in rows}
    assert len(texts) == 8 * count
