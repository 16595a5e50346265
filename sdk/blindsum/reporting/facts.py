"""What a report says of a job's data, flows, safeguards and risks, from its settings and record."""

import math
from collections.abc import Iterator, Sequence

from blindsum.reporting.history import JobHistory
from blindsum.reporting.methods import allowed_epsilon, shared_noise, start_of
from blindsum_common.algorithms.description.task import DescribeTask
from blindsum_common.algorithms.regression.task import ModelTask, RegressionTask
from blindsum_common.algorithms.survival.task import SurvivalTask
from blindsum_common.algorithms.training.queries import assesses
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.spec import Job
from blindsum_common.privacy import accounting
from blindsum_common.results.summary import MEANINGFUL_EPSILON, Summary, epsilon_text
from blindsum_common.settings.columns import Column
from blindsum_common.settings.data import data_of
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.text import count_of, listing

_ORDERS = 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 63
_SECURE_AGGREGATION = {
    "masking": "Each site's vector was masked, so that only a total could be opened",
    "sharing": "Each site's vector was secret-shared, so that only a total could be opened",
    "homomorphic": "Each site's vector was encrypted, and only totals were decrypted",
}


def processing(job: Job) -> str:
    """Say what the job does with its dataset."""
    task, dataset = job.task, f'the dataset "{job.dataset}"'
    if job.vertical and job.vertical.score:
        holder = job.vertical.label_holder
        return (
            f"A model that is split among the parties scored people in {dataset}, for {holder} "
            "alone."
        )
    if job.trains:
        return f"A model was trained on {dataset}, which stayed at each site."
    done = "The data were summarised."
    if isinstance(task, RegressionTask):
        done = "The coefficients of a regression were estimated."
    elif isinstance(task, SurvivalTask):
        ratios = ", with hazard ratios from which risk can be predicted" if task.columns else ""
        done = f"Survival curves were estimated{ratios}."
    elif isinstance(task, EvaluateTask):
        done = f"The model of job {task.model} was evaluated, and not trained further."
    elif task.has_model:
        done += " No model was trained."
    return f'The dataset "{job.dataset}" stayed at each site. {done}'


def predicts(job: Job) -> bool:
    """Whether the job makes or tests something that predicts for one person."""
    task = job.task
    has_risk = isinstance(task, SurvivalTask) and bool(task.columns)
    return job.trains or has_risk or isinstance(task, EvaluateTask)


def columns(job: Job) -> Iterator[tuple[str, str, str]]:
    """Yield the name, role and range of each column that the job reads."""
    if task := job.vertical:
        yield task.target, "target", _range(task.outcome)
        yield task.id, "identifier, for matching", "any"
        for party, own in task.parties.items():
            for name, column in own.columns.items():
                yield name, f"feature at {party}", _range(column)
    elif schema := job.schema_at(""):
        if schema.target:
            yield schema.target, "target", _range(schema.described[schema.target])
        for name, column in schema.columns.items():
            yield name, *_use(job, name, column)
        data = data_of(schema)
        for name, expression in data.derive.items():
            yield name, "derived", expression
        for name in Program.of(schema).sources.values():
            yield name, "read by an expression", "any"
        if data.where:
            yield "(all)", "filter on rows", data.where


def flows(job: Job, summary: Summary) -> Iterator[tuple[str, str, str]]:
    """Yield each flow of data in the job: its sender, its recipient, and what was sent."""
    yield from _flows_of_work(job, summary)
    shown = "scores and any assessment" if job.task.has_model else "warnings and any overall scores"
    yield "The coordinator", "Analysts, viewers and sites", f"Status, {shown}"


def _flows_of_work(job: Job, summary: Summary) -> Iterator[tuple[str, str, str]]:
    if task := job.vertical:
        whose = "summed over them" if len(task.parties) > 2 else "as it is"
        yield "Each party", "The label holder, and back", "Blinded IDs, and which are shared"
        yield "The other parties", task.label_holder, f"Each shared row's embedding, {whose}"
        if not task.score:
            yield task.label_holder, "The other parties", "Each shared row's gradient"
        yield (
            task.label_holder,
            "The coordinator",
            "The number of shared IDs, and any exact metrics",
        )
        return
    noise = "with noise" if job.privacy.enabled else "exact"
    whose = "the total over sites" if job.masked else "each site's own"
    if job.masked and job.task.separates_sites(job):
        whose += ", of which parts can be one site's own"
    sent, returned = _exchanged(job, summary)
    # A sum that failed has still left the sites.
    if summary.state != "finished":
        noise += "; as far as the job came"
    declares = job.privacy.enabled or job.task.has_model or job.task.separates_sites(job)
    if job.privacy.unit != "site" and declares and summary.accepted:
        yield "Each site", "The coordinator and the other sites", f"Its size, {noise}"
    for what in sent:
        yield "The sites", "The coordinator", f"{what}: {whose}, {noise}"
    yield "The coordinator", "The sites", returned
    yield "Each site", "The coordinator and the study lead", "Any refusal, or the kind of a failure"


def _exchanged(job: Job, summary: Summary) -> tuple[list[str], str]:
    """What the sites add up, and what the coordinator sends them."""
    task, rounds = job.task, count_of(summary.rounds, "finished round")
    if isinstance(task, DescribeTask):
        layout = task.layout(job)
        sent = {
            "Counts of each group": True,
            "Counts of categories, and of missing and unusable values": bool(layout.described),
            "Histograms of numbers, and sums of their powers": bool(layout.numbers),
        }
        returned = "The job, and the histograms' bins" if layout.numbers else "The job"
    elif isinstance(task, ModelTask):
        fits, timed = bool(task.columns), isinstance(task, SurvivalTask)
        sent = {
            "Counts of events and censored times, by group and time": timed,
            "Counts of usable rows, and moments of the covariates and the outcome": fits,
            f"The likelihood's derivatives and their variances, in {rounds}": fits,
        }
        returned = "The job, and each round's coefficients and scaling" if fits else "The job"
    elif isinstance(task, EvaluateTask):
        sent = {
            "A histogram of the model's scores, by outcome and group": True,
            "Counts of rows, and of pairs that are one person's": not job.privacy.enabled,
        }
        returned = "The job, with the weights of the model to evaluate"
    else:
        sent = {
            "Column statistics": task.kind == "table",
            "Histograms, and distances from them": assesses(job),
            f"Model updates, in {rounds}": job.trains,
            "Validation scores": bool(job.training.validation) and job.trains,
        }
        model = ", and each round's model" if job.trains else ""
        returned = f"The job, any statistics{model}"
    return [*filter(sent.get, sent)], returned


def recipients(job: Job, summary: Summary) -> str:
    """Say who holds what the job made, and who may fetch it."""
    if job.vertical:
        return "Each party holds its own part of the model, and nobody holds all of it."
    holds = f"The coordinator holds the {'model' if job.trains else 'results'}"
    them = "it" if job.trains else "them"
    if job.fetchers is None:
        return f"{holds}. Every analyst, and each site that took part, may fetch {them}."
    only = f"Only {', '.join([summary.submitter, *job.fetchers])} may fetch {them}"
    if job.trains:
        return f"{holds}, and sites saw it in training. {only}."
    if isinstance(job.task, EvaluateTask):
        return f"{holds}. {only}, but the job's status shows the overall scores to others."
    if isinstance(job.task, ModelTask) and job.task.columns:
        return f"{holds}, and sites saw the coefficients as they were fitted. {only}."
    return f"{holds}. {only}."


def guarantee(job: Job, summary: Summary) -> str:
    """State the privacy guarantee that the job gave, and against whom it holds."""
    if summary.label_epsilon is not None:
        return (
            f"Each label was randomised, with epsilon {epsilon_text(summary.label_epsilon)}. "
            "There is no formal guarantee for features or membership."
        )
    if summary.epsilon is None:
        return "None: this job ran without differential privacy."
    sentences = [f"Differential privacy, with {summary.privacy_text()}, over all that was opened."]
    if shared_noise(job, summary):
        sentences.append(
            "Where sites shared the noise, it holds against the coordinator joined by at most "
            f"{count_of(job.privacy.colluders, 'site')}."
        )
    sentences += summary.noise_sharing.lines() if summary.noise_sharing else []
    if job.privacy.unit == "site":
        cost = epsilon_text(calibration_of(job).ledger_epsilon)
        sentences.append(f"For one record or person, the whole job counts as epsilon {cost}.")
    if isinstance(job.task, EvaluateTask):
        sentences.append("It does not cover the training of the model that was evaluated.")
    elif start := start_of(job):
        without = "" if start.private else ", which had no differential privacy"
        sentences.append(f"It does not cover the starting model, of job {start.job}{without}.")
    if summary.state != "finished":
        sentences.append("The job has not finished, so a site's ledger can be one release ahead.")
    return " ".join(sentences)


def combined_guarantee(histories: Sequence[JobHistory]) -> str:
    """State a bound on the cost of several jobs together, or why there is none.

    Each job counts with all that it was allowed, since what it has reported so far can be one
    release behind, and where it stopped can depend on the data.
    """
    jobs = [it.job for it in histories]
    starts = [*filter(None, map(start_of, jobs))]
    if not (all(job.privacy.enabled for job in jobs) and all(it.private for it in starts)):
        return (
            "There is no guarantee for these jobs together, since at least one of them, or a model "
            "that one started from, ran without differential privacy over all its data."
        )
    if len(units := {job.privacy.unit for job in jobs}) > 1:
        return (
            f"No combined cost is stated, since these jobs protect different units "
            f"({', '.join(sorted(units))}), whose epsilons cannot be added."
        )
    epsilon = math.fsum(map(allowed_epsilon, jobs))
    delta = math.fsum(job.privacy.delta for job in jobs)
    text = (
        f"Together these {len(jobs)} jobs cost at most epsilon {epsilon_text(epsilon)} at delta "
        f"{delta:.10g} for each {units.pop()}, under each job's own assumptions. That upper bound "
        "is the sum of the epsilons, and of the deltas, that they were allowed. A site's ledger "
        "composes them more tightly, and also counts any other job on the same data."
    )
    if planned := _planned_epsilon(jobs, delta):
        epsilon = min(epsilon, planned)
        text += (
            " If no job's privacy settings depended on an earlier one's results, Rényi composition "
            f"gives epsilon {epsilon_text(planned)} at the same delta."
        )
    models = [it.job for it in starts]
    models += [job.task.model for job in jobs if isinstance(job.task, EvaluateTask)]
    if others := sorted({*models} - {it.summary.id for it in histories}):
        text += f" The bound leaves out the training of models that were used: {', '.join(others)}."
    if epsilon > MEANINGFUL_EPSILON:
        text += f" A bound above {MEANINGFUL_EPSILON} rules out almost nothing by itself."
    return text


def _planned_epsilon(jobs: Sequence[Job], delta: float) -> float | None:
    """The jobs' cost at their best Renyi order, or None if their settings do not give it."""
    if any(job.noises_locally or job.privacy.unit == "site" for job in jobs):
        return None
    costs = [*map(calibration_of, jobs)]
    return min(
        accounting.epsilon(sum(it.ledger_divergence(order) for it in costs), order, delta)
        for order in _ORDERS
    )


def safeguards(job: Job) -> Iterator[str]:
    """Yield a sentence for each protection that applied to the job."""
    yield "Rows stayed at the sites. Every connection used mutual TLS."
    yield "Each site checked the job against its own policy before reading any data."
    if job.vertical:
        yield "All between the parties was sealed, and the coordinator held no part of the model."
    elif job.masked:
        against = f"against a coordinator joined by {count_of(job.privacy.colluders, 'site')}"
        if job.aggregation.protocol == "homomorphic":
            against = "only against a coordinator that follows the protocol and acts alone"
        elif job.allows_two_sites:
            against += " (in a sum of two, only against one that acts alone)"
        least = job.group_size if job.aggregation.grouped else job.min_sites
        method = _SECURE_AGGREGATION[job.aggregation.protocol]
        yield f"{method}, of {count_of(least, 'site')} or more, {against}."
    if job.privacy.enabled:
        yield (
            f"Each {job.privacy.unit}'s contribution was clipped and noised at the site, and "
            "charged to the dataset's lifetime budget before it left."
        )
    if job.code:
        yield "The job's code ran only where a site's administrator had approved its hash."
    if job.aggregation.rule != "mean":
        yield f"Updates were combined by the robust rule {job.aggregation.rule}."
    yield "The coordinator and each site kept a signed, hash-chained audit log."


def risks(job: Job, summary: Summary) -> Iterator[str]:
    """Yield a sentence for each risk that remains despite the safeguards."""
    made, part = ("model", "update") if job.trains else ("results", "figures")
    if job.vertical:
        yield "The parties learnt which people they share, and embeddings can reveal features."
        if summary.label_epsilon is None and not job.vertical.score:
            yield "The other parties could read each shared person's label from the gradients."
        elif summary.label_epsilon is not None:
            odds = math.exp(summary.label_epsilon)
            right = odds / (odds + job.vertical.outputs - 1)
            yield f"The other parties could read the randomised labels: {right:.1%} are true."
    elif summary.epsilon is None:
        yield f"Without differential privacy, totals and the {made} can reveal single rows."
        yield f"Totals over different sets of sites can be subtracted, to show one site's {part}."
    elif summary.epsilon > MEANINGFUL_EPSILON:
        yield f"An epsilon above {MEANINGFUL_EPSILON} rules out almost nothing."
    if not job.masked:
        yield f"The coordinator saw each site's own {part}."
    elif job.task.separates_sites(job):
        noise = "with noise" if job.privacy.enabled else "exactly"
        yield f"Parts of a sum can be a single site's figures, which it then shows {noise}."
    if isinstance(job.task, EvaluateTask):
        yield "Every site that was offered the job received the model."
    if job.allows_two_sites:
        seen = "with that site's noise" if job.privacy.enabled else "exactly"
        yield (
            "In a sum of two sites, either could subtract its own part from the total and see the "
            f"other's {part}, {seen}. So could a coordinator that one of them helped."
        )
    if shared_noise(job, summary):
        yield "More colluding sites than the job allows for could take away part of the noise."
    if job.privacy.unit == "record":
        yield "The guarantee is for each row. A person with several rows is protected less."
    if job.privacy.enabled:
        yield "A person in several sites or jobs bears the sum of their epsilons."
    if job.code:
        yield "Approved code is not sandboxed, and what it does is outside every guarantee."
    limit = " A robust rule only limits how far." if job.trains else ""
    yield f"A dishonest site could have biased the {made}.{limit}"
    if summary.site_protocol == 1 or not job.privacy.enabled:
        yield "The coordinator could have invented sites, unless the real ones pinned their peers."
    if summary.site_protocol == 1 or not job.pads_work:
        yield "The time that sites took, and their failures, can depend on their data."
    yield "The job file and column names are not protected, nor are facts about groups."


def _use(job: Job, name: str, column: Column) -> tuple[str, str]:
    """The role and the range of a column that is not the target."""
    task = job.task
    if isinstance(task, SurvivalTask) and name == task.time.column:
        return "time of follow-up", f"censored at {task.time.max:.10g}"
    if isinstance(task, SurvivalTask) and name == task.event.column:
        return "event", f"an event is {listing([*map(str, task.event.values)], 12)}"
    if isinstance(task, DescribeTask):
        return "group" if name == task.layout(job).by_column else "described", _range(column)
    if isinstance(task, EvaluateTask) and name in task.columns:
        return "group", _range(column)
    return "covariate" if isinstance(task, ModelTask) else "feature", _range(column)


def _range(column: Column) -> str:
    if not (labels := [*column.groups]):
        scale = ", on a log scale" if column.scale else ""
        return "{:.10g} to {:.10g}".format(*column.bounds) + scale
    return listing(labels, 12)
