"""The process of a rank other than 0. The worker starts it, and it exits when its stdin closes."""

import os
import secrets
import sys
import tempfile
from pathlib import Path

from blindsum_client.lifeline import Lifeline


def main() -> None:
    greeting = sys.stdin.buffer.readline()
    if not greeting.endswith(b"\n"):  # The worker has died.
        return
    # Standard input becomes /dev/null, so that the task's code cannot read the worker's pipe.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    folder = Path(tempfile.gettempdir(), f"blindsum-rank-{secrets.token_hex(16)}")
    lifeline = Lifeline(lambda: _wait_until_closed(pipe), folder)
    try:
        from blindsum_client.executors.pytorch.ranks.serving import serve

        serve(greeting, folder)
    except BaseException as error:
        lifeline.pause()
        print(getattr(error, "trace", "") + f"A rank has ended: {error}", file=sys.stderr)
    lifeline.exit(1)


def _wait_until_closed(pipe: int) -> None:
    while os.read(pipe, 1):
        pass


if __name__ == "__main__":
    main()
