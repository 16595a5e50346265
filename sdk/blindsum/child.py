"""The `blindsum` command as the child of a simulator or a notebook, which it must not outlive.

The parent holds a pipe to this process's standard input, and never writes to it. The pipe closes
when the parent ends, even if it was killed.
"""

import os
import signal
import sys
import threading

from blindsum.cli.main import main


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    main()
