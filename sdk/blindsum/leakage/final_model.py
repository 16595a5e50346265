"""Training on the real rows, less some canaries, and testing the model that comes of it."""

import numpy as np
import torch

from blindsum.leakage import bound, model_inversion, pictures, variants
from blindsum.leakage.canaries import CANARIES
from blindsum.leakage.probe import Probe, Substitute
from blindsum.leakage.report import (
    EpsilonAudit,
    NotApplicableError,
    OffAndOn,
    ReconstructionScore,
    Report,
)
from blindsum.leakage.trial import LeakageSetup, Trial
from blindsum_client.executors.failures import TASK_ERRORS
from blindsum_client.executors.interface import Request, Setup
from blindsum_client.executors.pytorch.model.batches import to_device
from blindsum_client.executors.units import Units
from blindsum_common.arrays import Floats
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import FlatModel


class _Withholding(Probe):
    """A site at which up to half the units are canaries, each left in or taken out by a coin."""

    def __init__(self, setup: Setup, subject: LeakageSetup) -> None:
        super().__init__(setup)
        self._subject = subject

    def losses(self, model: FlatModel) -> Floats:
        """Each canary's mean loss. An example that cannot be scored counts as zero."""
        found = np.zeros(len(self.canaries.examples))
        with self.holding(model) as context, torch.no_grad():
            for place, index in enumerate(self.canaries.examples.tolist()):
                try:
                    batch = to_device(context.examples.alone(index), context.device)
                    found[place] = float(context.task.loss(context.model, batch))
                except TASK_ERRORS:
                    continue
        sizes = self.canaries.sizes
        owners = np.repeat(np.arange(len(sizes)), sizes)
        return np.bincount(owners, np.nan_to_num(found, posinf=0, neginf=0), len(sizes)) / sizes

    def _choose(self, units: Units) -> Units:
        sites = self._subject.sites
        random = np.random.default_rng([self._subject.job.seed, 2, sites.index(self.site)])
        chosen = random.permutation(len(units))[: min(CANARIES // len(sites), len(units) // 2)]
        self.canaries, self.included = units.select(chosen), random.random(len(chosen)) < 0.5
        return units.select(np.setdiff1d(np.arange(len(units)), chosen[~self.included]))

    def _steer(self, request: Request, out: Floats) -> Substitute | None:
        written, running = self._subject.job, self.job
        rate = written.privacy.sample_rate if written.privacy.per_example else None
        if rate and not (running.privacy.enabled or running.training.is_local):
            # Without DP a gradient would be over all rows. Sampling keeps the two runs alike.
            return Substitute(self.training.sample(rate))
        return Substitute(self.training)


def run(subject: LeakageSetup, report: Report) -> pictures.Sheet:
    """Add model inversion and membership to the report."""
    audits: list[EpsilonAudit] = []
    inversions: list[model_inversion.Inversion] = []
    for job in (variants.unprotected(subject.job), subject.job):
        trial = Trial(lambda setup: _Withholding(setup, subject))
        with trial.run(subject, job):
            probes = [trial.probes[site] for site in subject.sites if site in trial.participants]
            audits.append(_membership(job, trial, probes))
            try:
                inversions.append(model_inversion.invert(probes[0], *trial.models))
            except NotApplicableError as error:
                report.not_applicable["model_inversion"] = str(error)
    report.model_membership = OffAndOn[EpsilonAudit](off=audits[0], on=audits[1])
    if len(inversions) < 2:
        return {}
    off, on = inversions
    report.model_inversion = OffAndOn[ReconstructionScore](off=off.likeness, on=on.likeness)
    rows = {"Class average": off.averages, "Protections off": off.found, "As written": on.found}
    return pictures.sheet(rows)


def _membership(job: Job, trial: Trial[_Withholding], probes: list[_Withholding]) -> EpsilonAudit:
    """A canary's score is how far training lowered its loss."""
    first, final = trial.models
    scores = np.concatenate([probe.losses(first) - probe.losses(final) for probe in probes])
    included = np.concatenate([probe.included for probe in probes])
    # These canaries are records, for which a site job claims what it costs in the ledger.
    epsilon = calibration_of(job).ledger_epsilon if job.privacy.unit == "site" else trial.epsilon
    return bound.audit(scores, included, epsilon, job.privacy.delta if job.privacy.enabled else 0)
