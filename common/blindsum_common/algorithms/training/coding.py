"""The coordinator's side of compression in one round: what it sends out, and what totals mean."""

from collections.abc import Callable

import numpy as np

from blindsum_common.algorithms.training.combining import Update
from blindsum_common.arrays import Array, Floats, strides
from blindsum_common.compression import projection
from blindsum_common.compression.patch import apply_patch, make_patch
from blindsum_common.compression.projection import Factors, Support
from blindsum_common.compression.rotation import padded, unrotate
from blindsum_common.compression.submodel import Submodel
from blindsum_common.job.study import Study
from blindsum_common.secagg import layout
from blindsum_common.transport.public_input import Patch, PublicInput
from blindsum_server.storage.checkpoint import Checkpoint

# Even a weight that did not move is looked at again: it counts as this share of an average one.
_CURIOSITY = 0.1


class Coding:
    """For the round after `before`. It follows from the checkpoint, so a restart repeats it."""

    def __init__(self, study: Study, before: Checkpoint) -> None:
        self._study, self._job, self._before = study, study.job, before
        self._round = before.progress.round + 1
        self._random = np.random.default_rng([study.job.seed, self._round])
        self._memory = dict(before.coding)
        self._projected = projection.projected_length(study.job, study.trained, self._round)
        self._first = layout.first_length(study, self._round)
        # How many leading coordinates of a total a rule should compare.
        self.compared = padded(self._first) if study.job.rotates else self._projected
        self.inputs: dict[str, Array] = {}
        self._expand: Callable[[Floats], Floats] | None = None
        method = study.job.compression.method
        if study.job.projects:
            self._expand = self._support() if method == "topk" else self._factors()
        elif method == "submodel":
            drawn = Submodel(study.manifest, study.trained, self._random)
            self.inputs["submodel"], self._expand = drawn.cut(before.model).data, drawn.expand
        elif method == "sign":
            self._expand = np.sign

    def decode(self, mean: Update, length: int, after: Checkpoint) -> Update:
        """From the mean of the `length` coordinates that travelled, to the model's own."""
        if not (self._expand or self._job.rotates):
            return mean
        head = np.concatenate([mean(piece) for piece in strides(self.compared)])
        if self._job.rotates:
            head = unrotate(head, self._first, self._study.digest, self._round)
        vector = np.concatenate([head, mean(slice(self.compared, length))])
        if self._expand:
            weights, rest = np.split(vector, [self._projected])
            vector = np.concatenate([self._expand(weights), rest])
        after.coding = self._memory
        return vector.__getitem__

    def patch(self, after: Checkpoint) -> None:
        """Replace the new model by one that a small patch gives."""
        given, old = self._job.compression, self._before.model
        if given.method in ("none", "submodel"):
            return
        rank = given.rank if given.method == "lowrank" else 0
        data, after.patches = make_patch(old, after.model, rank, self._random), ()
        if len(data) < len(old.data):
            after.model = apply_patch(old, data)
            base, digest = (PublicInput.of("model", it.data).digest for it in (old, after.model))
            after.patches = (*self._before.patches, Patch(base, digest, data))
        while sum(len(patch.data) for patch in after.patches) >= len(old.data):
            after.patches = after.patches[1:]

    def _support(self) -> Callable[[Floats], Floats]:
        """The weights that have probably gathered most since they last travelled."""
        manifest, memory = self._study.manifest, self._memory
        count = manifest.weight_count
        seen = memory.get("seen", np.zeros(count, np.int32))  # In which round; 0 for never.
        rates = memory.get("rates", np.zeros(count, np.float32))
        typical = max(float(rates.mean()), 1e-30)
        scores = (rates / typical + _CURIOSITY) * (self._round - seen)
        scores[seen == 0] = 1e20
        scores *= 1 + 1e-3 * self._random.random(count)  # Ties fall at random.
        chosen = np.zeros(count, bool)
        chosen[np.argpartition(-scores, self._projected - 1)[: self._projected]] = True
        self.inputs["projection"] = data = Support.write(chosen)
        support = Support(data, count, self._projected)

        def expand(values: Floats) -> Floats:
            # With error feedback a value is the sum over all the rounds since its last.
            rounds = 1 if self._job.privacy.per_example else self._round - seen[chosen]
            memory["seen"], memory["rates"] = seen.copy(), rates.copy()
            memory["seen"][chosen], memory["rates"][chosen] = self._round, np.abs(values) / rounds
            return support.expand(values)

        return expand

    def _factors(self) -> Callable[[Floats], Floats]:
        """Each round's factor is the next one's basis, which makes a power iteration."""
        manifest, rank, memory = self._study.manifest, self._job.compression.rank, self._memory
        shapes = {name: shape for name, _, shape in projection.matrices(manifest, rank) if shape}
        bases = []
        for name, shape in shapes.items():
            first = self._random.standard_normal((projection.sides(shape, self._round)[1], rank))
            bases.append(projection.orthonormal(memory.get(f"{self._round % 2}.{name}", first)))
        self.inputs["projection"] = data = np.concatenate(bases).astype("<f2").ravel()
        factors = Factors(data, manifest, rank, self._round)

        def expand(values: Floats) -> Floats:
            parts = factors.split(values)
            memory.update({f"{1 - self._round % 2}.{name}": parts[name].copy() for name in shapes})
            return factors.expand(values)

        return expand
