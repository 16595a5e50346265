"""Settings that cannot go together. Each refusal names the nearest setting that works."""

from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import match_key
from blindsum_common.settings.defaults import task_kind
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.histograms import histogram_sizes
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.expressions.program import Program


def settings_problem(job: JobSettings) -> str | None:
    """Say what is wrong with a job, as far as its file alone shows."""
    return (
        job.task.problem(job)
        or _data_problem(job)
        or _privacy_problem(job)
        or _training_problem(job)
        or _sites_problem(job)
        or compressor_for(job).problem()
    )


def require_working_rule(job: JobSettings) -> None:
    """Refuse a new job whose robust rule would do nothing. A stored job is not held to this."""
    given = job.aggregation
    if given.rule != "mean" and not given.tolerate:
        raise InputError(
            f"With aggregation.tolerate = 0, {given.rule} is asked to withstand nobody, and may "
            'run on one group. Set it to 1 or more, or use aggregation.rule = "mean".'
        )


def _data_problem(job: JobSettings) -> str | None:
    if job.task.executor != "tabular":
        if job.data.is_empty:
            return None
        return (
            f"[data] is for jobs on one table at each site, and not for task.kind = "
            f'"{task_kind(job.task)}". Remove it, and choose the rows in the task or the file'
        )
    try:
        if (schema := job.schema_at("")) is None:
            return None
        program = Program.of(schema)
        program.check()
    except ValueError as error:
        return str(error)
    person = job.privacy.person
    if person and cell_key(person) in (*program.sources, *program.derived):
        return f"privacy.person names {person!r}, so remove that column from [data]"
    return None


def _privacy_problem(job: JobSettings) -> str | None:
    privacy, training = job.privacy, job.training
    if privacy.label_epsilon is not None and job.task.executor != "split":
        return 'privacy.label_epsilon is for task.kind = "vertical". Use privacy.epsilon'
    if not privacy.enabled:
        return None
    if (privacy.epsilon is None) == (privacy.noise_multiplier is None):
        return "give privacy.epsilon or privacy.noise_multiplier, not both"
    if privacy.clip is None:
        return "differential privacy needs privacy.clip"
    if privacy.clip_quantile is not None and privacy.unit != "site":
        return 'privacy.clip_quantile needs privacy.unit = "site"; or remove it'
    if privacy.per_example and privacy.sample_rate is None:
        if not training.is_local:
            return "fedsgd needs privacy.sample_rate"
        if privacy.noise_multiplier is not None:
            return (
                "with training.batch_size, the epsilon of privacy.noise_multiplier would "
                "depend on each site's size and could not be stated in advance. Give "
                "privacy.sample_rate in place of batch_size, or epsilon in place of "
                "noise_multiplier"
            )
    schema = job.task.schema_at("")
    if privacy.person and schema and match_key(privacy.person) in map(match_key, schema.described):
        return f"privacy.person names {privacy.person!r}, so remove that column from [task]"
    return None


def _training_problem(job: JobSettings) -> str | None:
    training = job.training
    if job.assess == "only" and not histogram_sizes(job.task):
        return "only a table, or a Python task with [task.histograms], can be assessed"
    if job.assess == "only" and job.privacy.enabled and job.privacy.epsilon is None:
        return "an assessment takes privacy.epsilon, in place of noise_multiplier"
    if training.select not in job.task.metric_names:
        return (
            f"training.select = {training.select!r} is not a metric of this job. "
            f"Use one of: {', '.join(job.task.metric_names)}"
        )
    if training.patience is not None and not training.validation:
        return "training.patience needs training.validation above 0"
    if training.keep_local and not training.is_local:
        return 'training.keep_local needs local steps: set training.algorithm = "fedavg"'
    if training.round_seconds is not None and training.algorithm != "fedprox":
        return 'training.round_seconds allows partial work: set training.algorithm = "fedprox"'
    return None


def _sites_problem(job: JobSettings) -> str | None:
    aggregation = job.aggregation
    if job.masked and (size := aggregation.group_size) and size < job.min_sites:
        return (
            f"aggregation.group_size is {size}, but a hidden sum needs {job.min_sites} sites "
            "(aggregation.min_sites, and more than privacy.colluders). Raise it, or set "
            'aggregation.protocol = "none" for rules on single updates'
        )
    if aggregation.suspend_after and not aggregation.grouped:
        return "aggregation.suspend_after needs scores: set aggregation.rule or group_size"
    if job.sites is None:
        return None
    if len(set(job.sites)) < len(job.sites):
        return "sites names a site twice; remove one"
    if len(job.sites) < job.min_sites:
        return (
            f"sites names {len(job.sites)}, but a sum needs {job.min_sites} "
            "(aggregation.min_sites, and more than privacy.colluders). Name more sites"
            f"{job.advice_for(len(job.sites))}"
        )
    return job.too_few_for_groups(len(job.sites))
