"""Requirements on every registered scheme, and validation in the scheme registry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.engine.random import resolve_seed
from jaxreg.engine.replicates import draw_replicate_table
from jaxreg.families import Family
from jaxreg.families.perturbation import Perturbation
from jaxreg.resampling import schemes
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes import get_scheme, get_scheme_names, register_scheme
from tests.helpers import make_design, make_regression_data

X, Y = make_regression_data()
DESIGN = make_design(X)
FITTED = DESIGN @ np.linalg.lstsq(DESIGN, Y)[0]
RESAMPLE_COUNT = 4000


@pytest.fixture(params=get_scheme_names())
def scheme(request):
    return get_scheme(request.param)


@pytest.fixture
def unit_indices(scheme):
    return np.arange(len(Y)) % (len(Y) if scheme.accepts_ungrouped else 13)


@pytest.fixture
def fit(scheme, unit_indices):
    return jaxreg.fit(
        jaxreg.Linear(), X, Y, groups=None if scheme.accepts_ungrouped else unit_indices
    )


def draw_replicates(sampler, unit_indices, seed):
    key = resolve_seed(seed)[1]
    return draw_replicate_table(sampler, key, (1, RESAMPLE_COUNT), len(set(unit_indices)))[
        0
    ].astype(float)


def fit_replicates(row_values, noise_scale):
    """Solve the normal equations for row weights, or for multipliers of `noise_scale`."""
    if noise_scale is not None:
        return np.linalg.lstsq(DESIGN, (FITTED + noise_scale * row_values).T)[0].T
    weighted = DESIGN.T * row_values[:, None]
    return np.linalg.solve(weighted @ DESIGN, weighted @ Y[:, None])[..., 0]


def test_replicates_are_unbiased_and_refits_match_independent_fits(scheme, fit, unit_indices):
    plan = scheme.make_plan(fit.record, SchemeOptions())
    if not plan.problem.is_padded:
        pytest.skip("The scheme's replicates are in rotated coordinates, not one value per row.")
    replicates = draw_replicates(plan.sampler, unit_indices, seed=3)
    expected_mean = 1 if scheme.reweights_rows else 0
    max_error = 5 * replicates.std() / np.sqrt(RESAMPLE_COUNT)
    assert_allclose(replicates.mean(axis=0), expected_mean, atol=max_error)
    boot = jaxreg.bootstrap(fit, RESAMPLE_COUNT, scheme=scheme.name, seed=3)
    assert_allclose(boot.draws, fit_replicates(replicates[:, unit_indices], plan.noise_scale))


def test_sd_over_sampled_datasets_matches_bootstrap_stderr(scheme, fit, unit_indices):
    sampler, noise_scale = scheme.make_dataset_sampler(fit.record, SchemeOptions())
    assert (noise_scale is None) == scheme.reweights_rows
    replicates = draw_replicates(sampler, unit_indices, seed=4)
    if scheme.reweights_rows:
        replicates = (replicates[..., None] == np.arange(replicates.shape[1])).sum(axis=1)
    expected = fit_replicates(replicates[:, unit_indices], noise_scale).std(axis=0)
    boot = jaxreg.bootstrap(fit, RESAMPLE_COUNT, scheme=scheme.name, seed=3)
    # The Monte Carlo error is 1.6%, and Dirichlet weights vary about p/n = 7.5% less than counts.
    assert_allclose(boot.stderr, expected, rtol=0.15)


def test_family_accepts_only_reweighting_unless_it_lists_more():
    assert Family.perturbations == {Perturbation.WEIGHTS}


def test_registered_scheme_runs_and_its_file_loads_without_registration(tmp_path):
    class Renamed(schemes.Wild):
        name = "renamed"

    linear_fit = jaxreg.fit(jaxreg.Linear(), X, Y)
    register_scheme(Renamed())
    try:
        register_scheme(Renamed())
        jaxreg.save(
            jaxreg.bootstrap(linear_fit, 199, scheme="renamed", seed=0), tmp_path / "boot.npz"
        )
    finally:
        schemes.unregister_scheme("renamed")
    loaded = jaxreg.load(tmp_path / "boot.npz")
    assert loaded.scheme == "renamed"
    assert_allclose(
        loaded.interval(), jaxreg.bootstrap(linear_fit, 199, scheme="wild", seed=0).interval()
    )
    with pytest.raises(ValueError, match="renamed"):
        jaxreg.load(tmp_path / "boot.npz", fit=linear_fit)


def test_invalid_scheme_is_rejected():
    class Unnamed(schemes.Pairs):
        pass

    class Incomplete(schemes.WeightScheme):
        name = "incomplete"

    with pytest.raises(ValueError, match="'pairs' is in use"):
        register_scheme(Unnamed())
    with pytest.raises(TypeError, match="instance"):
        register_scheme(Unnamed)
    with pytest.raises(TypeError, match="make_plan"):
        Incomplete()
