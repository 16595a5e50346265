"""From the sums of histograms and of distances to a measure of skew, and advice."""

import itertools
import math

import numpy as np

from blindsum_common.algorithms.training.queries import DISTANCES
from blindsum_common.arrays import Floats
from blindsum_common.metrics.estimates import ValidationCount, Z, score_interval
from blindsum_common.results.summary import ColumnSummary, SkewAssessment
from blindsum_common.secagg.aggregate import Aggregate, NoisyTotal
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.histograms import Histograms, bin_edges
from blindsum_common.tabular.preprocessing import number_moments
from blindsum_common.tabular.statistics import noise_in_means
from blindsum_common.tasks.table import TableTask

# Skew counts once it is above this, and above twice its own uncertainty.
_NOTABLE = 0.05
# A count of missing values is shown if it is this many deviations of its noise.
_CLEAR = 3.0
# The strength of fedprox's proximal term that suits each kind of skew.
_LABEL_MU, _FEATURE_MU = 0.01, 0.1
_MOST_DRAWS, _MOST_VALUES = 200, 2 * 10**7


def assess(
    job: JobSettings, counts: NoisyTotal, sites: int, second: Aggregate, statistics: Floats | None
) -> SkewAssessment:
    """Measure skew from the histograms of so many sites and the sum of their distances."""
    layout, by_site = Histograms(job.task), job.privacy.unit == "site"
    distances = second[DISTANCES]
    sizes = np.array([size or 1 for total in second.totals for size in total.sizes])
    shares, doubt = layout.shares(counts.values), 0.0
    if job.privacy.per_example:  # Declared sizes have a floor, which overstates small sites.
        count, error = _count(layout, counts)
        count = max(count, error)
        sizes, doubt = sizes / sizes.mean() * count / sites, error / count
    alike = _if_alike(layout, shares, sizes, counts.noise, sampled=not by_site)
    skews = (distances.values / sizes.sum() - alike.mean(axis=0)).clip(0, 1)
    noises = np.hypot(alike.std(axis=0), np.hypot(distances.noise / sizes.sum(), doubt * skews))
    label, feature = (skews > np.maximum(_NOTABLE, 2 * noises)).tolist()
    has_label, has_features = layout.measured
    mu = _FEATURE_MU if feature else _LABEL_MU if label else None
    return SkewAssessment(
        label_skew=skews[0] if has_label else None,
        feature_skew=skews[1] if has_features else None,
        label_noise=noises[0],
        feature_noise=noises[1],
        recommended="fedprox" if label or feature else "fedavg",
        mu=mu,
        advice=advice(job, mu),
        columns={} if job.trains else _columns(job, layout, counts, statistics),
    )


def advice(job: JobSettings, mu: float | None) -> str:
    """Say which algorithm suits a job. `mu` suits the skew, and is None without a clear one."""
    training = job.training
    if not training.is_local:
        return "Keep fedsgd: it takes no local steps, so skew cannot make the sites drift apart."
    needs_local_steps = (
        training.keep_local or training.round_seconds or job.compression.method == "distill"
    )
    if job.privacy.per_example and not needs_local_steps:
        return (
            f"Use fedsgd in place of {training.algorithm}: under {job.privacy.unit} DP it needs "
            "less noise, and skew cannot make the sites drift apart."
        )
    if mu is None:
        return f"Keep {training.algorithm}: the sites do not clearly differ."
    change = f"Use fedprox with mu {mu:g}"
    if training.algorithm == "fedprox" and training.mu == mu:
        change = f"Keep fedprox with mu {mu:g}"
    if mu == _FEATURE_MU and training.participation < 1:
        change += ", and raise training.participation"
    return f"{change}: the sites' {'features' if mu == _FEATURE_MU else 'labels'} differ."


def _count(layout: Histograms, counts: NoisyTotal) -> tuple[float, float]:
    """The number of units, and its noise. Each histogram adds up to it, a short one better."""
    precisions = 1 / layout.sizes
    count = np.average(np.add.reduceat(counts.values, layout.starts), weights=precisions)
    return float(count), counts.noise / math.sqrt(precisions.sum())


def _if_alike(
    layout: Histograms, shares: Floats, sizes: Floats, noise: float, *, sampled: bool
) -> Floats:
    """Draws of what the distances would be if all sites had one distribution."""
    random, total, found = np.random.default_rng(0), sizes.sum(), []
    expected = np.outer(sizes, shares)
    for _ in range(min(_MOST_VALUES // expected.size + 2, _MOST_DRAWS)):
        # A multinomial's normal approximation: independent bins, less their share of the total.
        errors = np.sqrt(expected) * random.standard_normal(expected.shape) * sampled
        counts = expected + errors - layout.totals(errors) * shares
        pooled = layout.shares(counts.sum(axis=0) + random.normal(0, noise, len(shares)))
        found.append(layout.distances(counts, pooled).sum(axis=0) / total)
    return np.array(found)


def _columns(
    job: JobSettings, layout: Histograms, counts: NoisyTotal, statistics: Floats | None
) -> dict[str, ColumnSummary]:
    found, task = {}, job.task
    count, error = _count(layout, counts)
    sample = ValidationCount(max(count, counts.noise, 1e-9), error)
    for name, part in zip(layout.names, np.split(counts.values, layout.starts[1:]), strict=True):
        labels = [*map(str, range(len(part)))]
        if isinstance(task, TableTask):
            column = task.columns.get(name, task.outcome)
            labels = [*column.groups]
            if not labels:
                edges = bin_edges(column)
                labels = [f"{low:.6g} to {high:.6g}" for low, high in itertools.pairwise(edges)]
        intervals = [_share_interval(value, counts.noise, sample) for value in part.tolist()]
        kept = part.clip(1e-12)
        # Most columns lack nothing, so noise alone is not shown as missing values.
        kept[len(labels) :] *= part[len(labels) :] > _CLEAR * counts.noise
        shares = kept / kept.sum()
        ends = zip(shares.tolist(), intervals, strict=True)
        intervals = [(min(low, share), max(high, share)) for share, (low, high) in ends]
        found[name] = ColumnSummary(
            shares=dict(zip(labels, shares.tolist(), strict=False)),
            shares_interval=dict(zip(labels, intervals, strict=False)),
            missing=shares[len(labels) :].sum(),
            missing_interval=intervals[-1] if len(part) > len(labels) else None,
        )
    if isinstance(task, TableTask) and statistics is not None:
        total, noise = statistics[1:], float(statistics[0])
        for name, (mean, deviation) in number_moments(task, total, noise).items():
            column = task.described[name]
            if column.scale:  # A mean of logarithms would be taken for the column's own mean.
                continue
            low, high = column.bounds
            present = max(1 - found[name].missing, 1e-3)
            of_noise = noise_in_means(task, total, noise) / present
            of_noise *= math.hypot((high - low) / 2, mean - (high + low) / 2)
            margin = Z * math.hypot(of_noise, deviation / math.sqrt(sample.count * present))
            found[name].mean, found[name].deviation = mean, deviation
            found[name].mean_interval = max(mean - margin, low), min(mean + margin, high)
    return found


def _share_interval(count: float, noise: float, sample: ValidationCount) -> tuple[float, float]:
    def variance(true: float) -> float:
        of_noise = (noise**2 + (true * sample.noise) ** 2) / sample.count**2
        return of_noise + true * (1 - true) / sample.count

    share = min(max(count / sample.count, 0.0), 1.0)
    return score_interval(share if share > 1e-9 else 0.0, variance)
