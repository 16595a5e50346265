"""Allowing enough open files for thousands of connections, or of simulated sites' ledgers."""

import contextlib
import sys


def allow_many_open_files() -> None:
    """Raise the soft limit, which is often 1,024, to the hard one."""
    if sys.platform == "win32":  # It has no such limit.
        return
    import resource

    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
