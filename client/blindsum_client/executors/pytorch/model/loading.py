"""Importing a bundle's code without leaving it where another job or site would find it."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from blindsum_client.executors.failures import failing
from blindsum_common.errors import InputError
from blindsum_common.settings.job import Code

Base = TypeVar("Base")
_RESERVED = sys.stdlib_module_names | {
    "torch",
    "numpy",
    "blindsum",
    "blindsum_common",
    "blindsum_client",
}


class TaskCode:
    """A bundle's modules, which can be imported by their plain names only while it is active.

    Plain names are what sibling imports use, and what a spawned loader worker looks up.
    """

    def __init__(self, spec: Code, folder: Path) -> None:
        self._spec = spec
        self._folder = str(folder.absolute())
        sources = [name for name in (spec.entry_file, *spec.files) if name.endswith(".py")]
        self._roots = {name.removesuffix(".py").partition("/")[0] for name in sources}
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the bundle's modules importable within this context, and hide them afterwards."""
        if taken := sorted(self._roots & _RESERVED):
            raise InputError(
                f"The job's file or folder {taken[0]!r} would hide the library of that name. "
                "Rename it."
            )
        displaced = self._pop_modules()
        sys.modules.update(self._modules)
        sys.path.insert(0, self._folder)
        # Cached bytecode could outlive the source that the administrator approved.
        cached, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = cached
            with contextlib.suppress(ValueError):
                sys.path.remove(self._folder)
            sys.path_importer_cache.pop(self._folder, None)
            self._modules = self._pop_modules()
            sys.modules.update(displaced)

    def task_class(self, base: type[Base]) -> type[Base]:
        """Import the class that `task.entry` names, which must be a subclass of `base`."""
        spec = self._spec
        importlib.invalidate_caches()
        stem = spec.entry_file.removesuffix(".py")
        if "." in stem:
            raise InputError(f"Python cannot import {spec.entry_file}. Leave only the dot of .py.")
        found = getattr(importlib.import_module(stem.replace("/", ".")), spec.entry_class, None)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise InputError(
                f"{spec.entry_file} has no subclass of blindsum.{base.__name__} named "
                f"{spec.entry_class}. Define one, or correct task.entry."
            )
        return found

    def construct(self, task_class: type[Base]) -> Base:
        """Instantiate the task's class with a copy of the job's `[task.options]`."""
        return task_class(**deepcopy(self._spec.options))

    def _pop_modules(self) -> dict[str, ModuleType]:
        """Remove from `sys.modules`, and return, the modules that have the bundle's names."""
        present = self._roots & sys.modules.keys()
        names = list(present)
        if any(hasattr(sys.modules[name], "__path__") for name in present):  # Only packages nest.
            names = [name for name in list(sys.modules) if name.partition(".")[0] in present]
        return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def running(code: TaskCode | None, context: str = "The task failed") -> Iterator[None]:
    """Make the task's code importable, if it has any, and turn its errors into WorkError."""
    with (
        failing("import", "Cannot load the task's code"),
        code.active() if code else contextlib.nullcontext(),
        failing("task", context),
    ):
        yield
