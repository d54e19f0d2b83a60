"""Metrics against scikit-learn, NumPy and their definitions."""

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import metrics as sklearn_metrics

from jaxreg import metrics

REFERENCE_METRICS = {
    metrics.r2: sklearn_metrics.r2_score,
    metrics.mae: sklearn_metrics.mean_absolute_error,
    metrics.rmse: sklearn_metrics.root_mean_squared_error,
    metrics.median_error: sklearn_metrics.median_absolute_error,
}


@given(st.integers(0, 2**32 - 1), st.integers(3, 30), st.booleans())
def test_scores_match_sklearn_over_batch_axes(seed, n, weighted):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=n)
    predicted = rng.normal(size=(2, 3, n))
    weights = rng.integers(1, 4, n) if weighted else None
    for metric, reference in REFERENCE_METRICS.items():
        expected = [
            [reference(y, row, sample_weight=weights) for row in rows] for rows in predicted
        ]
        assert_allclose(metric(y, predicted, weights=weights), expected, rtol=1e-10)
    assert_allclose(
        metrics.max_error(y, predicted)[1, 2], sklearn_metrics.max_error(y, predicted[1, 2])
    )
    assert_allclose(
        metrics.bias(y, predicted, weights=weights),
        np.average(predicted - y, -1, weights),
        atol=1e-14,
    )
    repeated = np.repeat(np.abs(y - predicted), 1 if weights is None else weights, axis=-1)
    for percent in (0, 25, 90, 100):
        expected = np.percentile(repeated, percent, axis=-1, method="averaged_inverted_cdf")
        assert_allclose(metrics.percentile_error(y, predicted, percent, weights=weights), expected)


@pytest.mark.parametrize("score", [*REFERENCE_METRICS, metrics.max_error, metrics.bias])
def test_nan_is_ignored_only_at_weight_zero(score):
    y = np.array([1, 2, 4, 7.0])
    predicted = np.array([2, 2, 6, np.nan])
    assert_allclose(score(y, predicted, weights=[1, 1, 1, 0]), score(y[:3], predicted[:3]))
    assert np.isnan(score(y, predicted))


def test_residual_sd_counts_only_the_rows_with_weight():
    sd = metrics.residual_sd([1, 2, 4, 7, 50], [0, 0, 0, 0, 0], 2, weights=[5, 5, 5, 5, 0])
    assert_allclose(sd, np.sqrt(70 / 2))


def test_probabilistic_scores_match_their_definitions(rng):
    y, mean = rng.normal(size=(2, 5))
    sd, weights = rng.uniform(0.5, 2, (2, 5))
    normal = scipy.stats.norm(mean, sd)
    assert_allclose(metrics.pit(y, mean, sd), normal.cdf(y))
    assert_allclose(
        metrics.log_score(y, mean, sd, weights=weights), np.average(normal.logpdf(y), 0, weights)
    )
    integral = scipy.integrate.quad_vec(
        lambda t: normal.cdf(y - t) ** 2 + normal.sf(y + t) ** 2, 0, 40
    )[0]
    assert_allclose(metrics.crps(y, mean, sd), integral.mean())
    limits = np.array([[[0, 1], [0, 3], [2, 4]], [[5, 6], [1, 1], [0, 9]]])
    assert_allclose(metrics.coverage([1, 1, 1], limits, weights=[1, 1, 2]), [0.5, 0.75])
    assert_allclose(metrics.interval_width(limits), [2, 10 / 3])


def test_column_vector_is_flattened_and_misaligned_inputs_raise():
    y = np.array([1.0, 2, 4])
    assert metrics.mae(y[:, None], y) == 0
    with pytest.raises(ValueError, match="different pandas indexes"):
        metrics.mae(pd.Series(y), pd.Series(y)[::-1])
    with pytest.raises(ValueError, match="one length"):
        metrics.mae(y[:, None], np.ones((2, 3)))
