"""Federated training, private by default.

The public Python interface is what `__all__` lists. Every other module may change.
"""

from blindsum.errors import BlindsumError, InputError
from blindsum.task import Task

__all__ = ["BlindsumError", "InputError", "Task"]
