"""Telling a study lead which sites have not confirmed their peers, and what that costs a job."""

from collections.abc import Sequence
from typing import Any

from blindsum_common.job.capacity import jobs_text
from blindsum_common.job.kinds import queries_of
from blindsum_common.job.spec import Job, default_job
from blindsum_common.results.summary import unconfirmed_text
from blindsum_common.secagg import layout
from blindsum_common.text import listing


def unconfirmed_sites(listed: Sequence[dict[str, Any]], job: Job | None = None) -> list[str]:
    """Name the sites in `Remote.sites` that report an unconfirmed peer.

    If a `job` lists its sites, only those count.
    """
    named = job.sites if job else None
    return [
        site["name"]
        for site in listed
        if site["unconfirmed_peers"] and (named is None or site["name"] in named)
    ]


def extra_noise(job: Job, sites: int, unconfirmed: int) -> float:
    """Return the noise in a job's totals, as a multiple of that with every site confirmed."""
    roster, form = job.roster_size(sites), is_all_or_nothing(job)
    sites = max(sites, job.quorum)
    least, actual = (
        layout.noise_factor(job, roster, sites, count, all_or_nothing=form)
        for count in (0, min(unconfirmed, sites))
    )
    return actual / least


def is_all_or_nothing(job: Job) -> bool:
    """Whether the job's main sums need every site, as long as none drops out."""
    return any(layout.suits_all_or_nothing(job, [query]) for query in queries_of(job).values())


def job_warnings(job: Job, listed: Sequence[dict[str, Any]]) -> list[str]:
    """Return a warning if unconfirmed or too few sites would hold this job up, or add noise."""
    if not job.sites and (advice := job.advice_for(len(listed))):
        return [f"The job needs {job.min_sites} sites, and the federation has 2{advice}."]
    names = unconfirmed_sites(listed, job)
    if names and job.vertical:
        return [
            f"Unconfirmed: {listing(names, 30)}. A vertical job waits until each party has "
            "confirmed the others, with `blindsum client trust DIR`."
        ]
    if names and job.shares_noise_among(len(job.sites or listed)):
        return [unconfirmed_text(names, extra_noise(job, len(job.sites or listed), len(names)))]
    return []


def trust_text(site: dict[str, Any]) -> str:
    """Return a site's entry in the peers column of `blindsum sites`."""
    if site["trusts_coordinator"]:
        return "trusts the coordinator"
    count = site["unconfirmed_peers"]
    if count is None:
        return "unknown"
    return f"{count:,} unconfirmed" if count else "confirmed"


def dataset_text(dataset: dict[str, Any], epsilon: float) -> str:
    """Return a dataset's entry in `blindsum sites`, which counts jobs of this epsilon."""
    text = f"{dataset['name']} ({dataset['unit']}"
    if dataset["epsilon_left"] is not None:
        text += f", epsilon {dataset['epsilon_left']:.4g} left"
    if dataset["jobs_left"] is not None:
        text += f": {jobs_text(dataset['jobs_left'], epsilon)}"
    return text + ")"


def federation_lines(listed: Sequence[dict[str, Any]]) -> list[str]:
    """Say what the unconfirmed sites would cost a job with default settings at all sites."""
    names, job = unconfirmed_sites(listed), default_job()
    if not (names and job.shares_noise_among(len(listed))):
        return []
    return [unconfirmed_text(names, extra_noise(job, len(listed), len(names)))]
