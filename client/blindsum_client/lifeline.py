"""Ending a child process at once, and silently, when its parent has gone.

A parent's death breaks the child's pipes and may take its files, and the child can trip over that
before it learns the cause. So it reports an error only if its parent is still there a moment later.
"""

import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

_GRACE_SECONDS = 2.0


class Lifeline:
    """Ends this process when `wait_for_parent` returns, and first deletes its `folder`."""

    def __init__(self, wait_for_parent: Callable[[], object], folder: Path | None = None) -> None:
        self._folder = folder
        self._thread = threading.Thread(target=self._watch, args=(wait_for_parent,), daemon=True)
        self._thread.start()

    def pause(self) -> None:
        """Return only if the parent is still there. Call this before reporting an error."""
        self._thread.join(_GRACE_SECONDS)

    def exit(self, status: int) -> NoReturn:
        """Exit even in the middle of training. An orderly exit could wait for what is gone."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(status)

    def _watch(self, wait_for_parent: Callable[[], object]) -> None:
        try:
            wait_for_parent()
        finally:
            self.exit(0)
