"""The only place that imports Ultralytics, which is optional and goes online unless told not to."""

import atexit
import functools
import importlib
import os
import shutil
import tempfile
from types import ModuleType

from blindsum_common.errors import InputError, missing_extra

# Ultralytics reads these as it is first imported.
_SWITCHES = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


def ultralytics(module: str) -> ModuleType:
    """Import a module of Ultralytics, such as "nn.tasks", with its network access turned off."""
    _switch_off()
    try:
        # The program that calls `simulate` may have imported it before the switches were set.
        vars(importlib.import_module("ultralytics.utils.checks")).update(
            AUTOINSTALL=False, ONLINE=False
        )
        return importlib.import_module(f"ultralytics.{module}")
    except ImportError as error:
        problem = f"A yolo job needs Ultralytics, which cannot be imported ({error})"
        if any(library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")):
            raise InputError(
                f"{problem}. Its OpenCV needs system libraries. On Debian or Ubuntu, run: "
                "apt-get install libgl1 libglib2.0-0"
            ) from None
        raise missing_extra(problem, "yolo", "Its licence is AGPL-3.0") from None


@functools.cache
def _switch_off() -> None:
    # An empty folder, so that the account's own settings, keys and loggers play no part.
    settings = tempfile.mkdtemp(prefix="blindsum-yolo-")
    atexit.register(shutil.rmtree, settings, ignore_errors=True)
    os.environ.update(_SWITCHES, YOLO_CONFIG_DIR=settings)
    os.environ.pop("ULTRALYTICS_API_KEY", None)
