"""Federated training, private by default.

The public Python interface is what `__all__` lists. Every other module may change.
"""

from typing import TYPE_CHECKING

from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.tasks.api import SplitTask, Task

if TYPE_CHECKING:
    from blindsum.simulation import simulate

__all__ = ["BlindsumError", "InputError", "SplitTask", "Task", "simulate"]


def __getattr__(name: str) -> object:
    # A task's code imports this package in a site's worker, which must not load a coordinator.
    if name == "simulate":
        from blindsum.simulation import simulate

        return simulate
    raise AttributeError(f"module 'blindsum' has no attribute {name!r}")
