"""What travels with a job: its model as flat bytes, and its code as a bundle."""

import numpy as np
import pytest

from blindsum_common.errors import InputError
from blindsum_common.model.manifest import FlatModel, Manifest, TensorInfo
from blindsum_common.tasks.bundle import (
    MAX_BUNDLE_BYTES,
    check_bundle,
    code_hash,
    read_bundle,
    write_bundle,
)
from blindsum_common.tasks.python import PythonTask


def tensor(name, shape=(2,), role="weight", **more):
    return TensorInfo(name=name, shape=shape, dtype="float32", role=role, **more)


MANIFEST = Manifest(
    tensors=(
        tensor("w", (2, 3), tied=("again",)),
        tensor("steps", (), "buffer"),
        tensor("base", (9,), "frozen"),
        tensor("empty", (0, 4)),
        tensor("scale", ()),
    )
)
TENSORS = {
    "scale": np.array(0.5),
    "empty": np.zeros((0, 4)),
    "steps": np.array(2**40 + 1),
    "w": np.arange(6).reshape(2, 3),
}


def test_a_model_crosses_as_bytes_by_name_with_counters_exact():
    data = FlatModel.from_tensors(MANIFEST, TENSORS).data.tobytes()
    assert len(data) == 4 * 7 + 8
    arrived = FlatModel(MANIFEST, np.frombuffer(data, np.uint8))
    assert {info.name: view.tolist() for info, view in arrived.tensors()} == {
        name: value.tolist() for name, value in TENSORS.items()
    }


def test_a_tensor_of_another_shape_is_not_broadcast():
    with pytest.raises(ValueError, match="w does not have the shape"):
        FlatModel.from_tensors(MANIFEST, TENSORS | {"w": np.arange(3)})


def test_bytes_of_another_length_are_no_model():
    with pytest.raises(ValueError, match="not a model"):
        FlatModel(MANIFEST, np.zeros(40, np.uint8))


@pytest.mark.parametrize(
    ("tensors", "why"),
    [
        ((tensor("a"), tensor("b", tied=("a",))), "one name"),
        ((tensor("a", role="frozen"),), "no trainable"),
        ((tensor("a", (2**31, 2**31)),), "over the limit"),
    ],
)
def test_impossible_manifests(tensors, why):
    with pytest.raises(ValueError, match=why):
        Manifest(tensors=tensors)


def task(*files, entry="task.py:MyTask", **options):
    return PythonTask(kind="python", entry=entry, files=list(files), options=options)


FILES = {"task.py": b"one", "models/net.py": b"two"}


def test_a_bundle_is_read_as_it_was_written(tmp_path):
    write_bundle(FILES, tmp_path)
    assert read_bundle(task("models/net.py"), tmp_path) == FILES
    with pytest.raises(InputError, match=r"gone\.py, which is not a file"):
        read_bundle(task("gone.py"), tmp_path)


def test_the_hash_covers_names_contents_entry_and_options():
    hashes = [
        code_hash(task(), FILES),
        code_hash(task(), FILES | {"task.py": b"onetwo", "models/net.py": b""}),
        code_hash(task(), {"task.py": b"one", "models/other.py": b"two"}),
        code_hash(task(entry="task.py:Other"), FILES),
        code_hash(task(depth=1), FILES),
        code_hash(task(depth=2), FILES),
    ]
    assert len(set(hashes)) == len(hashes)
    assert code_hash(task(), dict(reversed(FILES.items()))) == hashes[0]


@pytest.mark.parametrize(
    "name", ["../x.py", "a/../../x.py", "a\\x.py", "c:x.py", ".env", "x.PYC", "x.pyc.", "x.so", ""]
)
def test_names_that_escape_or_hide_code_are_refused(name, tmp_path):
    with pytest.raises(InputError, match="cannot travel"):
        check_bundle(task(name), {"task.py": b"", name: b""})
    with pytest.raises(InputError, match="cannot travel"):
        write_bundle({name: b""}, tmp_path / "code")


@pytest.mark.parametrize("name", ["Task.py", "task.py/inner.py"])
def test_names_that_collide_on_disk_are_refused(name):
    with pytest.raises(InputError, match="one name"):
        check_bundle(task(name), {"task.py": b"", name: b""})


def test_unlisted_or_oversized_files_are_refused():
    with pytest.raises(InputError, match="not those"):
        check_bundle(task(), FILES)
    with pytest.raises(InputError, match="over the limit"):
        check_bundle(task(), {"task.py": bytes(MAX_BUNDLE_BYTES + 1)})
