"""A rank other than the first. The worker starts it, and it ends when its input does."""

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
    # The task's code may read as it likes without touching the worker's pipe.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    folder = Path(tempfile.gettempdir(), f"blindsum-rank-{secrets.token_hex(16)}")
    threading.Thread(target=_end_with, args=(lifeline, folder), daemon=True).start()
    try:
        from blindsum_client.executors.pytorch.ranks.serving import serve

        serve(greeting, folder)
    except BaseException as error:
        print(getattr(error, "trace", "") + f"A rank has ended: {error}", file=sys.stderr)
    _end(folder, 1)


def _end_with(lifeline: int, folder: Path) -> None:
    while os.read(lifeline, 1):
        pass
    _end(folder, 0)


def _end(folder: Path, status: int) -> NoReturn:
    """At once, since an orderly exit would wait for a group that may be gone."""
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)


if __name__ == "__main__":
    main()
