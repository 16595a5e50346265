"""What a job's summary says of the sites that added the whole noise, or trusted strangers."""

import math

from blindsum_common.results.summary import NoiseSharing
from blindsum_common.secagg import layout
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_server.aggregation.cohort import Cohort


def with_aggregate(
    before: NoiseSharing | None, aggregate: Aggregate, cohort: Cohort
) -> NoiseSharing | None:
    """The record of a job's sums so far, brought up to date with one more."""
    job = cohort.study.job
    noised = [total for total in aggregate.totals if total.plan.noise_shares]
    if paired := {site for it in noised if len(it.plan.roster) == 2 for site in it.survivors}:
        before = before or NoiseSharing()
        before = before.model_copy(update={"paired": sorted(paired.union(before.paired))})
    totals = [total for total in noised if job.shares_noise_among(len(total.plan.roster))]
    if not totals:
        return before
    before = before or NoiseSharing()
    unconfirmed, variance, least_variance = set(), 0.0, 0.0
    for total in totals:
        whole = set(total.survivors).intersection(total.plan.unconfirmed)
        roster, sites = len(total.plan.roster), len(total.survivors)
        form = total.plan.all_or_nothing
        variance += layout.noise_factor(job, roster, sites, len(whole), all_or_nothing=form) ** 2
        least_variance += layout.noise_factor(job, roster, sites, 0, all_or_nothing=form) ** 2
        unconfirmed |= whole
    trusting = {site for site in aggregate.survivors if cohort.sites[site].confirmed.everyone}
    extra_noise = round(math.sqrt(variance / least_variance), 3)
    return NoiseSharing(
        unconfirmed=sorted(unconfirmed.union(before.unconfirmed)),
        trusting=sorted(trusting.union(before.trusting)),
        extra_noise=max(extra_noise, before.extra_noise),
        paired=before.paired,
    )
