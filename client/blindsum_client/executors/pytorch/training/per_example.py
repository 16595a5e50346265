"""A gradient or a score for each example, which no other example can change.

Whether an example goes through `vmap` or a loop depends on its form alone. Under `vmap` it keeps
the slot that it drew, in a batch of one size, also while a failure is halved until it is alone.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.func import grad, vmap
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.pytorch.model.batches import (
    count_elements,
    form,
    is_stackable,
    map_tensors,
    per_example,
    stack,
    to_device,
)
from blindsum_client.executors.pytorch.model.generators import global_marks
from blindsum_client.executors.pytorch.model.pooling import fast_max_pooling, may_miss_the_input
from blindsum_client.executors.pytorch.model.scratch import Measure, ScratchModel
from blindsum_client.executors.pytorch.training import ghost
from blindsum_client.executors.pytorch.training.blocks import Block, Dense
from blindsum_client.executors.pytorch.training.clipping import Piece, RowSource
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.pytorch.training.slots import (
    UNBOUNDED,
    batch_size,
    draw_seats,
    fill_batches,
)
from blindsum_common.arrays import Indices

_MAX_FORMS = 10_000
# Slots fill more evenly the more examples are dealt at once.
_READ_AHEAD_VALUES = 2**24
# A batch of up to this many values, activations included, costs little more than a call does.
_SMALL_BATCH_VALUES = 2**21


def gradients(context: TrainingContext) -> "PerExampleGradients":
    """Rows are gradients of the loss, over `Weights.trainable` in its order."""

    def loss(model: torch.nn.Module, batch: Any) -> torch.Tensor:
        return per_example(context.task.loss(model, batch), 1, "Task.loss")[0]

    trainable = context.weights.trainable
    return PerExampleGradients(
        context, loss, sum(tensor.numel() for tensor in trainable.values()), trainable
    )


class _WithinEachExample(TorchFunctionMode):
    """Fails under `vmap` at a call whose indices could reach a neighbouring example.

    That is a lookup in an embedding table that is computed from the example, since `vmap` joins
    such tables end to end, and max pooling with a window that may miss its input.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name.startswith("max_pool"):
            given = dict(zip(("padding", "dilation"), args[3:], strict=False)) | kwargs
            if may_miss_the_input(given.get("padding", 0), given.get("dilation", 1)):
                raise IndexError("a window may lie wholly in the padding")
        if "embedding" in name:
            for value in (*args, *kwargs.values()):
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    value.detach()[:1].sum().item()  # Raises if it differs between examples.
        return func(*args, **kwargs)


class _ValueCounter(TorchDispatchMode):
    """Counts the values that torch's kernels write, as a measure of time and memory."""

    count = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.count += count_elements(result)
        return result


@dataclass(frozen=True)
class _Method:
    """How all examples of one form are computed."""

    most_slots: int  # One means a loop.
    ghosts: Mapping[str, ghost.Ghost] = field(default_factory=dict)
    cheap_slots: int = 0  # So many make a small batch, whatever the job's batch size.

    def size(self, seats: int) -> int:
        """The number of slots in every batch. Only a sample with seats is sure to fill many."""
        if seats == UNBOUNDED or self.most_slots == 1:
            return self.most_slots
        return batch_size(seats, max(self.most_slots, self.cheap_slots))


class PerExampleGradients:
    """Rows of `measure`, or of its gradient by some tensors. A failed example's row is NaN."""

    def __init__(
        self,
        context: TrainingContext,
        measure: Measure,
        width: int,
        by: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self._context = context
        self._measure = measure
        self._run = ScratchModel(context.task, context.model, measure)
        self._by = by or {}
        self._methods: dict[Hashable, _Method] = {}
        self.source = RowSource(self.rows, width, context.device)

    def rows(self, indices: Indices, seats: int = UNBOUNDED) -> Iterator[Piece]:
        """Yield each example's row. `seats` is a public bound on the number of examples."""
        drawn = draw_seats(len(indices), seats)

        def alike(
            places: Indices, one: Callable[[int], Any], many: Callable[[Indices], Any]
        ) -> Iterator[Piece]:
            """Yield the rows of examples of one form.

            From their places, `one` gives an example's batch of one, and `many` a stack of those.
            """
            method = self._method(one(places[0]))
            size = method.size(seats)
            for chosen, slots in fill_batches(drawn[places], size):
                at = places[chosen]
                batch = many(at) if method.most_slots > 1 else one(at[0])
                yield from self._compute(method, size, batch, at, slots)

        def held_alike(singles: Mapping[int, Any]) -> Iterator[Piece]:
            places = np.array([*singles])
            return alike(places, singles.__getitem__, lambda at: stack([singles[it] for it in at]))

        if (whole := self._context.examples.whole) and len(indices):
            yield from alike(
                np.arange(len(indices)),
                lambda place: whole(indices[[place]]),
                lambda at: map_tensors(whole(indices[at]), lambda column: column.unsqueeze(1)),
            )
            return
        groups: dict[Hashable, dict[int, Any]] = {}
        held = 0
        # In the order of the seats, those that are held together seldom want the same slot.
        for count, place in enumerate(np.argsort(drawn).tolist(), 1):
            piece = None
            try:
                single = self._context.examples.alone(int(indices[place]))
                if is_stackable(single):
                    groups.setdefault(form(single), {})[place] = single
                    held += count_elements(single) + 1
                else:  # At once, since the next example may be read into the same memory.
                    piece = Piece(np.array([place]), [self._alone(single)])
            except TASK_ERRORS as error:
                piece = self._failed(error, np.array([place]))
            if piece:
                yield piece
            if held > _READ_AHEAD_VALUES or count == len(indices):
                for group in groups.values():
                    yield from held_alike(group)
                groups, held = {}, 0

    def _method(self, single: Any) -> _Method:
        """Tried with zeros for data and weights, so that who brought the form, or when, is moot."""
        if (key := form(single)) not in self._methods:
            if len(self._methods) >= _MAX_FORMS:
                self._methods.clear()
            self._methods[key] = _Method(1)
            with contextlib.suppress(*TASK_ERRORS), self._run.on_zeros():
                blank = map_tensors(single, torch.zeros_like)
                if (method := self._vectorised(blank)).most_slots > 1:
                    before = self._generator_states()
                    # Also as it will really run, since a mode turns off some of torch's fast paths.
                    for mode in (_WithinEachExample(), contextlib.nullcontext()):
                        with mode:
                            self._together(method, 1, stack([blank]), np.arange(1))
                    if self._generator_states() == before:
                        self._methods[key] = method
        return self._methods[key]

    def _generator_states(self) -> list[bytes]:
        """Return a mark that changes with any random draw but those of torch's global generator.

        A whole batch would share such a draw, and it would then matter which batch an example is
        in. So code that makes one takes examples one at a time.
        """
        return [*global_marks(), *self._context.generators.marks()]

    def _vectorised(self, blank: Any) -> _Method:
        context, ghosts = self._context, {}
        # A person's rows are added before their norm is taken, so they have to be written out.
        if context.job.privacy.unit == "record":
            ghosts = ghost.choose(
                context.model, self._by, lambda it: self._run(it, to_device(blank, context.device))
            )
        width = sum(
            ghosts[name].values_held if name in ghosts else tensor.numel()
            for name, tensor in context.weights.trainable.items()
        )
        multiplied_out = sum(it.size for it in ghosts.values() if not it.is_cheaper)
        activations = count_elements(blank) + self._activations(blank) + multiplied_out
        cheap_slots = _SMALL_BATCH_VALUES // (width + activations)
        return _Method(context.slots(width, activations), ghosts, cheap_slots)

    def _activations(self, blank: Any) -> int:
        """Count the values that the forward pass writes for one example."""
        context, counter = self._context, _ValueCounter()  # type: ignore[no-untyped-call]

        def counted(model: torch.nn.Module, batch: Any) -> torch.Tensor:
            with counter:
                return self._measure(model, batch)

        run = ScratchModel(context.task, context.model, counted)
        with run.on_zeros():
            run({}, to_device(blank, context.device))
        return counter.count

    def _compute(
        self, method: _Method, size: int, batch: Any, places: Indices, slots: Indices
    ) -> Iterator[Piece]:
        piece: Piece | None
        try:
            if method.most_slots > 1:
                piece = Piece(places, self._together(method, size, batch, slots))
            else:
                piece = Piece(places, [self._alone(batch)])
        except TASK_ERRORS as error:
            piece = self._failed(error, places) if len(slots) == 1 else None
        if piece:
            yield piece
            return
        for half in slice(len(slots) // 2), slice(len(slots) // 2, None):
            part = map_tensors(batch, itemgetter(half))
            yield from self._compute(method, size, part, places[half], slots[half])

    def _together(self, method: _Method, size: int, batch: Any, slots: Indices) -> list[Block]:
        ghosts, device = method.ghosts, self._context.device
        taken = torch.from_numpy(slots).to(device)

        def seated(column: torch.Tensor) -> torch.Tensor:
            """Each example's batch of one, in its slot, among zeros.

            One more slot is always empty: if zeros raise, they must do so for a full batch too.
            """
            filled = column.new_zeros((size + 1, *column.shape[1:]))
            return filled.index_copy_(0, taken, column)

        def tapped(given: dict[str, torch.Tensor], batch: Any) -> Any:
            with ghost.tapped(ghosts, given) as inputs:
                return self._run({k: v for k, v in given.items() if k not in ghosts}, batch), inputs

        given = {
            name: it.new_zeros(ghosts[name].output_shape) if name in ghosts else self._run.copy(it)
            for name, it in self._by.items()
        }
        function = grad(tapped, has_aux=True) if self._by else tapped
        with warnings.catch_warnings(), fast_max_pooling(self._context.model, device):
            warnings.filterwarnings("ignore", "There is a performance drop")
            found, inputs = vmap(function, in_dims=(None, 0), randomness="different")(
                given, map_tensors(to_device(batch, device), seated)
            )
        if not self._by:
            return [_joined([found.index_select(0, taken)], len(slots))]
        blocks: list[Block] = []
        for is_ghost, names in itertools.groupby(self._by, ghosts.__contains__):
            if is_ghost:
                blocks += [ghosts[it].block(inputs[it], found[it], taken) for it in names]
            else:
                parts = [found[name].index_select(0, taken) for name in names]
                blocks.append(_joined(parts, len(slots)))
        return blocks

    def _alone(self, single: Any) -> Dense:
        given = {name: self._run.copy(it).requires_grad_() for name, it in self._by.items()}
        found = self._run(given, to_device(single, self._context.device))
        if not given:
            return _joined([found], 1)
        parts = torch.autograd.grad(found, list(given.values()), materialize_grads=True)
        return _joined([part.to_dense() for part in parts], 1)

    def _failed(self, error: BaseException, places: Indices) -> Piece:
        self._context.skipped.add(error)
        nan = torch.tensor(math.nan, dtype=torch.float64, device=self._context.device)
        return Piece.of_rows(places, nan.expand(1, self.source.width))


def _joined(parts: Sequence[torch.Tensor], count: int) -> Dense:
    widths = [part.numel() // count for part in parts]
    rows = parts[0].new_empty((count, sum(widths)), dtype=torch.float64)
    for part, columns in zip(parts, rows.split(widths, dim=1), strict=True):
        columns.copy_(part.detach().reshape(columns.shape))
    return Dense(rows)
