"""What a worker keeps of a dataset, and what a later worker makes of it."""

import errno
import os

import numpy as np
import pytest
import torch

from blindsum_client.executors.factory import make_executor
from blindsum_client.executors.interface import WorkError
from blindsum_client.executors.snapshots import files
from support.rig import PERSON, RECORD, line, separable


def with_snapshot(site, accepted=None, **more):
    update = {"snapshot": site.setup.code / "job" / "snapshot", "accepted": accepted}
    site.setup = site.setup.model_copy(update=update | more)
    return site.setup


@pytest.mark.parametrize("privacy", [PERSON, RECORD])
def test_a_table_keeps_its_split_and_no_ids(rig, privacy):
    site = rig.table(separable(90).replace("\np", "\npatient-"), privacy, validation=0.3)
    first = make_executor(with_snapshot(site, person="who"))
    prepared = first.prepare()
    site.setup.data.unlink()
    second = make_executor(with_snapshot(site, prepared.fingerprint))
    assert second.prepare().units == prepared.units
    held_out = [it.table.parts.validation.examples.tolist() for it in (first, second)]
    assert held_out[0] == held_out[1] != []
    np.testing.assert_array_equal(first.table.rows.values, second.table.rows.values)
    for file in site.setup.snapshot.iterdir():
        assert b"patient-" not in file.read_bytes()
        assert file.stat().st_mode & 0o077 == 0


def test_a_full_disk_only_warns(rig, monkeypatch):
    site = rig.table(separable(30), RECORD)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    prepared = make_executor(with_snapshot(site)).prepare()
    assert "is full" in prepared.warnings[0]
    assert prepared.fingerprint == site.prepared.fingerprint
    assert not site.setup.snapshot.exists()


def test_a_task_whose_file_changes_is_moved_to_the_snapshot_beside_its_siblings(rig):
    body = """
    def data(self, path):
        assert (path.parent / "task.py").read_text()
        return super().data(path)
    """
    site = rig.plan(line(8), body)
    with_snapshot(site)
    expected, accepted = site.start().train(), site.prepared.fingerprint
    torch.save(line(9, seed=1), site.setup.data)
    with pytest.raises(WorkError, match="changed while the task had it open"):
        site.train()
    with_snapshot(site, accepted)
    np.testing.assert_array_equal(site.start().train(), expected)
    assert site.prepared.fingerprint == accepted


def test_a_folder_is_copied_up_to_a_limit_and_linked_beyond_it(rig, monkeypatch):
    monkeypatch.setattr(files, "COPIED_BYTES", 10)
    site, folder = rig.table(separable(9), RECORD), rig.folder()
    (folder / "images").mkdir()
    label, image = folder / "label", folder / "images" / "scan"
    label.write_text("old")
    image.write_text("a large image")

    def found(accepted="noted"):
        setup = with_snapshot(site, accepted, data=folder)
        return files.accepted_files(setup, prefer_mirror=False).setup.data

    assert found(None) == found() == folder
    label.write_text("newer")
    (folder / "images" / "added").write_text("")
    mirror = found()
    assert (mirror / "images" / "scan").samefile(image)
    image.unlink()
    (mirror / "cache").write_text("")
    kept = {it.name: it.read_text() for it in found().rglob("*") if it.is_file()}
    assert kept == {"label": "old", "scan": "a large image"}

    times = (mirror / "label").stat()
    (mirror / "label").write_text("odd")
    os.utime(mirror / "label", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert found() == folder


@pytest.fixture
def linked(rig):
    """A dataset whose images are on another disk, under two names, with links that form loops."""
    folder, disk = rig.folder(), rig.folder()
    (disk / "scan").write_text("old")
    (folder / "images").symlink_to(disk)
    (folder / "latest").symlink_to("images")
    (folder / "up").symlink_to("..")
    (disk / "back").symlink_to(folder)
    return folder, disk


def test_a_linked_subfolder_is_watched_and_kept(rig, linked):
    site, (folder, disk) = rig.table(separable(9), RECORD), linked

    def found(accepted="noted"):
        return files.accepted_files(with_snapshot(site, accepted, data=folder), prefer_mirror=False)

    with pytest.raises(WorkError, match="scan changed"), found(None).watch.guarding():
        (disk / "scan").write_text("newer")
    mirror = found().setup.data
    assert [(mirror / it / "scan").read_text() for it in ("images", "latest")] == ["old", "old"]

    (mirror / "made by the task").symlink_to(disk)
    assert found().setup.data == mirror
    assert (disk / "scan").read_text() == "newer"


def test_a_job_from_before_an_upgrade_keeps_its_fingerprint_of_linked_subfolders(rig, linked):
    body = """
    def data(self, path):
        return super().data(path / "rows")
    """
    site, (folder, disk) = rig.plan(line(8), body), linked
    site.setup.data.rename(folder / "rows")

    def fingerprints():
        for by_place in True, False:
            site.setup = site.setup.model_copy(update={"data": folder, "split_by_place": by_place})
            yield site.start().prepared.fingerprint

    before = [*fingerprints()]
    (disk / "scan").unlink()
    assert [old == new for old, new in zip(before, fingerprints(), strict=True)] == [True, False]
