"""Errors, sorted by whose fault they are."""


class BlindsumError(Exception):
    """A failure whose message is written for the user. The command exits with status 1."""


class InputError(BlindsumError):
    """The user's own file or argument is wrong. The command exits with status 2."""


class StorageError(BlindsumError):
    """A disk or database refused a write. What was stored is intact, and a retry may work."""


class NotYetError(BlindsumError):
    """The coordinator cannot complete a call as things stand, and the caller should repeat it."""


class ProtocolError(BlindsumError):
    """The other party sent something malformed, out of turn or forbidden."""


def missing_extra(problem: str, extra: str, *notes: str) -> InputError:
    """Return an error that says how to install an optional extra of Blindsum.

    The remedy names the source folder, since a package index may hold a stranger's "blindsum".
    """
    remedy = f"In Blindsum's source folder, run: pip install '.[{extra}]'"
    return InputError(". ".join([problem, remedy, *notes]) + ".")
