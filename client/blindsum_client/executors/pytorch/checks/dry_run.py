"""Running a task's code repeatably, so that two runs differ only if their batches do."""

import contextlib
import math
import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from blindsum_client.executors.pytorch.checks.synthetic import Uncollated
from blindsum_client.executors.pytorch.model.batches import to_device
from blindsum_client.executors.pytorch.model.collation import Collation
from blindsum_client.executors.pytorch.model.constraints import spectral_norms
from blindsum_client.executors.pytorch.model.generators import TaskGenerators
from blindsum_client.executors.pytorch.model.scratch import ScratchModel
from blindsum_client.executors.pytorch.model.seeding import seeded
from blindsum_common.model.spectral import singular_vectors
from blindsum_common.tasks.api import Task

Result = TypeVar("Result")

_DROPOUTS = {
    getattr(functional, name) for name in dir(functional) if "dropout" in name and name[0] != "_"
}
_RANDOM_IN_TRAINING = (nn.RNNBase, nn.MultiheadAttention, nn.RReLU)
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
# Every such loss ignores this label unless told otherwise, so it says nothing of the data.
_USUAL_IGNORED = -100
_MOST_SPECIAL = 6


class _RecordingMode(TorchFunctionMode):
    """A torch mode that turns dropout off, and records what the checks need to know of a run.

    `special` holds the values that the code treats specially, such as a padding index.
    """

    def __init__(self) -> None:
        super().__init__()
        self.special: dict[float, None] = {}
        self.weighs_soft_labels = False
        # The largest scalar that a sum or difference nearly cancelled, which amplifies rounding.
        self.cancelled = 0.0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        name = getattr(func, "__name__", "").strip("_")
        if name in _COMPARISONS and len(args) == 2 and type(args[1]) in (int, float):
            self._note(args[1])
            if name in ("lt", "ge"):  # The threshold lies between this value and the one below.
                self._note(args[1] - 1)
        elif func in _BY_CLASS:
            if kwargs.get("ignore_index", _USUAL_IGNORED) != _USUAL_IGNORED:
                self._note(kwargs["ignore_index"])
            if (weight := kwargs.get("weight")) is not None:
                self._note(int(weight.argmax()), int(weight.argmin()))
                self.weighs_soft_labels |= args[1].is_floating_point()
        result = func(*args, **kwargs)
        is_sum = name in ("add", "sub", "rsub") and args and isinstance(result, torch.Tensor)
        if is_sum and result.numel() == 1 and result.is_floating_point():
            size = abs(float(torch.as_tensor(args[0]).detach()))
            if abs(float(result.detach())) < size / 10:
                self.cancelled = max(self.cancelled, size)
        return result

    def _note(self, *values: float) -> None:
        for value in values:
            if len(self.special) < _MOST_SPECIAL and abs(value) < 2**31 and value == int(value):
                self.special[value] = None


class DryRun:
    """Runs a task's code with fixed seeds and no dropout, leaving model and task unchanged."""

    def __init__(self, task: Task, model: nn.Module, device: torch.device) -> None:
        self.task = task
        self.model = model
        self.collation = Collation(task)
        self._device = device
        self.watching = _RecordingMode()
        self._own = TaskGenerators(task, model)
        self._weights = _nonzero_weights(model)
        # Spectral norm's vectors are computed afresh from the weights, so they are no state.
        self._spectral_layers: set[nn.Module] = set()
        self._vectors: dict[str, torch.Tensor] = {}
        for weight, pair in spectral_norms(model).items():
            self._spectral_layers.add(model.get_submodule(pair.left.rpartition(".")[0]))
            vectors = singular_vectors(weight.detach().cpu().double().numpy(), pair.dim)
            for name, vector in zip((pair.left, pair.right), vectors, strict=True):
                self._vectors[name] = torch.from_numpy(vector).to(weight)
        floats = [it.dtype for it in model.parameters() if it.is_floating_point()]
        self._precision = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)

    def watch_afresh(self) -> None:
        """Forget what was recorded of earlier runs."""
        self.watching = _RecordingMode()

    def on_copy(self, action: Callable[[], Result], flipped: bool = False) -> Result:
        """Run `action` while the model holds throwaway copies of its tensors.

        `flipped` negates the weights, so that a model that predicted one class predicts another.
        """
        given = {name: -it if flipped else it.clone() for name, it in self._weights.items()}
        given |= {name: vector.clone() for name, vector in self._vectors.items()}
        results: list[Result] = []

        def measure(*_: Any) -> torch.Tensor:
            results.append(action())
            return torch.empty(0)

        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            ScratchModel(self.task, self.model, measure)(given, None)
        return results[0]

    def call(
        self, method: Callable[[nn.Module, Any], Result], batch: Any, training: bool, seed: int = 0
    ) -> tuple[Result, Hashable]:
        """Call `method` on the model and a batch. Use this inside `on_copy`.

        Returns the result, and the state in which it left the random generators, or None if it drew
        no random numbers.
        """
        self.model.train(training)
        for layer in self.model.modules():
            if layer in self._spectral_layers or isinstance(layer, _RANDOM_IN_TRAINING):
                layer.training = False
        with self._seeded(seed) as marks, self.watching:
            if isinstance(batch, Uncollated):
                batch = self.collation(batch)
            result = method(self.model, to_device(batch, self._device))
        return result, None if marks[0] == marks[1] else marks[1]

    def tolerance(self, *values: torch.Tensor) -> float:
        """Return the largest difference among these results that rounding alone could explain."""
        precision = self._precision
        joined = torch.cat([value.flatten() for value in values])
        joined = joined[joined.isfinite()]
        for dtype in (torch.float16, torch.bfloat16):  # The task may compute in half precision.
            if torch.equal(joined.to(dtype).to(joined.dtype), joined):
                precision = max(precision, torch.finfo(dtype).eps)
        largest = float(joined.abs().max()) if len(joined) else 0.0
        lost = 8 * max(self._precision, torch.finfo(torch.float32).eps) * self.watching.cancelled
        return max(max(4 * precision, 3e-5) * largest, lost, 2e-6)

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[list[Hashable]]:
        """Seed all generators, and yield a list that gets their states before and after."""
        with seeded(seed, self._device, self._own):
            marks = [self._generator_states()]
            yield marks
            marks.append(self._generator_states())

    def _generator_states(self) -> Hashable:
        states = [torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self._device))
        legacy: Any = np.random.get_state()
        arrays = [legacy[1], *(state.numpy() for state in states)]
        return random.getstate(), legacy[2], *(it.tobytes() for it in arrays), *self._own.marks()


def _nonzero_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the trainable weights, with random values in place of tensors that are all zero.

    Zero weights would hide the effect of the examples.
    """
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            weights[name] = weight = parameter.detach()
            if weight.numel() and not weight.any():
                spread = 1 / math.sqrt(weight[0].numel()) if weight.dim() > 1 else 0.1
                weights[name] = (spread * torch.randn(weight.shape, generator=generator)).to(weight)
    return weights
