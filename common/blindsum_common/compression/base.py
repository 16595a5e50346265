"""The interface of a compression method. This base class sends every weight.

A site's update goes through `Compressor.compress` before the gate clips it and adds noise. That
step is linear and makes nothing longer, so a record's share of the update stays within its bound.
The coordinator undoes it on the total, with the `RoundCodec` that it drew for the round.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import numpy as np

from blindsum_common.arrays import Array, Floats, all_finite
from blindsum_common.compression.patch import DENSE_BITS
from blindsum_common.compression.projection import Projection
from blindsum_common.compression.rotation import fast_transform_length, rotate, unrotate
from blindsum_common.model.manifest import FlatModel, Manifest
from blindsum_common.settings.compression import FULL_WIDTH, bits_for, least_reach
from blindsum_common.settings.job import JobSettings
from blindsum_common.v1 import sum_pb2

Packing: TypeAlias = "sum_pb2.Packing.ValueType"

QUANTIZE = 'compression.method = "quantize"'
# What a weight's change takes in a patch, once deflated.
PATCH_BITS = 6.5
_LEAST_PATCHED = 4096  # Fewer weights take less time to send whole.


class ErrorFeedback:
    """What compression has left out of a site's updates so far, which is added to the next one.

    It would carry a record into later rounds, so record and person privacy go without.
    """

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._round = 0
        self._before: Floats | float = 0.0
        self._after: Floats | float = 0.0

    def owed(self, round: int) -> Floats | float:
        """What to add to this round's update. A round that is repeated gets the same again."""
        if round > self._round:
            self._before = self._after
        self._round, self._after = round, self._before
        return self._before

    def keep(self, left_out: Floats) -> None:
        if self._allowed and all_finite(left_out):
            self._after = left_out


@dataclass(frozen=True)
class RoundCodec:
    """The coordinator's side of compression in one round."""

    inputs: Mapping[str, Array] = field(default_factory=dict)  # For the sites.
    # From the mean of what travelled to the model's own weights, and what to remember of it.
    expand: Callable[[Floats], tuple[Floats, dict[str, Array]]] | None = None


class Compressor:
    """One `compression.method`, as it applies to one job's model."""

    settings: ClassVar[tuple[str, ...]] = ("bits",)  # The keys of `[compression]` that it uses.
    model_input: ClassVar[str] = "model"  # The name under which sites get what they train.
    projects: ClassVar[bool] = False  # All sites apply a projection that the coordinator picks.
    moves_coordinates: ClassVar[bool] = False  # A place in the sum changes its meaning each round.
    sends_patches: ClassVar[bool] = False  # Sites download changes, in place of the whole model.
    patch_rank = 0

    def __init__(self, job: JobSettings, manifest: Manifest, digest: bytes) -> None:
        self.job = job
        self.manifest = manifest
        self._digest = digest

    def problem(self) -> str | None:
        """Say why the method cannot go with the job's other settings, and what would do."""
        job, protocol = self.job, self.job.aggregation.protocol
        if protocol in ("sharing", "homomorphic") and self.packing:
            return (
                f'aggregation.protocol = "{protocol}" sends elements of a large field, however few '
                'bits a value has. Use "masking", or compression.method = "topk" without bits'
            )
        if job.aggregation.rule == "foolsgold" and (self.rotates or self.moves_coordinates):
            return (
                "foolsgold compares updates across rounds, but this compression changes their "
                'coordinates in each. Use aggregation.rule = "multi_krum"'
            )
        return self._method_problem() or self._width_problem()

    def require_model(self) -> None:
        """Raise InputError unless the method works on this model."""

    @property
    def trained(self) -> Manifest:
        """The model that sites are given to train."""
        return self.manifest

    @property
    def plain_bytes(self) -> int:
        """The network as float32: what would travel each way in a round without compression."""
        return 4 * (self.manifest.weight_count + self.manifest.buffer_count)

    @property
    def inputs(self) -> dict[str, range]:
        """The public inputs that `compress` needs, with their possible sizes in bytes."""
        return {}

    @property
    def rotates(self) -> bool:
        """Whether updates are rotated at random, which gives all their values one scale."""
        return self.job.compression.width < FULL_WIDTH

    @property
    def packing(self) -> Packing:
        """How the update's integers are packed for the wire."""
        if not self.rotates:
            return sum_pb2.PACKING_UNSPECIFIED
        return sum_pb2.PACKING_RING if self.job.masked else sum_pb2.PACKING_LEVELS

    def weights_sent(self, round: int) -> int:
        """How many values stand for the weights in a round."""
        return self.trained.weight_count

    def first_length(self, round: int) -> int:
        """The length of the sum's first segment."""
        length = self._unrotated_length(round)
        return fast_transform_length(length) if self.rotates else length

    def compress(
        self, update: Floats, round: int, inputs: Mapping[str, Array], feedback: ErrorFeedback
    ) -> Floats:
        """A site's vector for the sum, from the change in its weights and buffers."""
        if projection := self._projection(round, inputs):
            weights, rest = np.split(update, [self.manifest.weight_count])
            weights = weights + feedback.owed(round)
            compressed = projection.compress(weights)
            feedback.keep(weights - projection.expand(compressed))
            update = np.concatenate([compressed, rest])
        if self.rotates:
            first, rest = np.split(update, [self._unrotated_length(round)])
            update = np.concatenate([rotate(first, self._digest, round), rest])
        return update

    def unrotate(self, first: Floats, round: int) -> Floats:
        """Undo the rotation of a total's first segment."""
        return unrotate(first, self._unrotated_length(round), self._digest, round)

    def codec(
        self, model: FlatModel, memory: Mapping[str, Array], round: int, random: np.random.Generator
    ) -> RoundCodec:
        """Draw the round's public inputs. `memory` is what the last round's `expand` returned."""
        return RoundCodec()

    def sends_dense_patch(self, bits: int) -> bool:
        """Whether a total in a ring of so many bits is followed by a download just as narrow."""
        is_large = self.manifest.weight_count >= _LEAST_PATCHED and self.model_input == "model"
        return is_large and bits in DENSE_BITS and not self.sends_patches

    def download_bytes(self, sites: int, round: int) -> float:
        """About how much a site downloads for a round: the model or its patch, and `inputs`."""
        if not self.sends_patches:
            return FlatModel.size(self.trained)
        sparse = self.job.training.server_optimizer == "sgd"  # Momentum moves every weight.
        bits = self._patch_bits(sites, round) if sparse else PATCH_BITS
        return self.manifest.weight_count * bits / 8 + 8 * self.manifest.buffer_count

    def _patch_bits(self, sites: int, round: int) -> float:
        return PATCH_BITS

    def _projection(self, round: int, inputs: Mapping[str, Array]) -> Projection | None:
        return None

    def _unrotated_length(self, round: int) -> int:
        """Site privacy clips the buffers together with the weights, so they share a segment."""
        buffers = self.manifest.buffer_count if self.job.privacy.unit == "site" else 0
        return self.weights_sent(round) + buffers

    def _method_problem(self) -> str | None:
        return None

    def _width_problem(self) -> str | None:
        job, bits = self.job, self.job.compression.bits
        if bits is None or self.packing != sum_pb2.PACKING_RING:
            return None
        sites, noised = job.roster_size(), job.privacy.enabled and not job.noises_locally
        if bits >= (least := bits_for(least_reach(sites, noised))):
            return None
        return (
            f"a ring of {bits} bits cannot hold the {'noise' if noised else 'rounding'} of {sites} "
            f"masked sites. Set compression.bits = {least}"
        )
