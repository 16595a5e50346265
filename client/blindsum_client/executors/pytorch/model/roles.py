"""Building a model's manifest, which says of each tensor whether it is trained and shared."""

from fnmatch import fnmatchcase
from typing import cast, get_args

import torch
from pydantic import ValidationError
from torch import nn

from blindsum_client.executors.pytorch.model.constraints import padding_rows, spectral_norms
from blindsum_client.executors.pytorch.model.normalisation import fix_statistics
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import DType, Manifest, TensorInfo, TensorRole
from blindsum_common.tasks.api import Task
from blindsum_common.text import nearest


def build_model(task: Task, job: Job) -> nn.Module:
    """Return the task's model, as this job runs it."""
    model: object = task.model()
    if not isinstance(model, nn.Module):
        raise InputError(
            f"Task.model returned {type(model).__name__}. Have it return a torch.nn.Module."
        )
    if job.privacy.per_example:
        fix_statistics(model)
    return model


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the live tensors of the model's state dict, with tied ones under every name."""
    own: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own |= dict(model.named_buffers(remove_duplicate=False))
    names = list(model.state_dict(keep_vars=True))
    for name in names:
        if name not in own:
            raise InputError(
                f"The state dict's entry {name!r} is no parameter or buffer of the model. Remove "
                "the wrapper, hook or extra state that adds it, as torch.compile does."
            )
        if nn.parameter.is_lazy(own[name]):
            raise InputError(
                f"{name!r} belongs to a lazy layer. Give the layer its sizes, or run the model "
                "once in Task.model."
            )
    return {name: own[name] for name in names}


def build_manifest(model: nn.Module, job: Job) -> Manifest:
    """Return the model's manifest for this job, or raise InputError if it cannot be federated."""
    tensors = named_tensors(model)
    for pattern in job.training.keep_local:
        if not any(_matches(name, pattern) for name in tensors):
            guess = nearest(pattern, [name.rpartition(".")[0] or name for name in tensors])
            raise InputError(
                f"training.keep_local names {pattern!r}, which matches no tensor of the model. "
                + (f"Did you mean {guess!r}?" if guess else "Use names from its state dict.")
            )
    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        aliases.setdefault(id(tensor), []).append(name)
    firsts = [(names, tensors[names[0]]) for names in aliases.values()]
    # Without privacy, spectral norm's own iteration is neither discarded nor noised.
    pairs = spectral_norms(model) if job.privacy.enabled else {}
    rows = padding_rows(model)
    infos = [
        tensor_info(names, tensor, _role(names, tensor, job)).model_copy(
            update={"fixed_rows": rows.get(tensor, ()), "spectral": pairs.get(tensor)}
        )
        for names, tensor in firsts
    ]
    if not infos:  # Only a vertical job's manifest may be empty.
        raise InputError("The model has no trainable weights to share. Give it a layer with some.")
    try:
        return Manifest(tensors=tuple(infos))
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(
            f"Cannot federate this model: {problem}. "
            "Check its size, requires_grad and training.keep_local."
        ) from None


def require_same_manifest(built: Manifest, expected: Manifest) -> None:
    """Raise InputError unless the model built at this site has the job's manifest.

    Fixed rows and spectral norm are not compared: a site takes the rows' values from the job, and
    older jobs list neither.
    """
    bare = {"fixed_rows": (), "spectral": None}
    ours, theirs = (
        {info.name: info.model_copy(update=bare) for info in each.tensors}
        for each in (built, expected)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"{name!r} is {_show(ours.get(name))} here, but {_show(theirs.get(name))} in the "
                "job. Check that this site has the same libraries as the job's author."
            )


def _show(info: TensorInfo | None) -> str:
    if info is None:
        return "absent"
    tied = f", tied to {', '.join(info.tied)}" if info.tied else ""
    return f"{info.dtype} {list(info.shape)} ({info.role}{tied})"


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or any(
        fnmatchcase(name, each) for each in (pattern, pattern.rstrip(".") + ".*")
    )


def _role(names: list[str], tensor: torch.Tensor, job: Job) -> TensorRole:
    if any(_matches(name, pattern) for name in names for pattern in job.training.keep_local):
        return "local"
    if isinstance(tensor, nn.Parameter):
        return "weight" if tensor.requires_grad else "frozen"
    # Under site privacy a counter of batches would take up all of the clip norm.
    is_counter = job.privacy.enabled and not tensor.is_floating_point()
    return "frozen" if job.privacy.per_example or is_counter else "buffer"


def tensor_info(names: list[str], tensor: torch.Tensor, role: TensorRole) -> TensorInfo:
    """Return the manifest's entry for a tensor. Its first name is the main one."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in get_args(DType) or tensor.layout != torch.strided or tensor.is_meta:
        raise InputError(
            f"{names[0]!r} ({dtype}) cannot travel. Use a dense tensor, with values, of one of "
            f"these types: {', '.join(get_args(DType))}."
        )
    return TensorInfo(
        name=names[0],
        shape=tuple(tensor.shape),
        dtype=cast(DType, dtype),
        role=role,
        tied=tuple(names[1:]),
    )
