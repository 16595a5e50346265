"""Writing TOML with tomlkit, in such a way that users' text can never become anything but text."""

from collections.abc import Mapping

import tomlkit


def to_toml(settings: Mapping[str, object]) -> str:
    """Return the settings as a TOML document. Values may be plain ones or tomlkit's items.

    tomlkit escapes control characters, but leaves others that an editor hides or obeys, such as a
    right-to-left override. Those are escaped here, so that a reader sees what a parser sees.
    """
    return "".join(
        character if character.isprintable() or character == "\n" else f"\\U{ord(character):08X}"
        for character in tomlkit.dumps(settings)
    )
