"""How a job shrinks what travels: a method, and the width of each value."""

import math
from typing import Annotated, Final, Literal, TypeAlias

from pydantic import Field

from blindsum_common.settings.toml import AnyCase, Section

Method: TypeAlias = Literal["none", "quantize", "topk", "lowrank", "sign", "submodel", "distill"]

FULL_WIDTH: Final = 32
# With this much noise, rounding each site's share separately leaks nothing.
# docs/explanation/privacy.md has the argument.
MIN_NOISE_STEPS: Final = 4


class Compression(Section):
    method: Annotated[Method, AnyCase] = "none"
    bits: int | None = Field(None, ge=1, le=FULL_WIDTH)
    ratio: float | None = Field(None, ge=1e-6, le=1e6)
    rank: int = Field(4, ge=1, le=1024)
    public: str | None = Field(None, min_length=1)
    student_epochs: int = Field(20, ge=1, le=10_000)

    @property
    def width(self) -> int:
        """The bits that the job asks for. A sum takes more where its roster or noise needs them."""
        return self.bits or (8 if self.method == "quantize" else FULL_WIDTH)

    @property
    def factor(self) -> float:
        """How many times fewer values `topk` or `submodel` sends: 10 and 0.1 say the same."""
        ratio = self.ratio or (10.0 if self.method == "topk" else 2.0)
        return max(ratio, 1 / ratio)

    @property
    def active(self) -> bool:
        return self.method != "none" or self.width < FULL_WIDTH


def least_reach(sites: int, noised: bool) -> float:
    """How many grid steps a ring must hold either side of zero, before there is any signal.

    That is some deviations of the sites' noise, or else of their stochastic rounding.
    """
    return 3.5 * MIN_NOISE_STEPS * math.sqrt(sites) if noised else 4 * math.sqrt(sites / 6)


def bits_for(reach: float) -> int:
    return (math.ceil(reach) - 1).bit_length() + 1
