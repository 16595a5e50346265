"""Random generators that a task, its model, its dataset or a transform keeps for itself.

Seeding the global ones does not reach these. Left alone, they repeat their draws in every loader
worker and round, and whoever reads the code knows the draws of one that has a fixed seed.
"""

import contextlib
import enum
import gc
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch

from blindsum_common.hashing import digest
from blindsum_common.privacy.randomness import KEY_BYTES, keyed_generator

Generator: TypeAlias = (
    random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator
)

# Where the 624 words of the Mersenne Twister lie in the state of torch's CPU generator.
_TWISTER_WORDS = slice(3, 3 + 624)
_LEAVES = (str, bytes, int, float, type(None), torch.Tensor, np.generic, ModuleType)
# The only modules of the standard library whose objects are looked into. Through a logger or a
# thread, the search would reach the whole process.
_SEARCHED_MODULES = {"builtins", "collections", "functools", "types"}
_SKIPPED_TYPES = {"frame", "traceback", "code"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OURS = {"blindsum", "blindsum_common", "blindsum_client"}


class TaskGenerators:
    """The random generators that can be reached from some root objects.

    They are searched for once, when first needed.
    """

    def __init__(self, *roots: object) -> None:
        self._roots = roots
        self._groups: list[list[Generator]] | None = None

    def groups(self) -> list[list[Generator]]:
        """Return the generators, grouped by the state in which they were found.

        A group is seeded alike and so stays in step, as an image's transform and its mask's must.
        """
        if self._groups is None:
            alike: dict[bytes, list[Generator]] = {}
            for generator in _reachable(self._roots):
                alike.setdefault(_state_digest(generator), []).append(generator)
            self._groups = list(alike.values())
        return self._groups

    def layout(self) -> list[tuple[str, int | None]]:
        """Return the type and the group of each generator that can be reached now, in order."""
        numbers = {id(it): number for number, group in enumerate(self.groups()) for it in group}
        return [(type(it).__name__, numbers.get(id(it))) for it in _reachable(self._roots)]

    def adopt(self, layout: list[tuple[str, int | None]]) -> None:
        """Group the generators as those were of which they are copies, in another process."""
        found = list(_reachable(self._roots))
        if [type(it).__name__ for it in found] != [kind for kind, _ in layout]:
            raise ValueError("the copy has other random generators")
        numbers = [-1 if number is None else number for _, number in layout]
        self._groups = [[] for _ in range(max(numbers, default=-1) + 1)]
        for generator, number in zip(found, numbers, strict=True):
            if number >= 0:
                self._groups[number].append(generator)

    def forget(self) -> None:
        """Drop the generators found, so that the next use searches again."""
        self._groups = None

    def marks(self) -> list[bytes]:
        """Return a digest of each generator's state, which changes with any draw."""
        return [_state_digest(generator) for group in self.groups() for generator in group]

    @contextlib.contextmanager
    def seeded(self, seed: int | bytes) -> Iterator[None]:
        """Seed each group from `seed` within this context, and restore all states afterwards."""
        groups = self.groups()
        before = [(generator, _state(generator)) for group in groups for generator in group]
        try:
            for number, group in enumerate(groups):
                for generator in group:
                    _seed(generator, digest("own generator", seed, number))
            yield
        finally:
            for generator, state in before:
                _set_state(generator, state)


def global_marks() -> list[bytes]:
    """Return a digest of the states of Python's and NumPy's global generators."""
    return [_state_digest(random._inst), _state_digest(np.random.mtrand._rand)]


def task_variables(root: object) -> list[tuple[object, str, object]]:
    """Return the owner, name and value of the task's globals and class variables that `root` uses.

    Pickle leaves them out, though the task may have changed them since its import.
    """
    found: dict[tuple[int, str], tuple[object, str, object]] = {}
    for item in _walk([root]):
        owners: list[Any] = []
        if type(item) is FunctionType and is_task_code(item.__module__):
            names = list(_names(item.__code__))
            modules = [it for it in _globals_of(item) if isinstance(it, ModuleType)]
            owners = [
                sys.modules[item.__module__],
                *(m for m in modules if is_task_code(m.__name__)),
            ]
        elif issubclass(type(item), type) and is_task_code(item.__module__):
            names = [] if issubclass(item, enum.Enum) else list(vars(item))
            owners = [item]
        for owner in owners:
            for name in filter(vars(owner).__contains__, names):
                value = vars(owner)[name]
                if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__")):
                    found[id(owner), name] = owner, name, value
    return list(found.values())


def fill_twister(generator: torch.Generator, seed: bytes) -> None:
    """Fill the whole Mersenne Twister state of a torch CPU generator from a secret seed.

    `manual_seed` uses only 32 bits of a seed, which are few enough to search.
    """
    state = generator.get_state()
    words = state.numpy().view(np.uint64)[_TWISTER_WORDS]
    words[:] = np.frombuffer(keyed_generator(seed[:KEY_BYTES]).bytes(4 * len(words)), np.uint32)
    generator.set_state(state)


def _seed(generator: Generator, seed: bytes) -> None:
    """Seed a generator in place, since several transforms may share it."""
    entropy = int.from_bytes(seed)
    if isinstance(generator, random.Random):
        generator.seed(entropy)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(entropy % 2**64)
        if generator.device.type == "cpu":
            fill_twister(generator, seed)
    else:
        inner = (
            generator._bit_generator if isinstance(generator, np.random.RandomState) else generator
        )
        _set_state(generator, type(inner)(np.random.SeedSequence(entropy)).state)


def _state(generator: Generator) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.state


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def _state_digest(generator: Generator) -> bytes:
    """Return a digest that is equal for generators that would draw the same numbers."""

    def flat(state: Any) -> Iterator[bytes]:
        if isinstance(state, dict):
            for value in state.values():
                yield from flat(value)
        else:
            is_array = isinstance(state, np.ndarray | torch.Tensor)
            yield np.asarray(state).tobytes() if is_array else repr(state).encode()

    return digest("state of a generator", *flat(_state(generator)))


def _reachable(roots: Iterable[object]) -> Iterator[Generator]:
    """Yield the non-global generators that `roots` lead to, in the same order in any process."""
    for item in _walk(roots):
        if issubclass(type(item), Generator) and not isinstance(item, random.SystemRandom):
            yield item


def _walk(roots: Iterable[object]) -> Iterator[Any]:
    """Yield each object that `roots` lead to, breadth first."""
    shared = random._inst, np.random.mtrand._rand, torch.default_generator
    seen: dict[int, object] = {id(generator): generator for generator in shared}
    waiting = deque(roots)
    while waiting:
        item = waiting.popleft()
        kind = type(item)
        if issubclass(kind, _LEAVES) or id(item) in seen:
            continue
        seen[id(item)] = item
        if not issubclass(kind, Generator):
            waiting.extend(_held_by(item))
        yield item


def _held_by(item: Any) -> Iterable[object]:
    """Return the objects that `item` refers to and that the search should visit."""
    kind = type(item)
    if kind is dict:
        return list(item.values())
    if kind in (list, tuple):
        return list(item)
    if issubclass(kind, np.random.Generator):
        return [item.bit_generator]
    if issubclass(kind, np.ndarray):
        return item.ravel().tolist() if item.dtype == object else []
    if kind is MethodType:
        return [item.__self__, item.__func__]
    if kind is FunctionType:
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, *_globals_of(item)]
    if issubclass(kind, type):  # MONAI's transforms share a generator that their class holds.
        own = is_task_code(item.__module__)
        values = [] if _package(item) in sys.stdlib_module_names else vars(item).values()
        return [*item.__bases__, *(it for it in values if own or type(it) is not FunctionType)]
    package = _package(kind)
    if package in sys.stdlib_module_names and (
        package not in _SEARCHED_MODULES or kind.__name__ in _SKIPPED_TYPES
    ):
        return []
    # Asking for its dictionary first gives the attributes in one order, however they were stored.
    with contextlib.suppress(AttributeError):
        object.__getattribute__(item, "__dict__")
    return gc.get_referents(item)


def _globals_of(function: FunctionType) -> Iterator[object]:
    """Yield the globals that a task's function names, in its own module or another of the task."""
    if not is_task_code(function.__module__):
        return
    names = list(_names(function.__code__))
    for name in names:
        yield (value := function.__globals__.get(name, sys.modules.get(name)))
        if isinstance(value, ModuleType) and is_task_code(value.__name__):
            yield from map(vars(value).get, names)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def is_task_code(module: object) -> bool:
    """Return whether the module of this name is the task's own, and not an installed library."""
    if not isinstance(module, str) or module.partition(".")[0] in _OURS:
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return isinstance(file, str) and not file.startswith(_INSTALLED)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
