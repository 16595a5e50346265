"""Gradient inversion (Zhu et al. 2019), by the cosine loss of Geiping et al. (2020).

It is the coordinator's best case: one example is all that the sites train on in a round, it is
certain to be sampled, and its label is known.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from blindsum.leakage import pictures, variants
from blindsum.leakage.inputs import InputSample, cosines, with_input
from blindsum.leakage.probe import Probe, Substitute
from blindsum.leakage.report import GradientInversionScore, NotApplicableError, OffAndOn
from blindsum.leakage.trial import LeakageSetup, ObservedUpdate, Trial
from blindsum_client.executors.interface import Request, Setup
from blindsum_client.executors.pytorch.training.context import TrainingContext
from blindsum_client.executors.units import NO_PADDING, Padding, Units
from blindsum_common.arrays import Floats
from blindsum_common.job.spec import Job

EXAMPLES, CANDIDATES, STEPS = 4, 100, 300
_RATE = 0.1  # Of the inputs' range.
_SMOOTHING = 0.003


@dataclass(frozen=True, eq=False)
class _SampledOnce(Units):
    """Units that are all in a round's first sample, and in none of its later ones."""

    draws: list[float] = field(default_factory=list)

    def sample(self, rate: float, padding: Padding = NO_PADDING) -> Self:
        self.draws.append(rate)
        return self.select(np.arange(len(self) if len(self.draws) == 1 else 0))


class _OneExample(Probe):
    """A site that trains on one example in each round if it is the `holder`, and else on none."""

    def __init__(self, setup: Setup, holder: str) -> None:
        super().__init__(setup)
        self.candidates: list[int] = []
        self.by_round: dict[int, int] = {}
        self._holder = holder

    def _choose(self, training: Units) -> Units:
        if self.site == self._holder:  # From both parts, since the split differs between runs.
            shuffled = np.random.default_rng(self.job.seed).permutation(self.examples)
            self.candidates = shuffled[:CANDIDATES].tolist()
        return training

    def _steer(self, request: Request, out: Floats) -> Substitute | None:
        chosen = []
        if targets := self.candidates[:EXAMPLES]:
            turn = targets[len(self.by_round) % len(targets)]
            chosen = [self.by_round.setdefault(request.round, turn)]
        elif not self.job.privacy.per_example:
            out[:] = 0
            return None
        return Substitute(_SampledOnce(np.array(chosen, np.int64), np.arange(len(chosen) + 1)))


def run(subject: LeakageSetup) -> tuple[OffAndOn[GradientInversionScore], pictures.Sheet]:
    off, truth, plain = _recover(subject, variants.unprotected(subject.job))
    on, _, protected = _recover(subject, subject.job)
    rows = {"True example": truth, "Protections off": plain, "As written": protected}
    return OffAndOn[GradientInversionScore](off=off, on=on), pictures.sheet(rows)


def _recover(
    subject: LeakageSetup, job: Job
) -> tuple[GradientInversionScore, torch.Tensor, torch.Tensor]:
    holder, updates = subject.sites[0], dict[int, ObservedUpdate]()

    def watch(seen: ObservedUpdate) -> bool:
        if holder in seen.sites and seen.round in trial.probes[holder].by_round:
            updates.setdefault(trial.probes[holder].by_round[seen.round], seen)
        return len(updates) == EXAMPLES

    trial: Trial[_OneExample] = Trial(lambda setup: _OneExample(setup, holder), watch)
    with trial.run(subject, variants.with_frozen_model(job)):
        if not updates:
            raise NotApplicableError(f"no example of {holder}, the first site, was in a round")
        probe = trial.probes[holder]
        with probe.holding(trial.models[0]) as context:
            sample = InputSample(context, probe.candidates)
        places, guesses = [], []
        for place, (index, batch) in enumerate(sample.batches.items()):
            if index in updates:
                with probe.holding(updates[index].model) as context:
                    guesses.append(_invert(context, batch, updates[index].update, sample))
                places.append(place)
    if not guesses:
        raise NotApplicableError("none of the examples that were tried can be read")
    found = torch.cat(guesses)
    return _measure(found, places, sample), sample.inputs[places], found


def _invert(
    context: TrainingContext, batch: Any, update: Floats, sample: InputSample
) -> torch.Tensor:
    """The input whose gradient points most nearly against the update. It never sees the truth."""
    weights, span = list(context.weights.shared.values()), sample.high - sample.low
    target = torch.from_numpy(-update / (np.linalg.norm(update) or 1)).float().to(context.device)
    for layer in context.model.modules():  # As in training, except that dropout cannot be matched.
        layer.training = "Dropout" not in type(layer).__name__
    guess = (sample.flat() + 0.01 * span * torch.randn_like(sample.flat())).requires_grad_()
    optimizer = torch.optim.Adam([guess], lr=_RATE * span, eps=1e-12)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    smoothing = _SMOOTHING / (span or 1) if pictures.as_images(guess) is not None else 0.0
    for _ in range(STEPS):
        loss = context.task.loss(context.model, with_input(batch, guess)).sum()
        parts = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        gradient = torch.cat([part.to_dense().reshape(-1).float() for part in parts])
        cost = -(gradient @ target) / gradient.norm().clamp(min=1e-30)
        if smoothing and (image := pictures.as_images(guess)) is not None:
            cost = cost + smoothing * sum(image.diff(dim=d).abs().mean() for d in (2, 3))
        guess.grad = torch.autograd.grad(cost, guess)[0].nan_to_num(0, 0, 0)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            guess.clamp_(sample.low, sample.high)
    return guess.detach()


def _measure(
    guesses: torch.Tensor, places: list[int], sample: InputSample
) -> GradientInversionScore:
    """Chance is a reconstruction's similarity to the examples that it did not come from."""
    own, others, identified = [], [], 0
    for guess, place in zip(guesses, places, strict=True):
        scores = cosines(guess - sample.mean, sample.inputs - sample.mean)
        own.append(float(scores[place]))
        others.append((float(scores.sum()) - own[-1]) / (len(scores) - 1))
        identified += own[-1] > 0 and own[-1] >= float(scores.max()) - 1e-6
    return GradientInversionScore(
        similarity=float(np.mean(own)),
        chance=float(np.mean(others)),
        count=len(places),
        identified=identified,
        candidates=len(sample.inputs),
    )
