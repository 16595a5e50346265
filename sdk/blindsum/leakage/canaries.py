"""Membership inference on the coordinator's totals, with gradient canaries.

A canary is a made-up unit whose gradient is one spike, far longer than the clip. It goes through
the site's own sampling, clipping, noise and masks. The real rows contribute nothing, as if the
coordinator knew them all and had subtracted them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum.jobs.submission import Submission
from blindsum.leakage import bound, variants
from blindsum.leakage.probe import Probe
from blindsum.leakage.report import Audit, Pair
from blindsum.leakage.trial import ObservedUpdate, Stage, Trial
from blindsum_client.executors.interface import Request, Setup
from blindsum_client.executors.pytorch.training.clipping import Piece, RowSource
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest

CANARIES = 1000
_SPIKE = 1000  # In clip norms, so that a fault in clipping shows as well as one in the noise.
_SAMPLES_EACH = 2
_HELD_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Flock:
    """A canary for each of some weights in each stretch of rounds, outside which it is zero.

    One stretch is the strongest test, but a small model needs more to hold enough canaries.
    """

    weights: Indices
    owners: list[str]  # The site that holds each weight's canaries.
    included: Array  # By stretch and weight.

    @classmethod
    def draw(cls, job: Job, sites: list[str], weight_count: int) -> Self:
        rounds, privacy = job.training.rounds, job.privacy
        owners, most = sites[:1] * CANARIES, float(rounds)
        if privacy.unit == "site":  # The unit is a whole update, so a site holds one at a time.
            owners = sites
        elif privacy.per_example:
            rate = 1.0 if job.training.is_local else privacy.sample_rate or 1.0
            most = job.rounds_per_site * rate / _SAMPLES_EACH
        owners, random = owners[:weight_count], np.random.default_rng([job.seed, 1])
        stretches = max(1, min(math.ceil(CANARIES / len(owners)), int(most)))
        weights = random.choice(weight_count, len(owners), replace=False)
        return cls(weights, owners, random.random((stretches, len(owners))) < 0.5)

    def stretch(self, round: int, rounds: int) -> int:
        return (round - 1) * len(self.included) // rounds


class _Planted(Probe):
    def __init__(self, setup: Setup, flock: Flock) -> None:
        super().__init__(setup)
        self._flock, self._own = flock, np.array(flock.owners) == setup.site

    def _steer(self, request: Request, out: Floats) -> bool:
        context, flock = self.opened.context, self._flock
        stretch = flock.stretch(request.round, context.job.training.rounds)
        weights = flock.weights[self._own & flock.included[stretch]]
        spike = _SPIKE * request.bound if context.job.privacy.enabled else 1.0
        if not context.job.privacy.per_example:  # Any clipping is the gate's.
            out[:] = 0
            out[weights] = -spike
            return True
        width = sum(tensor.numel() for tensor in context.weights.trainable.values())
        spiked = np.append(weights, 0)  # The last is for the blank examples that pad a sample.

        def rows(indices: Indices) -> Iterator[Piece]:
            size = max(_HELD_VALUES // width, 1)
            for start in range(0, len(indices), size):
                places = np.arange(start, min(start + size, len(indices)))
                block = source.zeros(len(places))
                block[np.arange(len(places)), spiked[indices[places]]] = spike
                yield Piece(places, block)

        source = RowSource(rows, width, context.device)
        self._trainer.use(Units.of_records(len(weights)), source)
        return False


def run(stage: Stage) -> Pair[Audit]:
    job = stage.job
    manifest = Manifest.model_validate_json(Submission.build(job, stage.source).package.manifest)
    flock = Flock.draw(job, stage.sites, manifest.weight_count)
    # Without noise, one round shows all that a stretch would.
    short = {"rounds": len(flock.included), "validation": 0, "participation": 1}
    off = audit(stage, variants.observed(variants.unprotected(job), **short), flock)
    return Pair[Audit](off=off, on=audit(stage, variants.observed(job), flock))


def audit(stage: Stage, job: Job, flock: Flock) -> Audit:
    scores = np.zeros(flock.included.shape)

    def watch(seen: ObservedUpdate) -> bool:
        inside = np.isin(flock.owners, seen.sites)
        stretch = flock.stretch(seen.round, job.training.rounds)
        scores[stretch] -= inside * seen.update[flock.weights] / (seen.clip or 1)
        return False

    trial = Trial(lambda setup: _Planted(setup, flock), watch)
    with trial.run(stage, job):
        delta = job.privacy.delta if job.privacy.enabled else 0.0
        return bound.audit(scores.ravel(), flock.included.ravel(), trial.epsilon, delta)
