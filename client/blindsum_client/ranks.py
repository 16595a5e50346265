"""The process of a rank other than 0. The worker starts it, and it exits when its stdin closes."""

import os
import secrets
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import NoReturn


def main() -> None:
    greeting = sys.stdin.buffer.readline()
    # Standard input becomes /dev/null, so that the task's code cannot read the worker's pipe.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    folder = Path(tempfile.gettempdir(), f"blindsum-rank-{secrets.token_hex(16)}")
    threading.Thread(target=_exit_when_closed, args=(pipe, folder), daemon=True).start()
    try:
        from blindsum_client.executors.pytorch.ranks.serving import serve

        serve(greeting, folder)
    except BaseException as error:
        print(getattr(error, "trace", "") + f"A rank has ended: {error}", file=sys.stderr)
    _exit_now(folder, 1)


def _exit_when_closed(pipe: int, folder: Path) -> None:
    """Exit as soon as the worker closes its end of the pipe."""
    while os.read(pipe, 1):
        pass
    _exit_now(folder, 0)


def _exit_now(folder: Path, status: int) -> NoReturn:
    """Delete the rank's folder and exit at once.

    An orderly exit would wait for a process group that may be gone.
    """
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)


if __name__ == "__main__":
    main()
