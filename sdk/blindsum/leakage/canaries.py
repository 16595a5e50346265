"""Membership inference on the coordinator's totals, with gradient canaries.

A canary is a made-up unit whose gradient is one spike, far longer than the clip. It goes through
the site's own sampling, clipping, noise and masks. The real rows contribute nothing, as if the
coordinator knew them all and had subtracted them.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from blindsum.jobs.submission import Submission
from blindsum.leakage import bound, variants
from blindsum.leakage.probe import Probe, Substitute
from blindsum.leakage.report import EpsilonAudit, OffAndOn
from blindsum.leakage.trial import LeakageSetup, ObservedUpdate, Trial
from blindsum_client.executors.interface import Request, Setup
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Array, Floats, Indices
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest

CANARIES = 1000
_SPIKE = 1000  # In clip norms, so that a fault in clipping shows as well as one in the noise.
_SAMPLES_EACH = 2


@dataclass(frozen=True, eq=False)
class Canaries:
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
    """A site whose only units are canaries."""

    def __init__(self, setup: Setup, canaries: Canaries) -> None:
        super().__init__(setup)
        self._canaries, self._own = canaries, np.array(canaries.owners) == setup.site

    def _steer(self, request: Request, out: Floats) -> Substitute | None:
        job, canaries = self.job, self._canaries
        stretch = canaries.stretch(request.round, job.training.rounds)
        weights = canaries.weights[self._own & canaries.included[stretch]]
        spike = _SPIKE * request.clip if job.privacy.enabled else 1.0
        if not job.privacy.per_example:  # Any clipping is the gate's.
            out[:] = 0
            out[weights] = -spike
            return None
        spiked = np.append(weights, 0)  # The last is for the blank examples that pad a sample.

        def gradients(indices: Indices, width: int) -> Floats:
            rows = np.zeros((len(indices), width))
            rows[np.arange(len(indices)), spiked[indices]] = spike
            return rows

        return Substitute(Units.of_records(len(weights)), gradients)


def run(subject: LeakageSetup) -> OffAndOn[EpsilonAudit]:
    job = subject.job
    manifest = Manifest.model_validate_json(Submission.build(job, subject.source).package.manifest)
    canaries = Canaries.draw(job, subject.sites, manifest.weight_count)
    # Without noise, one round shows all that a stretch would.
    short = {"rounds": len(canaries.included), "validation": 0, "participation": 1}
    off = audit(subject, variants.with_frozen_model(variants.unprotected(job), **short), canaries)
    return OffAndOn[EpsilonAudit](
        off=off, on=audit(subject, variants.with_frozen_model(job), canaries)
    )


def audit(subject: LeakageSetup, job: Job, canaries: Canaries) -> EpsilonAudit:
    scores = np.zeros(canaries.included.shape)

    def watch(seen: ObservedUpdate) -> bool:
        inside = np.isin(canaries.owners, seen.sites)
        stretch = canaries.stretch(seen.round, job.training.rounds)
        scores[stretch] -= inside * seen.update[canaries.weights] / (seen.clip or 1)
        return False

    trial = Trial(lambda setup: _Planted(setup, canaries), watch)
    with trial.run(subject, job):
        delta = job.privacy.delta if job.privacy.enabled else 0.0
        return bound.audit(scores.ravel(), canaries.included.ravel(), trial.epsilon, delta)
