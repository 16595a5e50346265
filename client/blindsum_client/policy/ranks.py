"""The `[ranks]` table of a site's policy. Nothing here needs torch."""

import ipaddress
from typing import Annotated, Self

from pydantic import Field, model_validator

from blindsum_common.settings.toml import Section


class Ranks(Section):
    """The processes, on this machine and others, among which a site divides its training."""

    local: int = Field(1, ge=1, le=64)  # On this machine, counting the worker.
    # For each rank elsewhere, the command that starts it.
    remote: list[Annotated[list[str], Field(min_length=1)]] = Field(default_factory=list)
    address: str | None = None  # The IP address at which the remote ranks reach this machine.

    @property
    def size(self) -> int:
        return self.local + len(self.remote)

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.remote and self.address is None:
            raise ValueError("remote needs address, at which the other machines reach this one")
        if self.address is not None and ipaddress.ip_address(self.address).is_unspecified:
            raise ValueError("address should be that of one network interface, not of them all")
        return self
