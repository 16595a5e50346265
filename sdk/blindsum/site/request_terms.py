"""What a job would let out of a site, under what guarantee, and at what cost to its budget."""

import dataclasses
import math
from collections.abc import Iterator

from blindsum.site.releases import release_text
from blindsum_client.daemon import admission
from blindsum_client.policy.rules import Policy, RefusalError, protects
from blindsum_client.privacy.ledger import Account, Budget
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.privacy.query import Query
from blindsum_common.results.summary import MEANINGFUL_EPSILON, epsilon_text, pair_text
from blindsum_common.tasks.vertical import VerticalTask
from blindsum_common.text import count_of

_NO_GUARANTEE = "NO GUARANTEE."


def leaves(study: Study, site: str, policy: Policy) -> Iterator[str]:
    """Yield sentences on all that the job's queries release, and on who can see it."""
    job = study.job
    if job.vertical:
        yield from _vertical_leaves(job.vertical, site)
        return
    noise = "With noise" if job.privacy.enabled else "Exact, and as often as the coordinator asks"
    yield f"{noise}: {'; '.join(_release(study, it) for it in study.queries.values())}."
    yield _hiding(job, policy)
    if job.masked and job.task.separates_sites(job):
        yield "Parts of a total can be this site's own figures, which masking does not hide."
    if job.allows_two_sites:
        yield f"A sum may have only two sites. {pair_text(job.privacy.enabled)}"
    if job.privacy.per_example:
        yield "The coordinator and the other sites also learn this site's size, with noise."
    elif not job.privacy.enabled and (job.task.has_model or job.task.separates_sites(job)):
        yield "The coordinator and the other sites also learn this site's exact size."


def guarantee(job: Job, site: str, policy: Policy, budget: Budget | None) -> Iterator[str]:
    """Yield sentences on the job's differential privacy and what it rests on, or on its lack."""
    privacy = job.privacy
    if task := job.vertical:
        yield f"{_NO_GUARANTEE} Partners learn who is in the data, and can infer their values."
        if site == task.label_holder and not task.score:
            if privacy.label_epsilon is None:
                yield "They can read each shared person's label from the gradients."
            else:
                epsilon = epsilon_text(privacy.label_epsilon)
                yield f"Labels alone are randomised, at epsilon {epsilon}."
        return
    calibration = admission.Terms.of(job).calibration
    if calibration is None:
        yield f"{_NO_GUARANTEE} The job has no differential privacy, so its totals can reveal rows."
        return
    if budget and not protects(job, budget.dataset.unit):
        yield (
            f"{_NO_GUARANTEE} The dataset's unit is the {budget.dataset.unit}, and the job "
            f"protects only each {privacy.unit}."
        )
        return
    yield (
        f"Differential privacy for each {privacy.unit}: epsilon "
        f"{epsilon_text(calibration.epsilon)} at delta {privacy.delta:g}, over all that leaves."
    )
    if calibration.ledger_epsilon > MEANINGFUL_EPSILON:
        yield f"A cost above epsilon {MEANINGFUL_EPSILON} rules out almost nothing."
    helpers = f"at most {count_of(privacy.colluders, 'site')} will help"
    if job.shares_noise and policy.trust_coordinator:
        yield (
            "Noise is shared with any site that the coordinator names, so this assumes that the "
            f"coordinator invents none, and that {helpers} it."
        )
    elif job.shares_noise:
        yield (
            f"Noise is shared with confirmed peers, so this assumes that {helpers} the coordinator."
        )
    else:
        yield "This site adds the whole noise itself."
    if job.code:
        yield "There is NO GUARANTEE unless the code is honest. It runs without a sandbox."


def cost(
    study: Study, site: str, policy: Policy, budget: Budget | None, account: Account | None
) -> Iterator[str]:
    """Yield sentences on what the job takes from the dataset's budget, and on what is left."""
    if budget is None or budget.dataset.path is None:
        yield "This site no longer offers the dataset, so the job cannot start."
        return
    terms, refusal = admission.Terms.of(study.job), None
    if account is None:
        try:
            admission.check(study, site, terms, policy, budget, None)
        except RefusalError as error:
            refusal = error
    left = f"epsilon {_left(budget)} left of {budget.epsilon:g}"
    if terms.calibration is None:
        yield f"No epsilon can be counted. The dataset has {left}."
    else:
        taken = f"Epsilon {epsilon_text(terms.epsilon)} for each {budget.dataset.unit}"
        if not protects(study.job, budget.dataset.unit):
            taken = f"Epsilon {epsilon_text(terms.epsilon)}"
        if account or refusal:
            yield f"{taken}{', already reserved' if account else ''}. The dataset has {left}."
        else:
            order = budget.order_for(terms.calibration, terms.delta)
            reserved = dataclasses.replace(
                admission.new_account(study, terms, budget),
                ledger_order=order,
                reserved=terms.calibration.ledger_divergence(order),
            )
            after = dataclasses.replace(budget, accounts=[*budget.accounts, reserved])
            yield (
                f"{taken}. The dataset has {left}, and would then have {_left(after)}, since "
                "epsilons do not simply add."
            )
    if not budget.guaranteed:
        yield 'The ledger already says "no guarantee" for this dataset.'
    elif not protects(study.job, budget.dataset.unit):
        yield 'Once anything has left, the ledger says "no guarantee" for this dataset for ever.'
    if refusal:
        yield f"This site would now refuse the job, even if approved ({refusal.rule}): {refusal}."


def _left(budget: Budget) -> str:
    """Format the epsilon that is left, rounding down."""
    return f"{math.floor(budget.epsilon_left * 100 + 1e-6) / 100:.2f}"


def _release(study: Study, query: Query) -> str:
    text, method = release_text(query.name), study.job.compression.method
    if query.update and study.manifest.tensors:
        trained = study.compressor.trained
        text += f" for {count_of(trained.weight_count + trained.buffer_count, 'weight')}"
    if query.update and study.job.compression.active:
        text += f", compressed by {method}"
    return f"{text} (up to {query.runs:,} planned)" if query.runs > 1 else text


def _hiding(job: Job, policy: Policy) -> str:
    if not job.masked:
        return "None of it is masked: the coordinator sees this site's own values."
    hidden = f"The coordinator can open only totals over {count_of(job.min_sites, 'site')} or more"
    if job.min_sites == 1:
        return "A total may be of this site alone, and then shows the coordinator its own values."
    if job.aggregation.protocol == "homomorphic":
        return f"{hidden}, unless it cheats or a site helps it."
    if not job.privacy.enabled:
        return f"{hidden}, but can subtract one total from another, or invent sites."
    if policy.trust_coordinator and job.shares_noise:
        return f"{hidden}, unless it invents sites."
    return f"{hidden}, unless it invents sites. This site then adds the whole noise."


def _vertical_leaves(task: VerticalTask, site: str) -> Iterator[str]:
    if site == task.label_holder:
        gradients = "" if task.score else ", and a gradient for each shared person in every round"
        yield f"To the other parties: which of their IDs all parties share{gradients}."
    else:
        yield (
            "To the label holder: which of its IDs this site has, and for each shared person an "
            "embedding of this site's columns, in every round."
        )
    yield "To the coordinator: the number of shared IDs, and any validation metrics, both exact."
