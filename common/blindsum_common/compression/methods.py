"""The compression methods that a job can name, each behind the interface of `Compressor`."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from blindsum_common.arrays import Array, Floats
from blindsum_common.compression import soft_labels, submodel
from blindsum_common.compression.base import PATCH_BITS, QUANTIZE, Compressor, Packing, RoundCodec
from blindsum_common.compression.projection import (
    Factors,
    Projection,
    Support,
    matrices,
    orthonormal,
    sides,
)
from blindsum_common.errors import InputError
from blindsum_common.model.manifest import NO_MODEL, FlatModel, Manifest
from blindsum_common.settings.job import JobSettings
from blindsum_common.v1 import sum_pb2

PROJECTION = "projection"
# Even a weight that did not move is looked at again: it counts as this share of an average one.
_CURIOSITY = 0.1
_SIGN_PATCH_BITS = 1.7


class Quantize(Compressor):
    """Sends every weight in few bits, after a random rotation."""

    sends_patches = True


class Sign(Compressor):
    """Sends the sign of each weight's change, and moves it by the sites' majority (signSGD)."""

    settings = ()
    sends_patches = True

    @property
    def rotates(self) -> bool:
        return False

    @property
    def packing(self) -> Packing:
        return sum_pb2.PACKING_VOTES

    def require_model(self) -> None:
        if self.job.privacy.unit == "site" and self.manifest.of("buffer"):
            raise InputError(
                "Under site privacy a model's buffers are clipped with its weights, and cannot be "
                f"voted on. Use {QUANTIZE}."
            )

    def codec(
        self, model: FlatModel, memory: Mapping[str, Array], round: int, random: np.random.Generator
    ) -> RoundCodec:
        return RoundCodec(expand=lambda votes: (np.sign(votes), {}))

    def _patch_bits(self, sites: int, round: int) -> float:
        return _SIGN_PATCH_BITS

    def _method_problem(self) -> str | None:
        if self.job.shares_noise and not self.job.noises_locally:
            return (
                "the sign of a site's share of the noise does not give differential privacy. Set "
                f'privacy.noise_mode = "full", or keep shared noise with {QUANTIZE}'
            )
        return None


class OwnTopK(Compressor):
    """Sends each site's own largest values. They are chosen after the gate, and not masked."""

    settings = ("bits", "ratio")
    moves_coordinates = sends_patches = True

    @property
    def rotates(self) -> bool:
        return False

    @property
    def packing(self) -> Packing:
        return sum_pb2.PACKING_SPARSE

    def _patch_bits(self, sites: int, round: int) -> float:
        # Sites' own largest values overlap by about half.
        share = min(max(sites / 2, 1) / self.job.compression.factor, 1)
        return share * PATCH_BITS + bitmap_bits(share)


class _Projecting(Compressor):
    """Has all sites apply one projection, so that their vectors can still be masked and added."""

    projects = moves_coordinates = sends_patches = True

    @property
    def inputs(self) -> dict[str, range]:
        return {PROJECTION: range(1, FlatModel.size(self.manifest) + 64)}


class SharedTopK(_Projecting):
    """Sends the weights that have probably gathered most since they last travelled."""

    settings = ("bits", "ratio")

    def weights_sent(self, round: int) -> int:
        return kept(self.job, self.manifest)

    def codec(
        self, model: FlatModel, memory: Mapping[str, Array], round: int, random: np.random.Generator
    ) -> RoundCodec:
        count, sent = self.manifest.weight_count, self.weights_sent(round)
        seen = memory.get("seen", np.zeros(count, np.int32))  # In which round; 0 for never.
        rates = memory.get("rates", np.zeros(count, np.float32))
        typical = max(float(rates.mean()), 1e-30)
        scores = (rates / typical + _CURIOSITY) * (round - seen)
        scores[seen == 0] = 1e20
        scores *= 1 + 1e-3 * random.random(count)  # Ties fall at random.
        chosen = np.zeros(count, bool)
        chosen[np.argpartition(-scores, sent - 1)[:sent]] = True
        data = Support.write(chosen)

        def expand(values: Floats) -> tuple[Floats, dict[str, Array]]:
            # With error feedback a value is the sum over all the rounds since its last.
            rounds = 1 if self.job.privacy.per_example else round - seen[chosen]
            after = {"seen": seen.copy(), "rates": rates.copy()}
            after["seen"][chosen] = round
            after["rates"][chosen] = np.abs(values) / rounds
            return Support(data, count, sent).expand(values), after

        return RoundCodec({PROJECTION: data}, expand)

    def download_bytes(self, sites: int, round: int) -> float:
        support = self.manifest.weight_count * bitmap_bits(1 / self.job.compression.factor) / 8
        return super().download_bytes(sites, round) + support

    def _patch_bits(self, sites: int, round: int) -> float:
        share = 1 / self.job.compression.factor
        return share * PATCH_BITS + bitmap_bits(share)

    def _projection(self, round: int, inputs: Mapping[str, Array]) -> Projection:
        return Support(inputs[PROJECTION], self.manifest.weight_count, self.weights_sent(round))


class LowRank(_Projecting):
    """Sends one factor of each matrix. It is the next round's basis, as in a power iteration."""

    settings = ("bits", "rank")

    def __init__(self, job: JobSettings, manifest: Manifest, digest: bytes) -> None:
        super().__init__(job, manifest, digest)
        self._rank = self.patch_rank = job.compression.rank

    def require_model(self) -> None:
        if any(shape for *_, shape in matrices(self.manifest, self._rank)):
            return
        ranks = [min(shape) for *_, shape in matrices(self.manifest, 1) if shape]
        remedy = f"compression.rank = {max(ranks) // 2}" if ranks else 'compression.method = "topk"'
        raise InputError(f"No matrix of this model has a rank above {self._rank}. Use {remedy}.")

    def weights_sent(self, round: int) -> int:
        return sum(
            self._rank * sides(shape, round)[0] if shape else span.stop - span.start
            for _, span, shape in matrices(self.manifest, self._rank)
        )

    def codec(
        self, model: FlatModel, memory: Mapping[str, Array], round: int, random: np.random.Generator
    ) -> RoundCodec:
        shapes = {name: shape for name, _, shape in matrices(self.manifest, self._rank) if shape}
        bases = []
        for name, shape in shapes.items():
            first = random.standard_normal((sides(shape, round)[1], self._rank))
            bases.append(orthonormal(memory.get(f"{round % 2}.{name}", first)))
        data = np.concatenate(bases).astype("<f2").ravel()
        factors = Factors(data, self.manifest, self._rank, round)

        def expand(values: Floats) -> tuple[Floats, dict[str, Array]]:
            parts = factors.split(values)
            latest = {f"{1 - round % 2}.{name}": parts[name].copy() for name in shapes}
            return factors.expand(values), {**memory, **latest}

        return RoundCodec({PROJECTION: data}, expand)

    def download_bytes(self, sites: int, round: int) -> float:
        return super().download_bytes(sites, round) + 2 * self.weights_sent(round + 1)

    def _patch_bits(self, sites: int, round: int) -> float:
        both = self.weights_sent(round) + self.weights_sent(round + 1)
        return 16 * both / self.manifest.weight_count

    def _projection(self, round: int, inputs: Mapping[str, Array]) -> Projection:
        return Factors(inputs[PROJECTION], self.manifest, self._rank, round)


class FederatedDropout(Compressor):
    """Has the sites train a narrower network, which is drawn afresh for each round."""

    settings = ("bits", "ratio")
    model_input = "submodel"
    moves_coordinates = True

    def require_model(self) -> None:
        submodel.layers(self.manifest)

    @functools.cached_property
    def trained(self) -> Manifest:
        if not self.manifest.tensors:
            return self.manifest
        return submodel.narrowed(self.manifest, self.job.compression.factor)

    def codec(
        self, model: FlatModel, memory: Mapping[str, Array], round: int, random: np.random.Generator
    ) -> RoundCodec:
        drawn = submodel.Submodel(self.manifest, self.trained, random)
        inputs = {self.model_input: drawn.cut(model).data}
        return RoundCodec(inputs, lambda change: (drawn.expand(change), {}))

    def _method_problem(self) -> str | None:
        return _keeps_nothing(self.job)


class Distillation(Compressor):
    """Sends a teacher's soft labels for a public set, in place of any weights."""

    settings = ("bits", "public", "student_epochs")
    sends_patches = True

    def require_model(self) -> None:
        soft_labels.parse_distill_manifest(self.manifest)

    @property
    def plain_bytes(self) -> int:
        return 4 * soft_labels.network_size(self.manifest)

    def _method_problem(self) -> str | None:
        job = self.job
        if problem := _keeps_nothing(job):
            return problem
        if job.task.executor == "tabular":
            return f'distill needs task.kind = "python". For a table, use {QUANTIZE}'
        if not job.training.is_local:
            return 'distill needs a teacher trained at each site: set training.algorithm = "fedavg"'
        if job.compression.public is None:
            return "distill needs compression.public: a safetensors file of unlabelled inputs"
        return None


_METHODS: dict[str, type[Compressor]] = {
    "none": Compressor,
    "quantize": Quantize,
    "sign": Sign,
    "topk": SharedTopK,
    "lowrank": LowRank,
    "submodel": FederatedDropout,
    "distill": Distillation,
}


def compressor_for(
    job: JobSettings, manifest: Manifest = NO_MODEL, digest: bytes = b""
) -> Compressor:
    """The job's compression method. Its settings can be checked without the manifest."""
    method = _METHODS[job.compression.method]
    # Masks and robust rules need the same places from every site. Otherwise each picks its own.
    if method is SharedTopK and not (job.masked or job.aggregation.grouped):
        method = OwnTopK
    return method(job, manifest, digest)


def kept(job: JobSettings, manifest: Manifest) -> int:
    """How many weights `topk` sends."""
    return math.ceil(manifest.weight_count / job.compression.factor)


def bitmap_bits(share: float) -> float:
    """The bits for each place in a deflated bitmap with this share set: just over its entropy."""
    return -1.1 * sum(p * math.log2(p) for p in (share, 1 - share) if p)


def _keeps_nothing(job: JobSettings) -> str | None:
    if job.training.keep_local or job.training.keep_optimizer_state:
        return (
            f"{job.compression.method} gives each site another network in each round, so nothing "
            "can be kept. Remove training.keep_local and keep_optimizer_state, or use the method "
            '"topk"'
        )
    return None
