import numpy as np
import pytest
from support.runs import timing


@pytest.mark.parametrize("count", [3, 4, 50])
def test_statistics_agree_with_numpy(count):
    samples = np.random.default_rng(count).lognormal(size=count)
    found = timing(*samples)
    p25, p50, p75, p90, p99 = np.percentile(samples, [25, 50, 75, 90, 99])
    assert [
        found.median_ms,
        found.p50_ms,
        found.p90_ms,
        found.p99_ms,
        found.iqr_ms,
    ] == pytest.approx([p50, p50, p90, p99, p75 - p25], abs=2e-6)
    assert [found.min_ms, found.mean_ms, found.max_ms, found.samples] == pytest.approx(
        [samples.min(), samples.mean(), samples.max(), count], abs=1e-6
    )


def test_one_sample_has_no_spread_and_none_have_no_time():
    assert (timing(2).median_ms, timing(2).spread, timing().median_ms) == (2, None, None)
