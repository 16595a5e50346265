import subprocess
import sys

import safetensors.torch
import torch

from blindsum_common.model.manifest import Manifest, TensorInfo

# In a new process, as in a coordinator that has restarted, NumPy does not know bfloat16 yet.
EXPORT = """
import sys
from pathlib import Path

import numpy as np

from blindsum_common.algorithms.base import Saved, Snapshot
from blindsum_common.algorithms.training.results import model_files
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest
from blindsum_common.results.summary import MODEL_FILE

manifest = Manifest.model_validate_json(sys.argv[1])
task = {"kind": "python", "entry": "task.py:Mine"}
job = Job.model_validate({"name": "narrow", "dataset": "clinic", "task": task})
latest = Snapshot({"model": np.float32([1.5, -2]).view(np.uint8)})
saved = Saved(None, latest, np.fromfile("frozen", np.uint8))
Path("model").write_bytes(model_files(job, manifest, saved)[MODEL_FILE])
"""


def test_frozen_and_trained_bfloat16_tensors_are_exported(tmp_path):
    trained = TensorInfo(name="head", shape=(2,), dtype="bfloat16", role="weight")
    frozen = TensorInfo(name="body", shape=(2, 3), dtype="bfloat16", role="frozen")
    body = torch.randn(2, 3).bfloat16()
    safetensors.torch.save_file({"body": body}, tmp_path / "frozen")
    manifest = Manifest(tensors=(trained, frozen)).model_dump_json()
    subprocess.run([sys.executable, "-c", EXPORT, manifest], cwd=tmp_path, check=True)
    exported = safetensors.torch.load_file(tmp_path / "model")
    expected = {"head": torch.tensor([1.5, -2]).bfloat16(), "body": body}
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
