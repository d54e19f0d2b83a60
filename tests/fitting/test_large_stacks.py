"""A large stack, which defers its factorisation, gives the results of a small one."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import jaxreg
from jaxreg import Linear, Polynomial
from jaxreg.engine import host_blocks
from jaxreg.families import Poisson
from jaxreg.models.iterative import stacks as iterative_stacks
from jaxreg.models.least_squares import stacks as linear_stacks

N = 20


def make_awkward_stack(is_count):
    """Return data sets that are ordinary, exact, constant in x, far from 0, missing or uneven."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0.1, 3, (8, N))
    y = 3 * np.exp(-x) + rng.normal(0, 0.1, x.shape)
    y[1] = 1 + x[1]
    y[7] += rng.normal(0, 0.1, N) * x[7] ** 2
    y[2] = 3 * np.exp(-x[2])
    x[3] = 1
    if is_count:
        y = rng.poisson(np.abs(5 * y)).astype(float)
        y[1] = 0
    x[4] += 1e9
    y[5, ::3] = np.nan
    y[6] = np.nan
    return x, y


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Linear(), {"sigma": 0.1}),
        (Polynomial(2), {}),
        (Linear(family=Poisson()), {}),
        (jaxreg.curves.exponential_decay(), {}),
    ],
    ids=repr,
)
@pytest.mark.extended
def test_deferred_results_equal_immediate_ones(monkeypatch, model, options):
    x, y = make_awkward_stack(is_count=model.family == Poisson())
    expected = jaxreg.fit_many(model, x, y, missing="drop", **options)
    for module in (iterative_stacks, linear_stacks):
        monkeypatch.setattr(module, "MIN_DEFERRED_DATASETS", 2)
    monkeypatch.setattr(linear_stacks, "MIN_DEVICE_VALUES", 0)
    actual = pickle.loads(pickle.dumps(jaxreg.fit_many(model, x, y, missing="drop", **options)))
    assert actual.record.linearization.summary.unit_covariance is not None
    assert_array_equal(actual.status, expected.status)
    assert_array_equal(actual.covariance_kind, expected.covariance_kind)
    assert_allclose(actual.interval(), expected.interval(), rtol=1e-8)
    assert (actual.status[[3, 6]] != 0).all() and actual.status[0] == 0
    for name in ("params", "stderr", "df_residual", "log_likelihood", "residuals"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9, err_msg=name)
    assert_allclose(
        actual.interval(covariance="hc1"), expected.interval(covariance="hc1"), rtol=1e-9
    )
    assert_array_equal(actual[5].params, actual.params[5])


@pytest.mark.parametrize("layout", ["distinct", "shared", "weighted", "missing"])
def test_blocks_of_a_stack_match_single_fits(monkeypatch, layout):
    monkeypatch.setattr(host_blocks, "BLOCK_VALUES", 2**15)
    rng = np.random.default_rng(1)
    count, n = 1001, 60
    x = rng.normal(size=(count if layout in ("distinct", "missing") else 1, n, 2))
    noise = rng.normal(size=(count, n))
    noise[::3] = lfilter([1], [1, -0.6], noise[::3])
    noise[1::3] = lfilter([1], [1, -0.3, -0.4], noise[1::3])
    noise[::2] *= np.broadcast_to(np.exp(x[..., 0] / 2), noise.shape)[::2]
    y = 1e3 + x.sum(axis=-1) + noise
    weights = rng.uniform(0.5, 2, y.shape) if layout == "weighted" else None
    if layout == "missing":
        y[np.arange(count), rng.integers(n, size=count)] = np.nan
    fits = jaxreg.fit_many(Linear(), x, y, weights=weights, missing="drop")
    assert set(fits.covariance_kind) == {"classical", "hc3", "hac"}
    intervals = fits.interval()
    for index in range(0, count, 50):
        row_weights = None if weights is None else weights[index]
        single = jaxreg.fit(
            Linear(), x[index % len(x)], y[index], weights=row_weights, missing="drop"
        )
        assert fits.covariance_kind[index] == single.covariance_kind
        assert_allclose(fits.stderr[index], single.stderr, rtol=1e-9)
        assert_allclose(intervals[index], single.interval(), rtol=1e-9, atol=1e-9)
