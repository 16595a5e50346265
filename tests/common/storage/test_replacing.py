"""Replacing a file that another process has open, which Windows refuses."""

from pathlib import Path

import pytest

from blindsum_common.storage import files


def test_a_refused_replacement_is_tried_again_and_loses_nothing(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError()] * 5

    def reluctantly(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    (path := tmp_path / "pins").write_text("old")
    monkeypatch.setattr(Path, "replace", reluctantly)
    monkeypatch.setattr(files, "_REPLACE_PAUSES", (0, 0))
    with pytest.raises(PermissionError):
        files.write_file(path, "new")
    assert path.read_text() == "old"
    files.write_file(path, "new")
    assert [it.read_text() for it in tmp_path.iterdir()] == ["new"]
