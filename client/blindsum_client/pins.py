"""The peers that a site has pinned, so that it need not take the coordinator's word for them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from blindsum.errors import InputError
from blindsum.files import write_file
from blindsum.identity import fingerprint
from blindsum.v1.sum_pb2 import SiteKeys
from blindsum_client.policy import RefusalError


class Pins(BaseModel):
    """Pinning is on for as long as the file exists, even with nobody in it."""

    version: Literal[1] = 1
    peers: dict[str, str] = Field(default_factory=dict)  # Fingerprints, by name.


def load_pins(path: Path) -> Pins | None:
    try:
        return Pins.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(
            f"{path} is damaged, or from a newer Blindsum. Restore it, or upgrade."
        ) from None


def save_pins(path: Path, pins: Pins) -> None:
    write_file(path, pins.model_dump_json(indent=2))


def parse_fingerprint(text: str) -> str:
    digits = re.sub(r"[\s:-]", "", text).lower()
    if not re.fullmatch(r"[0-9a-f]{32}", digits):
        raise InputError(
            f"{text!r} is not a whole fingerprint. Ask that site's administrator for the 32 digits "
            "that `blindsum client trust DIR` shows there."
        )
    return bytes.fromhex(digits).hex("-", 2)


def require_pinned(path: Path, peers: Iterable[SiteKeys]) -> None:
    if pins := load_pins(path):
        for keys in peers:
            if pins.peers.get(keys.site) != fingerprint(keys.identity):
                why = (
                    "has another key than it pinned" if keys.site in pins.peers else "is not pinned"
                )
                raise RefusalError("trust", f"this site pins its peers, and {keys.site} {why}")
