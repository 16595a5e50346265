"""The gate. Outside vertical jobs, every number from the rows leaves by `declare` or `release`.

    clip -> charge the ledger -> add noise -> round to integers

The integers are then masked and streamed. Under record and person privacy the worker has clipped
each unit already, since only it sees them apart; with local steps it has added the noise too.
Before the gate, a `Compressor` may apply a linear map that makes nothing longer.
"""

import dataclasses
import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from blindsum_client.executors.interface import LocalNoise, Request, WorkError
from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import Account, Cost, Ledger
from blindsum_client.privacy.noise import NoiseBuffer
from blindsum_common.arrays import Array, Floats, all_finite, squared_norm, strides
from blindsum_common.job.study import Study
from blindsum_common.privacy import accounting, padding
from blindsum_common.privacy.accounting import Gaussian
from blindsum_common.privacy.calibration import Calibration, local_training
from blindsum_common.privacy.query import UNCLIPPED, Part, Query
from blindsum_common.privacy.randomness import secret_generator
from blindsum_common.secagg import fixed_point, layout, overflow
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
        """Yield copies, and measure them again, since the worker can still write to the values."""
        squares = 0.0
        for span in strides(len(self.values)):
            piece = self.values[span] * self.factor
            if self.bound < math.inf:
                squares += squared_norm(piece)
                if not math.sqrt(squares) <= self.bound * (1 + 1e-9):
                    raise WorkError("crash", "The update changed while it was being sent.")
            yield piece


class Gate:
    """Decides whether a job may release a vector at this site, and pays for each that it does."""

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
        self._charging = threading.Lock()  # The charge for an aborted sum may still be under way.
        self.noise = NoiseBuffer()

    def declare(self, units: int) -> int:
        """The site's size, released once a job. Only this, never the true one, sets any number."""
        if self._declared is None:
            if self._job.privacy.unit == "site":
                return 0
            if self._calibration:
                sigma = self._calibration.count_noise
                self._charge("training", Gaussian(sigma), "size", None)
                units = max(round(units + secret_generator().normal(0, sigma)), math.ceil(sigma))
            else:
                self._charge("training", None, "size", None)
                # An exact size is the site's own count of any cohort, so only weights get it.
                if not (self._job.task.has_model or self._job.task.separates_sites(self._job)):
                    units = 1
            self._declared = min(units, layout.MAX_UNITS)
            self._ledger.note(self._study.id, declared=self._declared)
        return self._declared

    @property
    def declared_noise(self) -> float:
        """The standard deviation of the noise in the declared size."""
        return self._calibration.count_noise if self._calibration else 0.0

    def admit(self, plan: Plan) -> list[Request]:
        """What the worker must compute for a plan, if its noise and the budget allow it."""
        queries = layout.queries_in(self._study, plan)
        if not self._affords(queries):
            raise RefusalError("budget", "the job's epsilon is spent at this site")
        for query, sigma in zip(queries, _multipliers(plan), strict=True):
            if not sigma >= self._least_noise(query):
                raise RefusalError("noise", "the plan has less noise than this site calibrated")
        return [self._request(plan, query) for query in queries]

    def surely_has(self, units: int) -> bool:
        """Whether the declared size shows, beyond its noise, that the site has so many units."""
        if not (self._calibration and self._declared):
            return False
        return padding.fewest_training_units(self._declared, self._calibration.count_noise) >= units

    def release(self, plan: Plan, vector: Floats) -> Iterator[Array]:
        """The integers to hide and send, in pieces. They are paid for before the first is made."""
        queries, segments = layout.queries_in(self._study, plan), self._clipped(plan, vector)
        for query, sigma in zip(queries, _multipliers(plan), strict=True):
            for part in query.parts_charged(self._job.privacy):
                self._charge(part, self._mechanism(query, sigma), query.name, plan)
        if plan.noise_multipliers:
            pieces = _noised(plan, segments, self.noise, shares_added(plan, [self._site]))
        else:
            weight = layout.weights(self._job, plan)[self._site] if queries[0].update else 1.0
            pieces = _weighted(plan, segments, weight)
        return overflow.with_checksums(pieces, plan) if plan.packing == RING else pieces

    def allowed(self) -> dict[str, float]:
        """The queries that the job's budget still allows, with the least noise for each."""
        queries = self._study.queries.values()
        return {it.name: self._least_noise(it) for it in queries if self._affords([it])}

    @property
    def epsilon(self) -> float:
        """What the job has spent: the larger of the two parts, since a unit is in only one."""
        spent = max(self._account.training, self._account.validation)
        if not self._calibration or not spent:
            return 0.0
        return accounting.epsilon(spent, self._calibration.order, self._job.privacy.delta)

    def _request(self, plan: Plan, query: Query) -> Request:
        given, noise = layout.parameters(self._job, plan, query), None
        if query.update and (local := self._local_training()) and self._declared:
            noise = LocalNoise(
                **dataclasses.asdict(local), expected_units=local.rate * self._declared
            )
        return Request(
            query=query.name,
            round=given.round,
            clip=given.clip,
            resolution=given.resolution,
            local_noise=noise,
            examples_per_second=self._speed,
            padded_units=self._padded_units(query),
        )

    def _affords(self, queries: Sequence[Query]) -> bool:
        """Whether one run of each fits the budget, beside the queries that it keeps room for."""
        privacy, names = self._job.privacy, {query.name for query in queries}
        reserved = [
            it for it in self._study.queries.values() if it.reserved and it.name not in names
        ]
        for part in {part for query in queries for part in query.parts_charged(privacy)}:
            charged = (it for it in [*queries, *reserved] if part in it.parts_charged(privacy))
            cost = self._cost(*(self._mechanism(it, self._least_noise(it)) for it in charged))
            if not self._ledger.affords(self._account, part, cost):
                return False
        return True

    def _clipped(self, plan: Plan, vector: Floats) -> list[Clipped]:
        """The vector's segments, clipped here unless the worker has clipped each unit."""
        privacy, first = self._job.privacy, plan.segments[0]
        norm = math.sqrt(squared_norm(vector[: first.length]))
        if not (math.isfinite(norm) and len(vector) == first.length) and not all_finite(vector):
            # Zero is within a site's bound, and may follow local noise. In a sum over units it
            # would stand for them all, so there the worker leaves out each bad unit itself.
            if privacy.unit != "site" and (first.noise or not self._calibration):
                raise WorkError("not finite", "The update is not finite. Lower the learning rate.")
            vector, norm = np.zeros(len(vector)), 0.0
        segments = []
        for segment, span in fixed_point.spans(plan):
            values, bound = vector[span], segment.l2_sensitivity
            if segment.name == UNCLIPPED:
                segments.append(Clipped(np.array([0.5 if norm <= first.l2_sensitivity else -0.5])))
            elif privacy.per_example or bound == math.inf:
                segments.append(Clipped(values))
            else:
                own = math.sqrt(squared_norm(values)) if span.start else norm
                segments.append(Clipped(values, bound / max(own, bound), bound))
        return segments

    def _charge(self, part: Part, mechanism: Gaussian | None, what: str, plan: Plan | None) -> None:
        """Charge the ledger, with an entry in the audit log. Only the declared size has no plan."""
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
        release = {
            "kind": what,
            "round": plan.round if plan else 0,
            "values": self._values_sent(plan, what) if plan else 1,
            "protocol": self._job.aggregation.protocol if plan else "none",
            "peers": [it.site for it in plan.roster if it.site != self._site] if plan else [],
            "cost": terms,
        }
        with self._charging:
            self._account = self._ledger.charge(self._study.id, part, cost, **release)

    def _values_sent(self, plan: Plan, name: str) -> int:
        """How much of the upload is this query's. Without noise, each segment has a counter too."""
        if len(plan.queries) == 1:
            return fixed_point.length(plan)
        query = self._study.queries[name]
        segments = query.segments(layout.parameters(self._job, plan, query))
        return sum(segment.length + bool(plan.ranges) for segment in segments)

    def _padded_units(self, query: Query) -> int:
        """A public bound on the number of units that a query reads, or zero if there is none."""
        if not (self._job.privacy.per_example and self._calibration and self._declared):
            return 0
        training = padding.most_training_units(self._declared, self._calibration.count_noise)
        share = self._job.training.validation
        validation = padding.most_validation_units(training, share) if share else 0
        return {"training": training, "validation": validation, "all": training + validation}[
            query.split
        ]

    def _least_noise(self, query: Query) -> float:
        if self._calibration and query.noised_by_gate(self._job.privacy):
            return self._calibration.noise[query.name]
        return 0.0

    def _mechanism(self, query: Query, sigma: float) -> Gaussian | None:
        """What one run of a query is accounted as. None without differential privacy."""
        if not self._calibration:
            return None
        if not query.noised_by_gate(self._job.privacy):
            return self._local_training()
        return Gaussian(sigma, query.sample_rate or 1.0)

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


def _multipliers(plan: Plan) -> Sequence[float]:
    """Each query's noise multiplier in a plan, which is zero where the gate adds no noise."""
    return plan.noise_multipliers or [0.0] * len(plan.queries)


def _noised(
    plan: Plan, segments: list[Clipped], noise: NoiseBuffer, shares: int
) -> Iterator[Array]:
    """Add noise, and then round. Nothing is weighted or clamped."""
    for segment, clipped in zip(plan.segments, segments, strict=True):
        voted = plan.packing == VOTES and clipped is segments[0]
        for values in clipped.pieces():
            values += noise.take(len(values), segment.noise * math.sqrt(shares))
            yield _votes(values, plan) if voted else fixed_point.encode(values, segment.step, plan)


def _weighted(plan: Plan, segments: list[Clipped], weight: float) -> Iterator[Array]:
    """Weight and round. A segment that overflows is counted, and filled with randomness."""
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
