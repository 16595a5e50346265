"""The paragraph of methods for one job: its cohort, sites, analysis and privacy."""

from collections.abc import Iterator

from blindsum.reporting.exhibits import coverage_of
from blindsum.reporting.history import JobHistory
from blindsum_common.algorithms.description.task import DescribeTask
from blindsum_common.algorithms.regression.task import ModelTask
from blindsum_common.algorithms.studies.base import StudyAlgorithm
from blindsum_common.algorithms.validation.task import EvaluateTask
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.kinds import algorithm_of
from blindsum_common.job.spec import Job
from blindsum_common.results.summary import Summary, epsilon_text
from blindsum_common.settings.data import NO_DATA, data_of
from blindsum_common.tasks.start import Start
from blindsum_common.tasks.table import TableTask
from blindsum_common.text import count_of, listing

_PROTOCOLS = {
    "masking": "pairwise masking",
    "sharing": "secret sharing",
    "homomorphic": "homomorphic encryption",
}
_ALGORITHMS = {"fedsgd": "federated SGD", "fedavg": "federated averaging", "fedprox": "FedProx"}
_SITES_SHOWN = 30


def methods_paragraph(history: JobHistory) -> str:
    """Describe the job for the methods of a paper, from its settings and its record."""
    job, summary = history.job, history.summary
    sentences = [*_setting(history), *_cohort(job)]
    if isinstance(algorithm := algorithm_of(job), StudyAlgorithm):
        sentences.append(algorithm.methods(summary))
        if isinstance(job.task, ModelTask):
            sentences.append(
                f"Intervals are 95%, and cover {coverage_of(job)}, but not variation between sites."
            )
        samples = isinstance(job.task, ModelTask) or (
            isinstance(job.task, DescribeTask) and job.task.layout(job).described
        )
        if samples and job.privacy.unit != "person":
            sentences.append("Rows were treated as independent.")
    else:
        sentences += _training(job, summary)
    return " ".join([*sentences, *_aggregation(job), *_privacy(job, summary)])


def start_of(job: Job) -> Start | None:
    """The earlier model that the job's training started from, if any."""
    start = job.task.start if isinstance(job.task, TableTask) else None
    return start if isinstance(start, Start) else None


def allowed_epsilon(job: Job) -> float:
    """The epsilon that no site goes beyond in a job that has differential privacy."""
    return job.privacy.epsilon or calibration_of(job).epsilon


def _setting(history: JobHistory) -> Iterator[str]:
    job, summary = history.job, history.summary
    if summary.state != "finished":
        state = {"failed": "failed", "cancelled": "was cancelled"}.get(summary.state)
        yield (
            f"This job {state or 'has not finished'}, with {count_of(summary.rounds, 'round')} "
            "done, so what follows is its plan, and not all of it was carried out."
        )
    where = "the sites"
    if summary.sites:
        where = f"{count_of(len(summary.sites), 'site')} ({listing(summary.sites, _SITES_SHOWN)})"
    analysis = f'The dataset "{job.dataset}" was analysed with Blindsum'
    if history.simulated:
        yield f"{analysis} in a simulation of {where} on one machine."
    else:
        yield f"{analysis} at {where}, and its rows stayed there."
    sizes = [it.sites for it in history.rounds]
    if sizes and min(sizes) < len(summary.sites):
        yield (
            f"Not every site was in every round: the fewest were {min(sizes)}, and the last round "
            f"had {sizes[-1]}."
        )


def _cohort(job: Job) -> Iterator[str]:
    schema = job.schema_at("")
    data = NO_DATA if schema is None else data_of(schema)
    if data.where is not None:
        yield f"The cohort was the rows that met the condition {_one_line(data.where)}."
    elif not job.task.has_model:
        yield "No filter was applied to the rows."
    if data.derive:
        each = [f"{name} as {_one_line(expression)}" for name, expression in data.derive.items()]
        yield f"Each site derived {'; '.join(each)}."


def _one_line(expression: str) -> str:
    """Join an expression's lines, unless one of them may end a comment."""
    if "--" in expression:
        return expression
    return " ".join(line.strip() for line in expression.strip().splitlines())


def _training(job: Job, summary: Summary) -> Iterator[str]:
    if not job.trains:
        yield "Histograms of the data, and each site's distance from them, were added up."
        return
    done = summary.state == "finished"
    rounds = count_of(summary.rounds if done else summary.rounds_planned, "round")
    if task := job.vertical:
        yield "The sites held different columns, and matched rows by private set intersection."
        if task.score:
            yield f"Their split model scored the shared rows for {task.label_holder}."
            return
        yield f"A model of {task.target} was trained by split learning, for {rounds}."
    else:
        model = "A model"
        if isinstance(table := job.task, TableTask):
            linear = "A logistic model" if table.classes else "A linear model"
            form = linear if table.model == "linear" else "A multilayer perceptron"
            model = f"{form} of {table.target} on {count_of(len(table.columns), 'column')}"
            model += ", with class weights," if table.class_weights else ""
        elif job.code:
            model = f"The model in {job.code.entry}"
        yield f"{model} was trained by {_ALGORITHMS[job.training.algorithm]}, for {rounds}."
    if start := start_of(job):
        yield f"Training started from the model of job {start.job}."
    if job.aggregation.rule != "mean":
        yield f"Updates were combined by the robust rule {job.aggregation.rule}."
    if summary.metrics:
        share = f"{100 * job.training.validation:g}%"
        against = "" if summary.label_epsilon is None else ", against randomised labels"
        yield f"The model was scored on the {share} of the data that were held out{against}."
    if summary.metrics_interval:
        yield f"Intervals are 95%, and cover {coverage_of(job)}."


def _aggregation(job: Job) -> Iterator[str]:
    if job.vertical:
        yield "The sites exchanged values for single rows, sealed against the coordinator."
    elif not job.masked:
        yield "Secure aggregation was not used, so the coordinator saw each site's contribution."
    else:
        protocol = _PROTOCOLS[job.aggregation.protocol]
        method = f"Sums over sites were made by secure aggregation ({protocol})"
        if job.task.separates_sites(job):
            yield f"{method}, but parts of them can be the figures of a single site."
        else:
            yield f"{method}, which opens only the total of each."


def shared_noise(job: Job, summary: Summary) -> bool:
    """Whether the job's guarantee rests on sites having added one noise between them."""
    # Before version 3 of the protocol, two sites shared it too if the job allowed for no colluder.
    if summary.site_protocol < 3 and not job.privacy.colluders:
        return job.shares_noise_among(3)
    had_two_sites = summary.ended and len({*summary.accepted, *summary.sites}) == 2
    return job.shares_noise and not had_two_sites


def _privacy(job: Job, summary: Summary) -> Iterator[str]:
    if summary.label_epsilon is not None:
        yield (
            f"Labels were protected by randomised response with epsilon "
            f"{epsilon_text(summary.label_epsilon)}, and nothing else had a formal guarantee."
        )
        return
    if summary.epsilon is None:
        yield "No noise was added, and the results have no differential privacy."
        return
    epsilon = epsilon_text(summary.epsilon)
    if summary.state != "finished":
        epsilon = f"at most {epsilon_text(allowed_epsilon(job))}"
    assumptions = ["that no person was at two sites"] if summary.unit == "person" else []
    if shared_noise(job, summary):
        colluders = count_of(job.privacy.colluders, "site")
        assumptions.append(f"that at most {colluders} colluded with the coordinator")
        if summary.site_protocol == 1 or (summary.noise_sharing and summary.noise_sharing.trusting):
            assumptions.append("that the coordinator invented no sites")
    if job.code:
        assumptions.append("that the job's code was honest")
    yield (
        f"All that the job released was together differentially private for each {summary.unit}, "
        f"with epsilon {epsilon} and delta {summary.delta:g} (Gaussian noise, Rényi accounting)."
    )
    if summary.noise_sharing and summary.noise_sharing.paired:
        yield "In each sum of two sites, both added the whole noise."
    if assumptions:
        yield f"This assumes {', and '.join(assumptions)}."
    if isinstance(job.task, EvaluateTask):
        yield "The guarantee does not cover the training of the model, which was a job of its own."
    elif start := start_of(job):
        without = "" if start.private else ", which had no differential privacy"
        yield f"The guarantee does not cover the training of the starting model{without}."
