"""Leave-one-out by Newton steps, against Fisher scoring in NumPy without each unit."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxreg
from jaxreg import Linear, Status, splits
from jaxreg.families import Binomial, Gamma, Gaussian, NegativeBinomial, Poisson
from jaxreg.fitting.result import get_estimate
from jaxreg.models.iterative import leave_one_out
from jaxreg.models.iterative.newton_steps import compute_newton_steps
from tests.families.registry import list_families
from tests.helpers import make_design

ROW_COUNT = 40
FAMILIES = [family for family in list_families() if family.has_link_scale]
LINKS = {
    "log": sm.families.links.Log(),
    "logit": sm.families.links.Logit(),
    "probit": sm.families.links.Probit(),
    "cloglog": sm.families.links.CLogLog(),
}
WITHOUT_EACH_ROW = 1 - np.eye(ROW_COUNT)


@pytest.fixture
def steps_at_any_size(monkeypatch):
    """Take Newton steps at `ROW_COUNT` rows, whose kernels other tests also compile."""
    monkeypatch.setattr(leave_one_out, "_MIN_UNITS", 0)


def make_awkward_data(family, seed, dispersion=0.02):
    """Return a heavy-tailed predictor, a rare category, responses with an outlier, and sizes."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.standard_t(3, ROW_COUNT), np.arange(ROW_COUNT) < rng.integers(3, 12)])
    sizes = rng.integers(1, 9, ROW_COUNT) * rng.choice([5, 50])
    mean = 0.1 * np.exp(np.clip(x @ [0.3, -0.3], -1, 1))
    mean[-1] *= rng.choice([1, 1.5])
    if isinstance(family, Binomial):
        return x, rng.binomial(sizes, mean), sizes
    mean *= rng.gamma(1 / dispersion, dispersion, ROW_COUNT)
    return x, (rng.poisson(mean * sizes) if family.size_name else mean), sizes


def fit_family(family, x, y, sizes, ridge=0, **arguments):
    arguments[family.size_name or "weights"] = sizes
    return jaxreg.fit(Linear(family=family, ridge=ridge), x, y, **arguments)


def estimate_dispersions(counts, mean, masks):
    """Bisect the negative binomial's score in the log of the dispersion, for each of `masks`."""
    log_dispersion = np.full((len(masks), 1), -6.0)
    for step in 4 * 0.5 ** np.arange(26):
        size = np.exp(-log_dispersion)
        scores = special.digamma(counts + size) - special.digamma(size) - np.log1p(mean / size)
        scores += (mean - counts) / (mean + size)
        log_dispersion -= step * np.sign((masks * scores).sum(axis=1, keepdims=True))
    return np.where(log_dispersion < -13.9, 0, np.exp(log_dispersion))


def refit_by_scoring(family, x, y, sizes, start, masks, penalty=0):
    """Return the parameters for each row of `masks`, which are the weights of the data's rows."""
    link = LINKS[family.link or family.link_names[0]]
    design = make_design(x)
    response = y / sizes if family.size_name else y
    params = np.tile(start, (len(masks), 1))
    dispersion = 0
    for index in range(30):
        predictor = params @ design.T
        mean = link.inverse(predictor)
        if isinstance(family, NegativeBinomial) and index % 5 == 0:
            dispersion = estimate_dispersions(y, mean * sizes, masks)
        variance = {Binomial: mean * (1 - mean), Gamma: mean**2, Gaussian: 1}.get(
            type(family), mean * (1 + dispersion * mean * sizes)
        )
        derivative = link.inverse_deriv(predictor)
        weights = masks * sizes * derivative / variance
        information = (design.T * (weights * derivative)[:, None]) @ design + np.eye(3) * penalty
        score = (weights * (response - mean)) @ design - params * penalty
        params += np.linalg.solve(information, score[..., None])[..., 0]
    return params


def count_standard_errors(fit, differences):
    """Return the largest error of any linear function of the parameters, in its standard errors."""
    whitened = np.linalg.solve(np.linalg.cholesky(fit.covariance("classical")), differences.T)
    return np.linalg.norm(whitened, axis=0)


def assert_accurate_steps(family, x, y, sizes):
    """Check the steps that pass the bound, and return how many do."""
    fit = fit_family(family, x, y, sizes)
    estimate = get_estimate(fit)
    changes, is_accurate = compute_newton_steps(estimate.solution, estimate.linearization)
    params = fit.params + (estimate.parameterization.to_params[1] @ changes)[0].T
    expected = refit_by_scoring(family, x, y, sizes, fit.params, WITHOUT_EACH_ROW[is_accurate[0]])
    assert (count_standard_errors(fit, params[is_accurate[0]] - expected) < 1e-3).all()
    return is_accurate.sum()


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_steps_that_pass_the_bound_equal_refits(family):
    accepted_counts = []

    @settings(max_examples=8)
    @given(st.integers(0, 2**32 - 1))
    def check_seed(seed):
        accepted_counts.append(assert_accurate_steps(family, *make_awkward_data(family, seed)))

    check_seed()
    assert 5 < sum(accepted_counts) < ROW_COUNT * len(accepted_counts)


def test_steps_hold_a_dispersion_at_zero_only_where_a_refit_does():
    family = NegativeBinomial()
    samples = [make_awkward_data(family, seed, dispersion=1e-9) for seed in range(8)]
    samples = [sample for sample in samples if fit_family(family, *sample)["dispersion"] == 0]
    assert sum(assert_accurate_steps(family, *sample) for sample in samples) > 20


@pytest.mark.parametrize("saturated_count", [1, 12])
def test_steps_keep_the_probabilities_that_are_at_one(steps_at_any_size, rng, saturated_count):
    """With 12 rows at 1, which differ in a predictor, their constraints are linearly dependent."""
    family = Binomial("log")
    is_saturated = np.arange(ROW_COUNT) < saturated_count
    x = np.column_stack([rng.uniform(size=ROW_COUNT), is_saturated])
    trials = np.full(ROW_COUNT, 50)
    y = np.where(is_saturated, trials, rng.binomial(trials, 0.4))
    fit = fit_family(family, x, y, trials)
    assert_array_equal(fit.fitted > 50 - 1e-5, is_saturated)
    validation = jaxreg.loo(fit)
    assert validation.record.context.fits.needs_refit.mean() < 0.5

    refits = jaxreg.cross_validate(fit, splits.LeavePOut(1))
    assert_array_equal(validation.status, refits.status)
    errors = (validation.params - refits.params)[refits.status == 0]
    assert count_standard_errors(fit, errors).max() < 1e-3


@pytest.mark.parametrize(("ridge", "group_size"), [(0, 1), (30, 2)])
def test_loo_equals_refitting(steps_at_any_size, ridge, group_size):
    x, y, sizes = make_awkward_data(Poisson(), 1)
    units = np.arange(ROW_COUNT) // group_size
    fit = fit_family(Poisson(), x, y, sizes, ridge, groups=units if group_size > 1 else None)
    validation = jaxreg.loo(fit)
    assert 0 < validation.record.context.fits.needs_refit.mean() < 0.5

    masks = units != np.unique(units)[:, None]
    penalty = ridge * np.array([0, *x.var(axis=0)])
    expected = refit_by_scoring(Poisson(), x, y, sizes, fit.params, masks, penalty)
    assert count_standard_errors(fit, validation.params - expected).max() < 1e-3
    predictor = (make_design(x) * expected[units]).sum(axis=1)
    assert_allclose(validation.predictions, sizes * np.exp(predictor), rtol=1e-4)
    bias = (len(masks) - 1) * (expected.mean(axis=0) - fit.params)
    assert count_standard_errors(fit, validation.bias - bias) < 1e-3


def test_each_data_set_of_a_stack_gets_the_status_of_its_refits(steps_at_any_size):
    x, y, sizes = make_awkward_data(Poisson(), 1)
    x[:, 1] = np.arange(ROW_COUNT) < 3
    stack = np.tile(y.astype(float), (4, 1))
    stack[0, :3] = 0, 5, 0
    stack[1, :3] = np.nan, np.nan, 5
    stack[2, :3] = 4, 5, 6
    stack[3] = np.nan
    model = Linear(family=Poisson())
    fits = jaxreg.fit_many(model, x[None], stack, exposure=sizes, missing="drop")
    validation = jaxreg.loo(fits)

    expected_status = np.zeros(stack.shape)
    expected_status[0, 1] = Status.RAN_AWAY
    expected_status[1, 2] = Status.RANK_DEFICIENT
    expected_status[3] = Status.RANK_DEFICIENT
    assert_array_equal(validation.status, expected_status)
    for index, responses in enumerate(stack[:3]):
        succeeds = expected_status[index] == 0
        masks = WITHOUT_EACH_ROW[succeeds] * ~np.isnan(responses)
        responses = np.nan_to_num(responses)
        expected = refit_by_scoring(Poisson(), x, responses, sizes, fits.params[index], masks)
        errors = validation.params[index, succeeds] - expected
        assert count_standard_errors(fits[index], errors).max() < 1e-3


def test_cooks_distance_under_a_log_link_sums_the_changes_in_the_fitted_values(steps_at_any_size):
    family = Gaussian("log")
    x, y, weights = make_awkward_data(family, 1)
    fit = fit_family(family, x, y, weights)
    params = refit_by_scoring(family, x, y, weights, fit.params, WITHOUT_EACH_ROW)
    displacement = (np.exp(params @ make_design(x).T) - fit.fitted) ** 2 @ weights
    variance = weights @ fit.residuals**2 / (ROW_COUNT - 3)
    distances = np.sqrt(3 * jaxreg.loo(fit).cooks_distance)
    assert_allclose(distances, np.sqrt(displacement / variance), atol=1e-3)


def test_few_of_many_rows_are_refitted(rng):
    x = np.column_stack([rng.normal(size=4000), np.arange(4000) < 20])
    fit = jaxreg.fit(Linear(family=Poisson()), x, rng.poisson(np.exp(1 + 0.3 * x[:, 0])))
    estimate = get_estimate(fit)
    assert compute_newton_steps(estimate.solution, estimate.linearization).is_accurate[0, 20:].all()
