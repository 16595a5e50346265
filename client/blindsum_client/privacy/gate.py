"""The gate. Outside vertical jobs, every number from the rows leaves by `declare` or `release`.

    clip -> charge the ledger -> add noise -> round to integers

The integers are then masked and streamed. Under record and person privacy the worker has clipped
each unit already, since only it sees them apart; with local steps it has added the noise too.
Before the gate, `compressing.py` may apply a linear map that makes nothing longer.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from blindsum_client.executors.interface import LocalNoise, Request, WorkError
from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import Account, Cost, Ledger, Part
from blindsum_client.privacy.noise import NoiseStock
from blindsum_common.arrays import Array, Floats, all_finite, squared_norm, strides
from blindsum_common.job.study import Study
from blindsum_common.privacy import accounting, padding
from blindsum_common.privacy.accounting import Gaussian
from blindsum_common.privacy.calibration import Calibration, local_training
from blindsum_common.privacy.randomness import secret_generator
from blindsum_common.secagg import fixed_point, layout, overflow
from blindsum_common.secagg.kinds import (
    EVALUATION,
    FINAL_EVALUATION,
    KIND_NAMES,
    TRAINING,
    Kind,
    kinds_of,
)
from blindsum_common.secagg.noise_shares import shares_added
from blindsum_common.secagg.quantization import RING, VOTES
from blindsum_common.v1.sum_pb2 import Plan


@dataclasses.dataclass(frozen=True)
class Clipped:
    """A segment, and what to multiply it by to bring it within its bound."""

    values: Floats
    factor: float = 1.0
    bound: float = math.inf

    def pieces(self) -> Iterator[Floats]:
        """Copies, measured again, since the worker can still write to the values."""
        squares = 0.0
        for span in strides(len(self.values)):
            piece = self.values[span] * self.factor
            if self.bound < math.inf:
                squares += squared_norm(piece)
                if not math.sqrt(squares) <= self.bound * (1 + 1e-9):
                    raise WorkError("crash", "The update changed while it was being sent.")
            yield piece


class Gate:
    def __init__(
        self,
        site: str,
        study: Study,
        calibration: Calibration | None,
        ledger: Ledger,
        account: Account,
        examples_per_second: float | None,
    ) -> None:
        if calibration and calibration.order != account.renyi_order:
            raise RefusalError("ledger", "the job was accepted under other accounting")
        self._site = site
        self._study = study
        self._job = study.job
        self._calibration = calibration
        self._ledger = ledger
        self._account = account
        self._speed = examples_per_second
        self._declared = account.declared
        self.noise = NoiseStock()

    def declare(self, units: int) -> int:
        """The site's size, released once a job. Only this, never the true one, sets any number."""
        if self._declared is None:
            if self._job.privacy.unit == "site":
                return 0
            if self._calibration:
                sigma = self._calibration.count_noise
                self._charge("training", Gaussian(sigma), None)
                units = max(round(units + secret_generator().normal(0, sigma)), math.ceil(sigma))
            else:
                self._charge("training", None, None)
            self._declared = min(units, layout.MAX_UNITS)
            self._ledger.note(self._study.id, declared=self._declared)
        return self._declared

    def admit(self, plan: Plan) -> Request:
        """What the worker must compute for a plan, if its noise and the budget allow it."""
        least = self.allowed().get(plan.kind)
        if least is None:
            raise RefusalError("budget", "the job's epsilon is spent at this site")
        if not plan.noise_multiplier >= least:
            raise RefusalError("noise", "the plan has less noise than this site calibrated")
        noise = None
        if plan.kind == TRAINING and (local := self._local_training()) and self._declared:
            noise = LocalNoise(
                **dataclasses.asdict(local), expected_units=local.rate * self._declared
            )
        scores = plan.kind in (EVALUATION, FINAL_EVALUATION)
        return Request(
            kind=plan.kind,
            round=plan.round,
            bound=plan.clip if noise else plan.segments[0].bound,
            resolution=layout.resolution(self._job, plan) if scores else 0.0,
            local_noise=noise,
            examples_per_second=self._speed,
            padded_units=self._padded_units(scores),
        )

    def surely_has(self, units: int) -> bool:
        """Whether the declared size shows, beyond its noise, that the site has so many units."""
        if not (self._calibration and self._declared):
            return False
        return padding.fewest_training_units(self._declared, self._calibration.count_noise) >= units

    def release(self, plan: Plan, vector: Floats) -> Iterator[Array]:
        """The integers to hide and send, in pieces. They are paid for before the first is made."""
        segments = self._clipped(plan, vector)
        self._charge(self._part(plan.kind), self._mechanism(plan.kind, plan.noise_multiplier), plan)
        if layout.is_noised(self._job, plan.kind):
            pieces = _noised(plan, segments, self.noise, shares_added(plan, [self._site]))
        else:
            pieces = _weighted(plan, segments, layout.weights(self._job, plan)[self._site])
        return overflow.with_checksums(pieces, plan) if plan.packing == RING else pieces

    def allowed(self) -> dict[Kind, float]:
        """The kinds of sum that the cap still allows, with the least noise that a plan may give."""
        allowed = {}
        for kind in kinds_of(self._study):
            mechanisms = [self._mechanism(kind, self._least_noise(kind))]
            # The final model's evaluation is never given up for anything earlier.
            last = FINAL_EVALUATION
            if (
                kind != last
                and self._job.training.validation
                and self._part(kind) == self._part(last)
            ):
                mechanisms.append(self._mechanism(last, self._least_noise(last)))
            if self._ledger.affords(self._account, self._part(kind), self._cost(*mechanisms)):
                allowed[kind] = self._least_noise(kind)
        return allowed

    @property
    def epsilon(self) -> float:
        """Spent on this job. Each unit is in one part only, so that is the larger of the two."""
        spent = max(self._account.training, self._account.validation)
        if not self._calibration or not spent:
            return 0.0
        return accounting.epsilon(spent, self._calibration.order, self._job.privacy.delta)

    def _clipped(self, plan: Plan, vector: Floats) -> list[Clipped]:
        """The vector's segments. Only the first can have a bound that is the gate's to enforce."""
        first = plan.segments[0]
        norm = math.sqrt(squared_norm(vector[: first.length]))
        if not (math.isfinite(norm) and len(vector) == first.length) and not all_finite(vector):
            # Zero is within a site's bound, and may follow local noise. In a sum over units it
            # would stand for them all, so there the worker leaves out each bad unit itself.
            if self._job.privacy.unit != "site" and (first.noise or not self._calibration):
                raise WorkError("not finite", "The update is not finite. Lower the learning rate.")
            vector, norm = np.zeros(len(vector)), 0.0
        segments = [Clipped(vector[span]) for _, span in fixed_point.spans(plan)]
        if not self._job.privacy.per_example and first.bound < math.inf:
            factor = first.bound / max(norm, first.bound)
            segments[0] = Clipped(vector[: first.length], factor, first.bound)
            if plan.segments[-1].name == layout.UNCLIPPED:
                segments[-1] = Clipped(np.array([0.5 if norm <= first.bound else -0.5]))
        return segments

    def _charge(self, part: Part, mechanism: Gaussian | None, plan: Plan | None) -> None:
        """With an entry in the audit log. Only the declared size has no plan."""
        cost, terms = self._cost(mechanism), None
        if mechanism:
            terms = {
                "part": part,
                "noise_multiplier": mechanism.sigma,
                "sample_rate": mechanism.rate,
                "steps": mechanism.steps,
                "divergence": cost.job,
                "order": self._account.renyi_order,
                "ledger_divergence": cost.ledger,
                "ledger_order": self._account.ledger_order,
            }
        self._account = self._ledger.charge(
            self._study.id,
            part,
            cost,
            kind=KIND_NAMES[plan.kind] if plan else "size",
            round=plan.round if plan else 0,
            values=fixed_point.length(plan) if plan else 1,
            protocol=self._job.aggregation.protocol if plan else "none",
            peers=[keys.site for keys in plan.roster if keys.site != self._site] if plan else [],
            cost=terms,
        )

    def _padded_units(self, held_out: bool) -> int:
        if not (self._job.pads_work and self._calibration and self._declared):
            return 0
        units = padding.most_training_units(self._declared, self._calibration.count_noise)
        share = self._job.training.validation
        return padding.most_validation_units(units, share) if held_out else units

    def _part(self, kind: Kind) -> Part:
        held_out = kind in (EVALUATION, FINAL_EVALUATION) and self._job.privacy.per_example
        return "validation" if held_out else "training"

    def _least_noise(self, kind: Kind) -> float:
        if self._calibration and layout.is_noised(self._job, kind):
            return self._calibration.noise[kind]
        return 0.0

    def _mechanism(self, kind: Kind, sigma: float) -> Gaussian | None:
        """What one sum of this kind is accounted as. None without differential privacy."""
        if not self._calibration:
            return None
        if not layout.is_noised(self._job, kind):
            return self._local_training()
        sampled = kind == TRAINING and self._job.privacy.per_example
        rate = self._job.privacy.sample_rate if sampled else None
        return Gaussian(sigma, rate or 1.0)

    def _cost(self, *mechanisms: Gaussian | None) -> Cost:
        if not self._calibration:
            return Cost()
        job = ledger = 0.0
        for mechanism in filter(None, mechanisms):
            job += mechanism.divergence(self._calibration.order)
            if order := self._account.ledger_order:
                sigma = mechanism.sigma / self._calibration.sensitivity
                ledger += dataclasses.replace(mechanism, sigma=sigma).divergence(order)
        return Cost(job, ledger)

    def _local_training(self) -> Gaussian | None:
        """A round of DP-SGD, known once the size is declared, which is before any plan."""
        if not (self._calibration and self._job.noises_locally and self._declared):
            return None
        local = local_training(self._job, self._calibration, self._declared)
        if self._speed and (seconds := self._job.training.round_seconds):
            steps = int(seconds * self._speed / (local.rate * self._declared))
            return dataclasses.replace(local, steps=min(local.steps, max(1, steps)))
        return local


def _noised(plan: Plan, segments: list[Clipped], noise: NoiseStock, shares: int) -> Iterator[Array]:
    """Noise first, then rounding. Nothing is weighted or clamped."""
    for segment, clipped in zip(plan.segments, segments, strict=True):
        voted = plan.packing == VOTES and clipped is segments[0]
        for values in clipped.pieces():
            values += noise.take(len(values), segment.noise * math.sqrt(shares))
            yield _votes(values, plan) if voted else fixed_point.encode(values, segment.step, plan)


def _weighted(plan: Plan, segments: list[Clipped], weight: float) -> Iterator[Array]:
    """A segment that does not fit its range is counted, and filled with randomness."""
    overflows = []
    for segment, clipped, most in zip(plan.segments, segments, plan.ranges, strict=False):
        packing = plan.packing if clipped is segments[0] else None
        largest = max(clipped.values.max(initial=0), -clipped.values.min(initial=0))
        overflows.append(packing != VOTES and largest * clipped.factor > most)
        for values in clipped.pieces():
            if packing == VOTES:
                yield _votes(values, plan)
            elif overflows[-1]:
                yield fixed_point.scrambled(len(values), plan)
            else:
                values *= weight
                if packing == RING:  # On so coarse a grid, only stochastic rounding has no bias.
                    values += secret_generator().uniform(-0.5, 0.5, len(values)) * segment.step
                yield fixed_point.encode(values, segment.step, plan)
    yield np.array(overflows, fixed_point.dtype(plan))


def _votes(values: Floats, plan: Plan) -> Array:
    """1 for a positive value, 0 for a negative one, and a coin for zero."""
    votes, ties = (values > 0).astype(fixed_point.dtype(plan)), values == 0
    votes[ties] = secret_generator().integers(2, size=np.count_nonzero(ties))
    return votes
