"""The invariants of torch's layers that noise or an optimiser would break.

They are an embedding's padding row, and the singular vectors of spectral norm.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim.optimizer import register_optimizer_step_post_hook

from blindsum_common.model.manifest import FixedRow, SpectralVectors


def padding_rows(model: nn.Module) -> dict[torch.Tensor, tuple[FixedRow, ...]]:
    """Return the `padding_idx` rows of each trainable embedding, with their current values."""
    rows: dict[torch.Tensor, set[int]] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None:
            table = dict(layer.named_parameters(recurse=False)).get("weight")
            if table is not None and table.requires_grad:
                rows.setdefault(table, set()).add(layer.padding_idx % len(table))
    return {table: tuple(_row(table, at) for at in sorted(rows[table])) for table in rows}


def _row(table: torch.Tensor, index: int) -> FixedRow:
    values = table.detach()[index].double().nan_to_num()
    return FixedRow(index=index, values=tuple(values.tolist()) if values.any() else ())


def reset_fixed_rows(table: torch.Tensor, rows: tuple[FixedRow, ...]) -> None:
    """Reset these rows of an embedding to their fixed values."""
    for row in rows:
        table.data[row.index] = table.new_tensor(row.values or 0)


def spectral_norms(model: nn.Module) -> dict[torch.Tensor, SpectralVectors]:
    """Find the weights under spectral norm, and the names of their singular vectors.

    Both of torch's forms are found: the hook and the parametrization.
    """
    found: dict[torch.Tensor, SpectralVectors] = {}
    for path, layer in model.named_modules():
        prefix = f"{path}." if path else ""
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                stem, weight = prefix + hook.name, getattr(layer, f"{hook.name}_orig")
                found.setdefault(
                    weight,
                    SpectralVectors(
                        left=f"{stem}_u", right=f"{stem}_v", dim=hook.dim % weight.dim()
                    ),
                )
        # After another parametrization, the matrix would not be the stored weight.
        first = layer[0] if isinstance(layer, ParametrizationList) else None
        if isinstance(first, _SpectralNorm) and hasattr(first, "_u"):
            names = SpectralVectors(left=f"{prefix}0._u", right=f"{prefix}0._v", dim=first.dim)
            found.setdefault(getattr(layer, "original"), names)  # noqa: B009
    return found


@contextlib.contextmanager
def after_each_step(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` after every optimiser step within this context.

    The hook is on all optimisers, since a task's training loop may create its own.
    """

    def hook(*_: Any) -> None:
        action()

    with register_optimizer_step_post_hook(hook):
        yield


def padding_held(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return a context in which padding rows are reset after every optimiser step."""
    tables = padding_rows(model)

    def hold() -> None:
        for table, rows in tables.items():
            reset_fixed_rows(table, rows)

    return after_each_step(hold)
