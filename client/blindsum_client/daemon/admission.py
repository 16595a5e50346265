"""Deciding on a job by policy, budget and approval, before any row is read or any code runs."""

import secrets
from dataclasses import dataclass

from blindsum_client.datasets.registration import require_columns, require_not_withheld
from blindsum_client.policy.rules import Policy, RefusalError, protects
from blindsum_client.privacy.ledger import Account, Budget, OnHoldError, now
from blindsum_common.errors import InputError
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.privacy.calibration import Calibration
from blindsum_common.privacy.randomness import KEY_BYTES
from blindsum_common.secagg.protocols.registry import protocol_of


@dataclass(frozen=True)
class Terms:
    """What a job costs a dataset. The site works this out for itself."""

    job: Job
    calibration: Calibration | None

    @classmethod
    def of(cls, job: Job) -> "Terms":
        return cls(job, calibration_of(job) if job.privacy.enabled else None)

    @property
    def epsilon(self) -> float:
        return self.calibration.ledger_epsilon if self.calibration else 0.0

    @property
    def delta(self) -> float:
        return self.job.privacy.delta if self.calibration else 0.0


def check(
    study: Study, site: str, terms: Terms, policy: Policy, budget: Budget, known: Account | None
) -> None:
    """Raise RefusalError unless the site may take part. `known` is from before a restart."""
    if known and (known.closed or known.digest != study.digest):
        raise RefusalError("ledger", "this site has already closed a job with this id")
    if budget.on_hold:
        raise OnHoldError
    if policy.analysts is not None and study.package.submitter not in policy.analysts:
        raise RefusalError("analysts", "this site does not serve the job's submitter")
    if broken := policy.refusals(study.job, budget.dataset.unit, terms.epsilon, site):
        raise RefusalError(", ".join(r.rule for r in broken), "; ".join(map(str, broken)))
    try:
        protocol_of(study.job, "this site")
    except InputError as error:
        raise RefusalError("protocol", str(error)) from None
    if not known and terms.calibration:
        budget.order_for(terms.calibration, terms.delta)
    if known and known.fingerprint:  # It reads the version that it accepted, whatever is there now.
        require_not_withheld(study.job, site, budget.dataset.registration)
    else:
        require_columns(study.job, site, budget.dataset.registration)


def approval_needed(study: Study, policy: Policy) -> str | None:
    """The hash that the administrator must have approved. A job's own covers its code.

    No guarantee covers a vertical job, so each one needs a decision on its partners and columns.
    """
    whole_job = policy.approve_every_job or study.job.vertical is not None
    return study.digest.hex() if whole_job else study.code_hash


def new_account(study: Study, terms: Terms, budget: Budget) -> Account:
    calibration = terms.calibration
    return Account(
        job_id=study.id,
        job_name=study.job.name,
        digest=study.digest,
        dataset=budget.dataset.name,
        opened=now(),
        protects=protects(study.job, budget.dataset.unit),
        epsilon=terms.epsilon,
        delta=terms.delta,
        renyi_order=calibration.order if calibration else 0.0,
        rdp_budget=calibration.rdp_budget if calibration else 0.0,
        split_key=secrets.token_bytes(KEY_BYTES),
    )
