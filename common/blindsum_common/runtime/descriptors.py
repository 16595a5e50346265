"""Allowing enough open files for thousands of connections, or of simulated sites' ledgers."""

import contextlib


def allow_many_open_files() -> None:
    """Raise the soft limit, which is often 1,024, to the hard one."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
