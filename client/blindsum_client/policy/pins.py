"""The peers that a site's administrator has confirmed, as `trusted.json` stores them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from blindsum_client.folder import MemberFolder
from blindsum_common.errors import InputError
from blindsum_common.membership.identity import fingerprint
from blindsum_common.membership.trust import FEDERATION_BYTES, federation_fingerprint
from blindsum_common.storage.files import write_file


class Pins(BaseModel):
    """The identity keys that a site has confirmed for its peers."""

    version: Literal[1, 2] = 2
    peers: dict[str, str] = Field(default_factory=dict)  # Fingerprints, by name.
    # Whether the site refuses to aggregate with any site that is not pinned, as it does once a peer
    # has been pinned by name. Otherwise it takes part, and adds the whole noise itself.
    exclusive: bool = True


def load_pins(path: Path) -> Pins | None:
    """Read a site's pins, or return None if the file does not exist."""
    try:
        return Pins.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(
            f"{path} is damaged, or from a newer Blindsum. Restore it, or upgrade."
        ) from None


def save_pins(path: Path, pins: Pins) -> None:
    write_file(path, pins.model_copy(update={"version": 2}).model_dump_json(indent=2))


def parse_fingerprint(text: str) -> str:
    return _parse_hex(text, 16, "a whole fingerprint", "that site's administrator")


def list_fingerprint(folder: MemberFolder, sites: Mapping[str, str]) -> str:
    """Return the fingerprint of the coordinator's list of sites.

    Raises InputError unless the list has this site's own key under its name.
    """
    name = folder.membership.name
    if sites.get(name) != fingerprint(folder.identity().public):
        raise InputError(
            f"The coordinator's list does not have this site's key under the name {name}, so "
            "another party may be posing as this site. Confirm nothing, and tell the other sites."
        )
    return federation_fingerprint(folder.federation().id, sites)


def confirm_federation(folder: MemberFolder, sites: Mapping[str, str], agreed: str) -> None:
    """Confirm every site of the list, if it has the fingerprint that the administrators agreed."""
    agreed = _parse_hex(
        agreed, FEDERATION_BYTES, "a federation's whole fingerprint", "another administrator"
    )
    if agreed != list_fingerprint(folder, sites):
        raise InputError(
            "The list of sites that the coordinator shows here has another fingerprint. If a site "
            "has joined or left since you compared, compare again. If not, the coordinator shows "
            "different lists to different sites: confirm nothing."
        )
    before = load_pins(folder.pins) or Pins(exclusive=False)
    for name, pinned in before.peers.items():
        if before.exclusive and sites.get(name, pinned) != pinned:
            raise InputError(
                f"The list has another key for {name} than this site pinned. If that site has a "
                f"new key, first run `blindsum client trust {folder.path} {name} --remove`."
            )
    save_pins(folder.pins, Pins(peers=dict(sites), exclusive=before.exclusive))


def _parse_hex(text: str, size: int, what: str, whom: str) -> str:
    digits = re.sub(r"[\s:-]", "", text).lower()
    if not re.fullmatch(f"[0-9a-f]{{{2 * size}}}", digits):
        raise InputError(
            f"{text!r} is not {what}. Ask {whom} for the {2 * size} digits that "
            "`blindsum client trust DIR` shows there."
        )
    return bytes.fromhex(digits).hex("-", 2)
