"""Reading and writing Ultralytics' checkpoints. They are pickles, so only the analyst does this."""

import io
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from blindsum.models.initial import read_result
from blindsum_client.executors.failures import summary
from blindsum_client.executors.pytorch.model.roles import build_manifest
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.yolo.library import ultralytics
from blindsum_client.executors.pytorch.yolo.network import build_detector, class_outputs
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest
from blindsum_common.tasks.yolo import YoloTask, class_key

_CPU = torch.device("cpu")


def initial_detector(job: Job, spec: YoloTask, folder: Path) -> tuple[Manifest, bytes]:
    """Build a job's detector, and return its manifest and its tensors as safetensors.

    `folder` holds the job file.
    """
    ultralytics("nn.tasks")  # Before seeding, in case importing draws random numbers.
    source = None if spec.weights is None else _read(folder / spec.weights)
    with seeded(job.seed, _CPU):
        model = build_detector(spec, {} if source is None else _shapes(source.state_dict()))
    if source is not None:
        _transfer(source, model, spec)
    return build_manifest(model, job), safetensors.torch.save(model.state_dict(), {"format": "pt"})


def checkpoint(spec: YoloTask, path: Path) -> bytes:
    """Convert the tensors at `path` to a checkpoint that `ultralytics.YOLO` loads.

    The checkpoint names no path or site.
    """
    tensors = read_result(path, "yolo")
    model = build_detector(spec, _shapes(tensors))
    if _shapes(tensors) != _shapes(model.state_dict()):
        raise InputError(f"{path} is of another model. Name the job file that was submitted.")
    model.load_state_dict(tensors)
    model.args = {"task": "detect", "imgsz": spec.image_size}
    saved = io.BytesIO()
    torch.save({"model": model.eval(), "train_args": model.args, "epoch": -1}, saved)
    return saved.getvalue()


def _shapes(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(
            f"task.weights names {path}, which is not a file. Nothing is downloaded, and paths "
            "start from the job file's folder."
        )
    with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
        # Under some names, Ultralytics would delete a damaged file and fetch another.
        copy = shutil.copyfile(path, Path(scratch) / "given.pt")
        try:
            saved, _ = ultralytics("nn.tasks").torch_safe_load(copy, safe_only=True)
            return (saved.get("ema") or saved["model"]).float()
        except Exception as error:
            cause = summary(error.__cause__ or error).partition("\n")[0]
            raise InputError(
                f"Cannot read {path} as an Ultralytics checkpoint ({cause}). "
                "Name a .pt file that holds a YOLO26 detector and nothing else."
            ) from None


def _transfer(source: Any, model: Any, spec: YoloTask) -> None:
    """Copy a pretrained detector's tensors into the model, matching classes by name.

    A class that the source lacks keeps its freshly initialised output.
    """
    given, own, outputs = source.state_dict(), model.state_dict(), class_outputs(model)
    for name in own | given:
        first = 1 if name in outputs else 0  # The number of classes may differ.
        if not (name in own and name in given) or (
            own[name].shape[first:] != given[name].shape[first:]
        ):
            raise InputError(
                f"{spec.weights} is not an unfused {spec.model} detector: they differ in {name}. "
                "Set task.model to the checkpoint's own size, or use another checkpoint."
            )
        if not given[name].isfinite().all():
            raise InputError(f"{name} in {spec.weights} is not finite. Use another checkpoint.")
    rows = {class_key(str(name)): row for row, name in source.names.items()}
    for name, tensor in own.items():
        if name not in outputs:
            tensor.copy_(given[name])
            continue
        for row, key in enumerate(map(class_key, spec.classes)):
            if key in rows:
                tensor[row] = given[name][rows[key]]
