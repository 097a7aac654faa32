import math

import numpy as np
import pytest
import scipy.stats

from jaxprof.results import stats


def noise(count, seed=0):
    return list(np.random.default_rng(seed).normal(size=count))


def test_the_difference_of_trimmed_means_has_the_interval_of_yuens_test():
    before, after = noise(12), noise(21, seed=1)
    found = stats.trimmed_mean(after) - stats.trimmed_mean(before)
    expected = scipy.stats.ttest_ind(after, before, trim=0.2, equal_var=False)
    assert found.dof == pytest.approx(expected.df)
    assert (found.value - found.half_width(), found.value + found.half_width()) == pytest.approx(
        tuple(expected.confidence_interval()), abs=1e-3
    )


@pytest.mark.parametrize(
    "error_of", [stats.median_error_by_ranks, stats.median_error_by_iqr, stats.median_error_by_mad]
)
def test_each_error_of_a_median_is_near_the_true_one_for_normal_noise(error_of):
    count = 400
    errors = [error_of(sorted(noise(count, seed))) for seed in range(50)]
    assert np.mean(errors) == pytest.approx(math.sqrt(math.pi / 2 / count), rel=0.1)


@pytest.mark.parametrize("dof", [4, 5, 10, 100])
def test_the_rough_t_is_near_the_exact_one(dof):
    assert stats.rough_t_quantile(dof) == pytest.approx(stats.t_quantile(dof), abs=0.02)


def test_a_ratio_without_noise_has_only_its_margin_and_ignores_a_disturbed_pair():
    pairs = [(2.0, 1.0)] * 4 + [(50.0, 1.0)]
    assert stats.paired_ratio(pairs, margin=0.25) == pytest.approx((2, 1.6, 2.5))


def test_items_are_trimmed_and_chosen_by_their_key():
    words = ["three", "a", "four", "to"]
    assert stats.trim(words, 1, key=len) == ["to", "four"]
    assert stats.median_item(words, key=len) == "four"


def test_the_binomial_tail_includes_its_bound():
    assert stats.binomial_tail(2, 3, 0.5) == pytest.approx(0.5)
