"""The statistics of a report. A sample is always one number per seed."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

N_RESAMPLES = 5000
Z_95 = 1.959964
MAX_EXACT = 60  # seeds of both arms, up to which a p-value is exact


def interquartile_mean(scores: ArrayLike) -> float:
    """The mean of the scores without the lowest and the highest quarter (rounded down)."""
    return float(stats.trim_mean(scores, 0.25))


def bootstrap_interval(*strata: ArrayLike) -> tuple[float, float]:
    """
    The 95% percentile interval of the interquartile mean. NaN unless every stratum has two scores.

    :param strata: One sample per environment. Each is resampled on its own, and they are then pooled.
    """
    if min(np.size(sample) for sample in strata) < 2:
        return np.nan, np.nan
    rng = np.random.default_rng(0)
    resamples = np.hstack([rng.choice(np.asarray(sample), (N_RESAMPLES, np.size(sample))) for sample in strata])
    low, high = np.percentile(stats.trim_mean(resamples, 0.25, axis=1), [2.5, 97.5])
    return float(low), float(high)


def mann_whitney(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """U of the first sample, and the two-sided p-value. NaNs are left out."""
    first, second = (np.asarray(sample, dtype=float) for sample in (first, second))
    first, second = first[~np.isnan(first)], second[~np.isnan(second)]
    if not (len(first) and len(second)):
        return np.nan, np.nan
    if np.ptp(np.concatenate([first, second])) == 0:  # all tied: the approximation would divide by zero
        return len(first) * len(second) / 2, 1.0
    result = stats.mannwhitneyu(first, second, alternative="two-sided", method="asymptotic")
    is_small = len(first) + len(second) <= MAX_EXACT
    return float(result.statistic), _exact_p(first, second) if is_small else float(result.pvalue)


def _exact_p(first: np.ndarray, second: np.ndarray) -> float:
    """Among all ways to deal out the ranks, the share whose sum is as far from the middle. SciPy's assumes no ties."""
    n, ranks = len(first), np.rint(2 * stats.rankdata(np.concatenate([first, second]))).astype(int)
    ways = np.zeros((n + 1, ranks.sum() + 1))  # by the number of ranks taken, and their sum
    ways[0, 0] = 1
    for rank in ranks:
        ways[1:, rank:] += ways[:-1, :-rank].copy()
    distances = np.abs(np.arange(ways.shape[1]) - n * (len(ranks) + 1))
    return float(ways[n, distances >= distances[ranks[:n].sum()]].sum() / ways[n].sum())


def probability_of_improvement(*pairs: tuple[ArrayLike, ArrayLike]) -> tuple[float, float, float]:
    """
    The chance that a seed of the first sample beats one of the second, with a tie as half, and its 95% interval.

    The interval holds each chance that a z-test would not reject, with Hanley and McNeil's variance at that chance. Unlike a
    bootstrap's, it does not shrink to a point when a few seeds happen not to overlap.

    :param pairs: Two samples for each environment. The chance is the mean over them.
    """
    signs = [np.sign(np.subtract.outer(np.asarray(first), np.asarray(second))) for first, second in pairs]
    estimate, (m, n) = float(np.mean([(1 + each.mean()) / 2 for each in signs])), np.array([each.shape for each in signs]).T
    correction = 0.5 / (len(pairs) * (m * n).min())  # for continuity

    def excess(p: float) -> float:
        variances = p * (1 - p) * (1 + ((m + n) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / (m * n)
        return max(abs(estimate - p) - correction, 0) ** 2 - Z_95**2 * variances.sum() / len(pairs) ** 2

    inside = float(np.clip(estimate, 1e-9, 1 - 1e-9))
    low, high = (end if excess(end) <= 0 else optimize.brentq(excess, inside, end) for end in (0.0, 1.0))
    return estimate, low, high


def holm(p_values: ArrayLike) -> np.ndarray:
    """Holm's step-down adjustment of a family of p-values, in their given order."""
    raw = np.asarray(p_values, dtype=float)
    order = np.argsort(raw)
    adjusted = np.empty_like(raw)
    adjusted[order] = np.minimum(np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1)), 1)
    return adjusted


def poster_band(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    For each column, the means of the two lowest and of the two highest seeds. NaNs are left out.

    :param samples: Shape (seeds, points)
    """
    return np.nanmean(np.sort(samples, axis=0)[:2], axis=0), -np.nanmean(np.sort(-samples, axis=0)[:2], axis=0)
