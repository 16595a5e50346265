"""What a report says of a job's data, flows, safeguards and risks, from its settings and record."""

import math
from collections.abc import Iterator

from blindsum_common.algorithms.training.queries import assesses
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.spec import Job
from blindsum_common.results.summary import MEANINGFUL_EPSILON, Summary, epsilon_text
from blindsum_common.settings.columns import Column
from blindsum_common.settings.data import data_of
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.text import count_of, listing

_SECURE_AGGREGATION = {
    "masking": "Each site's vector was masked, so that only a total could be opened",
    "sharing": "Each site's vector was secret-shared, so that only a total could be opened",
    "homomorphic": "Each site's vector was encrypted, and only totals were decrypted",
}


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
            yield name, "feature", _range(column)
        data = data_of(schema)
        for name, expression in data.derive.items():
            yield name, "derived", expression
        for name in Program.of(schema).sources.values():
            yield name, "read by an expression", "any"
        if data.where:
            yield "(all)", "filter on rows", data.where


def flows(job: Job, summary: Summary) -> Iterator[tuple[str, str, str]]:
    """Yield each flow of data in the job: its sender, its recipient, and what was sent."""
    yield from _flows_of_training(job, summary)
    yield "The coordinator", "Analysts, viewers and sites", "Status, scores and any assessment"


def _flows_of_training(job: Job, summary: Summary) -> Iterator[tuple[str, str, str]]:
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
    sent = {
        "Column statistics": job.task.kind == "table",
        "Histograms, and distances from them": assesses(job),
        f"Model updates, in {count_of(summary.rounds, 'finished round')}": job.trains,
        "Validation scores": bool(job.training.validation),
    }
    # A sum that failed has still left the sites.
    if summary.state != "finished":
        noise += "; as far as the job came"
    if job.privacy.unit != "site" and summary.accepted:
        yield "Each site", "The coordinator and the other sites", f"Its size, {noise}"
    for what in filter(sent.get, sent):
        yield "The sites", "The coordinator", f"{what}: {whose}, {noise}"
    yield "The coordinator", "The sites", "The job, any statistics, and each round's model"
    yield "Each site", "The coordinator and the study lead", "Any refusal, or the kind of a failure"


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
    if job.shares_noise:
        sentences.append(
            "Where sites shared the noise, it holds against the coordinator joined by at most "
            f"{count_of(job.privacy.colluders, 'site')}."
        )
        sentences += summary.noise_sharing.lines() if summary.noise_sharing else []
    if job.privacy.unit == "site":
        cost = epsilon_text(calibration_of(job).ledger_epsilon)
        sentences.append(f"For one record or person, the whole job counts as epsilon {cost}.")
    if summary.state != "finished":
        sentences.append("The job has not finished, so a site's ledger can be one release ahead.")
    return " ".join(sentences)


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
    if job.vertical:
        yield "The parties learnt which people they share, and embeddings can reveal features."
        if summary.label_epsilon is None and not job.vertical.score:
            yield "The other parties could read each shared person's label from the gradients."
        elif summary.label_epsilon is not None:
            odds = math.exp(summary.label_epsilon)
            right = odds / (odds + job.vertical.outputs - 1)
            yield f"The other parties could read the randomised labels: {right:.1%} are true."
    elif summary.epsilon is None:
        yield "Without differential privacy, totals and the model can reveal single rows."
        yield "Totals over different sets of sites can be subtracted, to show one site's update."
    elif summary.epsilon > MEANINGFUL_EPSILON:
        yield f"An epsilon above {MEANINGFUL_EPSILON} rules out almost nothing."
    if not job.masked:
        yield "The coordinator saw each site's own update."
    if job.shares_noise:
        yield "More colluding sites than the job allows for could take away part of the noise."
    if job.privacy.unit == "record":
        yield "The guarantee is for each row. A person with several rows is protected less."
    if job.privacy.enabled:
        yield "A person in several sites or jobs bears the sum of their epsilons."
    if job.code:
        yield "Approved code is not sandboxed, and what it does is outside every guarantee."
    yield "A dishonest site could have biased the model. A robust rule only limits how far."
    if summary.site_protocol == 1 or not job.privacy.enabled:
        yield "The coordinator could have invented sites, unless the real ones pinned their peers."
    if summary.site_protocol == 1 or job.task.kind != "table" or not job.privacy.per_example:
        yield "The time that sites took, and their failures, can depend on their data."
    yield "The job file and column names are not protected, nor are facts about groups."


def _range(column: Column) -> str:
    if not (labels := [*column.groups]):
        scale = ", on a log scale" if column.scale else ""
        return "{:.10g} to {:.10g}".format(*column.bounds) + scale
    return listing(labels, 12)
