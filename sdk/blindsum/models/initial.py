"""Models that the analyst builds from a Python task: the initial one, and a distilled student."""

import contextlib
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from blindsum_client.executors.failures import TASK_ERRORS, summary
from blindsum_client.executors.pytorch.checks.coverage import (
    require_dp_compatible,
    require_persons,
    require_task_methods,
)
from blindsum_client.executors.pytorch.model.loading import TaskCode
from blindsum_client.executors.pytorch.model.narrow import require_sequential_model
from blindsum_client.executors.pytorch.model.roles import build_manifest, build_model, named_tensors
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_client.executors.pytorch.split.network import build_part
from blindsum_client.executors.pytorch.training.distilling import train_student, with_public_set
from blindsum_common.compression.soft_labels import INPUTS, LABELS
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest
from blindsum_common.settings.job import Code
from blindsum_common.tasks.api import Task
from blindsum_common.tasks.bundle import read_bundle, write_bundle
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.vertical import VerticalTask
from blindsum_common.text import listing, nearest


def initial_model(job: Job, folder: Path) -> tuple[Manifest, bytes]:
    """Build and check a job's model, and return its manifest and its tensors as safetensors.

    `folder` holds the job file.
    """
    with _built(job, folder) as (model, manifest):
        if isinstance(job.task, PythonTask) and job.task.weights is not None:
            _load_weights(model, folder / job.task.weights)
            manifest = build_manifest(model, job)  # With the padding rows that the file gave.
        tensors = named_tensors(model)
        if job.compression.method == "submodel":
            require_sequential_model(model, manifest)
        if job.compression.method == "distill" and job.compression.public:
            manifest, extra = with_public_set(model, manifest, folder / job.compression.public)
            tensors |= extra
    return manifest, _saved({info.name: tensors[info.name] for info in manifest.tensors})


def student_model(job: Job, folder: Path, path: Path) -> bytes:
    """Train a student on the soft labels at `path`, and return it as a safetensors file."""
    fixed = read_result(path, "distill")
    with _built(job, folder) as (model, _):
        if fixed.keys() != {INPUTS, LABELS, *named_tensors(model)}:
            raise InputError(f"{path} is of another model. Name the job file that was submitted.")
        train_student(model, job, fixed, fixed[LABELS])
    return _saved(named_tensors(model))


def read_result(path: Path, kind: str) -> dict[str, torch.Tensor]:
    """Load the tensors of a file in the results folder of a job of this kind."""
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Name the results folder of a {kind} job."
        ) from None


def _saved(tensors: dict[str, torch.Tensor]) -> bytes:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, {"format": "pt"})


def check_split(job: Job, task: VerticalTask, folder: Path) -> None:
    """Build every party's modules once, so that a mistake shows before any site runs them."""
    with _bundled(job, folder) as code:
        for party in task.parties:
            build_part(task, party, code)


@contextlib.contextmanager
def _built(job: Job, folder: Path) -> Iterator[tuple[nn.Module, Manifest]]:
    with _bundled(job, folder) as code:
        yield _build(code, job)


@contextlib.contextmanager
def _bundled(job: Job, folder: Path) -> Iterator[TaskCode]:
    """Make the job's code importable, and turn its errors into InputError with a remedy."""
    if (spec := job.code) is None:
        raise ValueError("this job has no code to build its model")
    # The code runs from a copy of the bundle, so that a file left out is missed here first.
    with tempfile.TemporaryDirectory(prefix="blindsum-") as temporary:
        copy = Path(temporary)
        write_bundle(read_bundle(spec, folder), copy)
        code = TaskCode(spec, copy)
        try:
            with code.active():
                yield code
        except InputError:
            raise
        except TASK_ERRORS as error:
            raise InputError(_explain(error, spec, copy, folder)) from None


def _build(code: TaskCode, job: Job) -> tuple[nn.Module, Manifest]:
    cpu = torch.device("cpu")
    with seeded(job.seed, cpu):
        task = code.construct(code.task_class(Task))  # type: ignore[type-abstract]
    with seeded(job.seed, cpu):
        model = build_model(task, job)
    require_dp_compatible(task, model, job)
    require_task_methods(task, job)
    require_persons(task, job)
    return model, build_manifest(model, job)


def _explain(error: BaseException, spec: Code, copy: Path, folder: Path) -> str:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    cause = summary(error).replace(str(copy), str(folder))
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
        cause = f"{type(error).__name__}: {error.msg}"
    own = [(Path(file), line) for file, line in places if Path(file).is_relative_to(copy)]
    if not own:
        return (
            f"Cannot build {spec.entry}: {cause.rstrip('.')}. Check that the class defines model, "
            "data and loss, and that its constructor takes the keys of [task.options]."
        )
    remedy = "Correct the code and try again."
    if isinstance(error, ModuleNotFoundError) and error.name:
        stem = error.name.replace(".", "/")
        remedy = "Install that package, here and at every site."
        if (folder / f"{stem}.py").is_file():
            remedy = f'Add "{stem}.py" to task.files, so that it travels with the job.'
        elif (folder / stem).is_dir():
            remedy = f"Add the files of {stem}/ to task.files, so that they travel with the job."
    elif isinstance(error, FileNotFoundError):
        remedy = "Only the files that task.files lists travel with the job."
    file, line = own[-1]
    return f"{folder / file.relative_to(copy)}, line {line}: {cause.rstrip('.')}. {remedy}"


def _load_weights(model: nn.Module, path: Path) -> None:
    """Copy the tensors of a safetensors file into the model. The file may omit some."""
    if not path.is_file():
        raise InputError(
            f"task.weights names {path}, which is not a file. "
            "Paths start from the job file's folder."
        )
    try:
        given = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} as safetensors ({error}). "
            "Save the weights with safetensors.torch.save_model."
        ) from None
    tensors = named_tensors(model)
    if unknown := sorted(given.keys() - tensors.keys()):
        guess = nearest(unknown[0], tensors)
        raise InputError(
            f"{path} holds tensors that the model lacks: {listing(unknown, 3)}. "
            "Rename or remove them" + (f"; the model has {guess}." if guess else ".")
        )
    seen: dict[int, str] = {}
    for name, values in given.items():
        tensor = tensors[name]
        if values.shape != tensor.shape:
            raise InputError(
                f"{name} has shape {list(values.shape)} in {path}, but {list(tensor.shape)} in "
                "the model. Remove it from the file to train it afresh, or change the model."
            )
        twin = seen.setdefault(id(tensor), name)
        if twin != name and not torch.equal(given[twin], values):
            raise InputError(
                f"{twin} and {name} are tied in the model, but differ in {path}. Remove one."
            )
        with torch.no_grad():
            tensor.copy_(values)
        if tensor.requires_grad and not tensor.isfinite().all():
            raise InputError(
                f"{name} in {path} is not finite as {tensor.dtype}. Use another checkpoint."
            )
