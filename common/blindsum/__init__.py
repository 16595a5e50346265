"""Federated training, private by default.

The public Python interface is what `__all__` lists. Every other module may change.
"""

import importlib
from typing import TYPE_CHECKING

from blindsum.errors import BlindsumError, InputError
from blindsum.task import SplitTask, Task

if TYPE_CHECKING:
    from blindsum_cli.simulation import simulate

__all__ = ["BlindsumError", "InputError", "SplitTask", "Task", "simulate"]


def __getattr__(name: str) -> object:
    # The simulator holds both a coordinator and sites, so neither of those may load it.
    if name == "simulate":
        return importlib.import_module("blindsum_cli.simulation").simulate
    raise AttributeError(f"module 'blindsum' has no attribute {name!r}")
