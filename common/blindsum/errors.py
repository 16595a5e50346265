"""Errors, sorted by whose fault they are."""


class BlindsumError(Exception):
    """A failure whose message is written for the user. The command exits with status 1."""


class InputError(BlindsumError):
    """The user's own file or argument is wrong. The command exits with status 2."""


class ProtocolError(BlindsumError):
    """The other party sent something malformed, out of turn or forbidden."""
