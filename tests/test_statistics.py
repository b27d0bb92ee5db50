"""Hand-worked cases."""

import numpy as np
import pytest
from scipy import stats

from sb3_dqv.study.reporting import statistics


def test_interquartile_mean():
    assert statistics.interquartile_mean([100, 1, 2, 3, 4, 5, 6, -50]) == 3.5
    assert statistics.interquartile_mean([1, 2, 9]) == 4


def test_bootstrap_interval():
    # The resamples of two seeds have means 0, 1 and 2, with probabilities 1/4, 1/2 and 1/4.
    assert statistics.bootstrap_interval([0, 2]) == (0, 2)
    # Strata keep their sizes, so two constant games leave no uncertainty.
    assert statistics.bootstrap_interval([0, 0], [1, 1]) == (0.5, 0.5)
    assert np.isnan(statistics.bootstrap_interval([3])).all()


def test_mann_whitney():
    # Of the 20 ways to split six ranks in two, 1 gives U = 0 and 1 more gives U = 1; both tails count.
    assert statistics.mann_whitney([1, 2, 3], [4, 5, 6, np.nan]) == pytest.approx((0, 2 / 20))
    assert statistics.mann_whitney([3, 5, 6], [1, 2, 4]) == pytest.approx((8, 4 / 20))
    assert statistics.mann_whitney([500, 500], [500, 500]) == (2, 1)


def test_mann_whitney_is_exact_with_ties():
    assert statistics.mann_whitney([1, 1, 1], [2, 2, 2]) == pytest.approx((0, 2 / 20))
    # Fisher's exact test is the same thing for two values.
    assert statistics.mann_whitney([0] * 15, [0] * 11 + [1] * 4)[1] == pytest.approx(stats.fisher_exact([[15, 0], [11, 4]])[1])
    first, second = np.random.default_rng(0).normal(size=(2, 12))
    assert statistics.mann_whitney(first, second[:7])[1] == pytest.approx(
        stats.mannwhitneyu(first, second[:7], method="exact")[1]
    )


def test_holm():
    assert statistics.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert statistics.holm([0.6, 0.7]).tolist() == [1, 1]


def test_poster_band():
    low, high = statistics.poster_band(np.array([[1, 5], [3, np.nan], [10, 7], [20, 9], [4, np.nan]]))
    assert (low.tolist(), high.tolist()) == ([2, 6], [15, 8])


def test_with_one_seed_each_the_interval_of_improvement_is_wilsons():
    wilson = stats.binomtest(3, 4).proportion_ci(method="wilsoncc")
    found = statistics.probability_of_improvement(*[([1], [0])] * 3, ([0], [1]))
    assert found == pytest.approx((0.75, wilson.low, wilson.high))


@pytest.mark.parametrize(("n_seeds", "shift"), [(3, 0), (3, 2), (10, 1)])
def test_the_interval_of_improvement_covers_the_truth(n_seeds, shift):
    rng, truth = np.random.default_rng(0), stats.norm.cdf(shift / 2**0.5)
    found = [statistics.probability_of_improvement(rng.normal([[shift], [0]], 1, (2, n_seeds))) for _ in range(500)]
    assert np.mean([low <= truth <= high for _, low, high in found]) >= 0.93
    assert np.mean([high - low for _, low, high in found]) < 1.6 / n_seeds**0.5
