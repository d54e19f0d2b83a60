"""Posteriors against theory, quadrature and posteriordb."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxreg
from benchmarks import bayes_accuracy
from jaxreg import Linear, Status
from jaxreg.engine import compiled
from jaxreg.families import Binomial, Huber, Poisson, Quantile, StudentT
from tests.helpers import make_design, make_regression_data

X, Y = make_regression_data(d=1)
LINE_FIT = jaxreg.fit(Linear(), X, Y, covariance="classical")
RADIAL_BASIS = jaxreg.RadialBasis(0.3, ridge=1)
DECAY = jaxreg.Curve(lambda x, a, b: a * jnp.exp(-b * x), [1, 1], bounds={"b": (0, None)})


def assert_moments(post, names, mean, sd, reference_error=0.0):
    """Check `mean` to 4 Monte Carlo errors, including `reference_error`, and `sd` to 5%."""
    table = post.summary().loc[list(names)]
    errors = np.hypot(table["sd"] / np.sqrt(table["ess_bulk"]), reference_error)
    assert (np.abs(table["mean"] - mean) < 4 * errors).all(), table
    assert_allclose(table["sd"], sd, rtol=0.05)


def compute_quadrature_moments(post, names, compute_log_density, point_count=61, lower=-np.inf):
    """Return the means and sds of a density, using the draws only to set the grid's range."""
    draws = np.array([post[name] for name in names])
    mean = draws.mean(axis=1)
    sd = draws.std(axis=1)
    edges = np.linspace(np.maximum(mean - 8 * sd, lower), mean + 10 * sd, point_count + 1)
    grid = np.array(np.meshgrid(*((edges[1:] + edges[:-1]) / 2).T)).reshape(len(names), -1)
    weights = special.softmax(compute_log_density(*grid[..., None]))
    return grid @ weights, np.sqrt((grid - (grid @ weights)[:, None]) ** 2 @ weights)


def test_a_line_with_known_noise_has_its_conjugate_posterior():
    priors = {"intercept": dist.Normal(0, 0.3), "x": dist.Normal(2, 0.2)}
    post = jaxreg.posterior(
        jaxreg.fit(Linear(), X, Y, sigma=1.5), priors=priors, draws=4000, seed=0
    )
    covariance = np.linalg.inv(
        make_design(X).T @ make_design(X) / 1.5**2 + np.diag([0.3**-2, 0.2**-2])
    )
    mean = covariance @ (make_design(X).T @ Y / 1.5**2 + [0, 2 / 0.2**2])
    assert_moments(post, post.names, mean, np.sqrt(np.diag(covariance)))
    assert_allclose(post.map_estimate(), mean, rtol=1e-6)
    assert "Normal(2, 0.2)" in str(post) and "noticeably moves" in " ".join(str(post).split())


def test_flat_priors_give_students_t_and_the_fit_as_the_mode():
    post = jaxreg.posterior(LINE_FIT, priors="flat", draws=4000, seed=0)
    # A flat prior on the noise sd takes one more degree of freedom.
    assert_moments(post, LINE_FIT.names, LINE_FIT.params, LINE_FIT.stderr * np.sqrt(38 / 35))
    assert_allclose(post.map_estimate(), LINE_FIT.params, rtol=1e-6)
    actual = post.predict([0, 3])
    analytic = LINE_FIT.predict([0, 3])
    half_width = stats.t.ppf(0.975, 37) * np.sqrt(38 / 37) * analytic.observed_sd
    assert_allclose(np.diff(actual.prediction_band())[:, 0] / 2, half_width, rtol=0.04)
    assert_allclose(actual.observed_sd, analytic.observed_sd * np.sqrt(38 / 35), rtol=0.02)


def test_known_noise_and_flat_priors_match_the_parametric_bootstrap():
    fit = jaxreg.fit(Linear(), X, Y, sigma=np.linspace(0.5, 2, 40))
    post = jaxreg.posterior(fit, priors="flat", draws=4000, seed=0)
    boot = jaxreg.bootstrap(fit, seed=0)
    assert_moments(post, fit.names, boot.draws.mean(axis=0), boot.stderr, boot.stderr / 100)
    assert "bayes agrees with bootstrap" in str(jaxreg.compare(bootstrap=boot, bayes=post))


def build_posteriordb_case(name, data):
    if name == "earnings-logearn_height":
        return jaxreg.fit(Linear(), data["height"], np.log(data["earn"])), "flat"
    if name == "kidiq-kidscore_momiq":
        priors = {"intercept": "flat", "x": "flat", "noise_sd": dist.HalfCauchy(2.5)}
        return jaxreg.fit(Linear(), data["mom_iq"], data["kid_score"]), priors
    if name == "kilpisjarvi_mod-kilpisjarvi":
        priors = {"intercept": dist.Normal(data["pmualpha"], data["psalpha"]), "noise_sd": "flat"}
        priors["x"] = dist.Normal(data["pmubeta"], data["psbeta"])
        return jaxreg.fit(Linear(), data["x"], data["y"]), priors
    if name == "sblri-blr":
        priors = {f"x{j}": dist.Normal(0, 10) for j in range(5)} | {"noise_sd": dist.HalfNormal(10)}
        return jaxreg.fit(Linear(intercept=False), data["X"], data["y"]), priors
    # This model's half-normal prior is on the noise's variance.
    sd_prior = dist.TransformedDistribution(dist.HalfNormal(1), dist.transforms.PowerTransform(0.5))
    priors = {
        "length_scale": dist.Gamma(25, 4),
        "amplitude": dist.HalfNormal(2),
        "noise_sd": sd_prior,
    }
    return jaxreg.fit(jaxreg.GP(mean="zero"), data["x"], data["y"]), priors


@pytest.mark.extended
@pytest.mark.parametrize(
    "name",
    [
        "earnings-logearn_height",
        "kidiq-kidscore_momiq",
        "kilpisjarvi_mod-kilpisjarvi",
        "sblri-blr",
        "gp_pois_regr-gp_regr",
    ],
)
def test_moments_match_posteriordb(reference, name):
    case = reference(f"posteriordb/{name}.json")
    fit, priors = build_posteriordb_case(name, case["data"])
    post = jaxreg.posterior(fit, priors=priors, draws=4000, seed=0)
    if name.startswith("gp"):
        post = post.derive(lambda p: [p["length_scale"], p["amplitude"], p["noise_sd"] ** 2])
    rows = [case["reference"][parameter] for parameter in case["parameter_names"]]
    expected = (np.array([row[key] for row in rows]) for key in ("mean", "sd", "mcse_mean"))
    assert_moments(post, post.summary().index, *expected)


def test_a_bounded_curve_matches_quadrature_and_its_mode_has_no_jacobian(rng):
    x = np.linspace(0, 4, 12)
    y = 2 * np.exp(-0.05 * x) + rng.normal(0, 0.3, 12)
    post = jaxreg.posterior(jaxreg.fit(DECAY, x, y), priors="flat", draws=4000, seed=0)

    def compute_log_density(a, b, sd):
        return stats.norm.logpdf(y, a * np.exp(-b * x), sd).sum(axis=-1)

    names = ["a", "b", "noise_sd"]
    assert_moments(
        post, names, *compute_quadrature_moments(post, names, compute_log_density, 51, 0)
    )
    assert post["b"].min() > 0
    assert_allclose(post.map_estimate(), post.fit.params, atol=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("family", [Binomial(), Poisson(), StudentT(3)], ids=repr)
def test_families_match_quadrature(family, rng):
    sizes = rng.integers(1, 4, 40)
    priors = {"intercept": dist.Normal(0, 2), "x": dist.HalfNormal(2)}
    make_distribution = {
        Binomial: lambda predictor: stats.binom(sizes, special.expit(predictor)),
        Poisson: lambda predictor: stats.poisson(sizes * np.exp(predictor)),
        StudentT: lambda predictor: stats.t(3, predictor, sizes),
    }[type(family)]
    y = make_distribution(0.2 * X[:, 0]).rvs(random_state=rng)
    fit = jaxreg.fit(Linear(family=family), X, y, **{family.size_name or "sigma": sizes})
    post = jaxreg.posterior(fit, priors=priors, draws=4000, seed=0)

    def compute_row_log_densities(a, b):
        distribution = make_distribution(a + b * X[:, 0])
        return distribution.logpmf(y) if family.size_name else distribution.logpdf(y)

    def compute_log_density(a, b):
        return compute_row_log_densities(a, b).sum(axis=-1) - (a**2 + b**2)[:, 0] / 8

    assert_moments(
        post,
        fit.names,
        *compute_quadrature_moments(post, fit.names, compute_log_density, lower=[-99, 0]),
    )
    log_likelihood = post.to_arviz().log_likelihood["y"].to_numpy()[0, :5]
    assert_allclose(
        log_likelihood, compute_row_log_densities(*post.draws[:5].T[..., None]), rtol=1e-9
    )


@pytest.mark.extended
def test_similar_sizes_and_settings_do_not_recompile():
    def sample_models(k):
        x = X[: 40 - k]
        y = Y[: 40 - k]
        rows = np.arange(40 - k)
        options = {"draws": 150 + k, "warmup": 200 + k, "seed": 0}
        counts = jaxreg.fit(Linear(family=Poisson()), x, rows % 7 * 3, exposure=1 + rows % 2)
        grouped = jaxreg.fit(Linear(intercept=False), x, y, sigma=1, groups=rows % (8 + k))
        priors = {"intercept": dist.Normal(k, 9), "x": dist.HalfNormal(2 + k)}
        post = jaxreg.posterior(counts, priors=priors, **options)
        yield "counts", post.sampler
        assert any("counts scatter" in note for note in post.summary().attrs["notes"])
        priors = {"x": "flat", "group_sd": dist.HalfNormal(2)}
        post = jaxreg.posterior(grouped, priors=priors, group_effects="random", **options)
        assert post.group_effects.shape == (4 * (150 + k), 8 + k)
        yield "grouped", post.sampler
        radial = jaxreg.fit(RADIAL_BASIS, x[: 14 - k], y[: 14 - k], sigma=1)
        yield "radial", jaxreg.posterior(radial, **options).sampler

    samplers = set(sample_models(0))
    trace_count = len(compiled.trace_log)
    new_samplers = {pair for k in (1, 2, 5) for pair in sample_models(k)} - samplers
    assert len(compiled.trace_log) == trace_count + len(new_samplers)


def test_a_radial_basis_has_the_posterior_of_ridge_regression():
    x = X[:14, 0]
    y = Y[:14]
    new_x = np.linspace(-1, 1, 101)
    fit = jaxreg.fit(RADIAL_BASIS, x, y, sigma=1)
    post = jaxreg.posterior(fit, seed=0)
    analytic = fit.predict(new_x, sigma=1)
    actual = post.predict(new_x, sigma=1)
    assert (np.abs(actual.mean - analytic.mean) < 0.1 * actual.sd).all()
    assert (np.abs(post.map_estimate() - fit.params) < 0.05 * post.sd).all()
    # With fresh noise at each point, the limits would jump by about 0.1 from one to the next.
    assert np.abs(np.diff(actual.prediction_band() - actual.mean[:, None], axis=0)).mean() < 0.02


def test_correlated_errors_give_generalized_least_squares_and_conditional_likelihoods():
    cov = 0.6 ** np.abs(np.subtract.outer(np.arange(40), np.arange(40))) * 2
    fit = jaxreg.fit(Linear(), X, Y, cov=cov)
    post = jaxreg.posterior(fit, priors="flat", draws=4000, seed=0)
    assert_moments(post, fit.names, fit.params, fit.stderr)
    mean = make_design(X) @ post.draws[0]
    is_other_row = np.arange(40) != 7
    joint_log_density = stats.multivariate_normal(mean, cov).logpdf(Y)
    marginal_log_density = stats.multivariate_normal(
        mean[is_other_row], cov[is_other_row][:, is_other_row]
    ).logpdf(Y[is_other_row])
    assert_allclose(
        post.to_arviz().log_likelihood["y"][0, 0, 7], joint_log_density - marginal_log_density
    )
    assert_allclose(np.cov((post.predictive() - post.draws @ make_design(X).T).T), cov, atol=0.12)


def test_ridge_is_a_gaussian_prior():
    fit = jaxreg.fit(Linear(ridge=30), X, Y, sigma=1)
    post = jaxreg.posterior(fit, priors={"intercept": "flat"}, draws=4000, seed=0)
    covariance = np.linalg.inv(make_design(X).T @ make_design(X) + np.diag([0, 30 * X.var()]))
    assert_moments(post, fit.names, fit.params, np.sqrt(np.diag(covariance)))


@pytest.mark.extended
@pytest.mark.optimized
def test_errors_in_x_do_not_attenuate_the_slope_of_a_line_or_a_curve(rng):
    true_x = rng.normal(size=400)
    x = true_x + rng.normal(0, 0.5, 400)
    y = 2 * true_x + rng.normal(0, 0.3, 400)
    curve = jaxreg.Curve(lambda x, intercept, b: intercept + b * x, [0, 1])
    errors = {"sigma": 0.3, "sigma_x": 0.5}
    line = jaxreg.posterior(jaxreg.fit(Linear(), x, y, **errors), priors="flat", seed=0)
    # Only the curve's mode is compared, so short chains are enough.
    curve_post = jaxreg.posterior(
        jaxreg.fit(curve, x, y, **errors), priors="flat", chains=2, draws=200, warmup=200, seed=0
    )
    # Least squares would give 1.6, which is 7 sds away.
    assert abs(line.mean[1] - 2) < 3 * line.sd[1]
    # One is in closed form, and the other by quadrature.
    assert_allclose(curve_post.map_estimate(), line.map_estimate(), atol=1e-5)


@pytest.mark.extended
def test_group_effects_match_a_mixed_model_by_quadrature(rng):
    groups = np.arange(40) % 8
    y = Y + rng.normal(0, 1.5, 8)[groups]
    fit = jaxreg.fit(Linear(intercept=False), X, y, sigma=1, groups=groups)
    priors = {"x": "flat", "group_sd": dist.HalfNormal(2)}
    post = jaxreg.posterior(fit, priors=priors, group_effects="random", draws=4000, seed=0)
    is_same_group = groups[:, None] == groups

    def compute_log_density(b, sd):
        covariances = np.eye(40) + sd[..., None] ** 2 * is_same_group
        residuals = y - b * X[:, 0]
        chi2 = (residuals * np.linalg.solve(covariances, residuals[..., None])[..., 0]).sum(axis=-1)
        return -(chi2 + np.linalg.slogdet(covariances)[1] + sd[:, 0] ** 2 / 4) / 2

    names = ["x", "group_sd"]
    assert_moments(
        post, names, *compute_quadrature_moments(post, names, compute_log_density, 41, [-99, 0])
    )
    variances = 1 / (5 + post["group_sd"] ** -2)
    means = variances * (y[::8].sum() - post["x"] * X[::8].sum())
    z = (post.group_effects[:, 0] - means) / np.sqrt(variances)
    assert stats.kstest(z, "norm").pvalue > 0.001
    with pytest.raises(ValueError, match='group_effects="random"'):
        jaxreg.posterior(fit)


@pytest.mark.extended
def test_the_mode_of_a_logistic_mixed_model_matches_grid_quadrature(rng):
    groups = np.arange(120) % 20
    x = rng.normal(size=120)
    y = rng.random(120) < special.expit(x + rng.normal(0, 2, 20)[groups])
    fit = jaxreg.fit(Linear(family=Binomial()), x, y, groups=groups)
    post = jaxreg.posterior(
        fit, priors="flat", group_effects="random", chains=2, draws=200, warmup=200, seed=0
    )
    z = np.linspace(-8, 8, 401)[:, None]

    def compute_loss(p):
        rows = special.log_expit((p[0] + p[1] * x + p[2] * z) * (2 * y - 1)).reshape(-1, 6, 20)
        return -special.logsumexp(rows.sum(axis=1) - z**2 / 2, axis=0).sum()

    assert_allclose(
        post.map_estimate(), optimize.minimize(compute_loss, [0, 1, 1]).x[:2], atol=2e-3
    )


def find_slope_mode(fit):
    # The mode is optimized, so short chains are enough to start from.
    return jaxreg.posterior(fit, draws=100, seed=0).map_estimate()[1]


@given(st.floats(-20, 20), st.floats(-20, 20), st.floats(-1e4, 1e4))
def test_default_priors_do_not_depend_on_units(log_x, log_y, shift):
    a = 10**log_x
    b = 10**log_y
    rescaled_fit = jaxreg.fit(Linear(), (X + shift) * a, (Y + shift) * b)
    assert_allclose(find_slope_mode(rescaled_fit) * a / b, find_slope_mode(LINE_FIT), rtol=1e-6)


def test_default_priors_do_not_bias_an_ill_conditioned_polynomial():
    co2 = jaxreg.datasets.co2()
    fit = jaxreg.fit(jaxreg.Polynomial(6), "time", "co2", data=co2)
    actual = jaxreg.posterior(fit, seed=0).predict([1960, 2000])
    expected = fit.predict([1960, 2000], covariance="classical")
    assert (np.abs(actual.mean - expected.mean) < 0.1 * expected.sd).all()
    assert_allclose(actual.sd, expected.sd, rtol=0.06)


def test_a_seed_determines_the_draws_and_a_repeat_does_not_recompile():
    first = jaxreg.posterior(LINE_FIT, seed=1)
    trace_count = len(compiled.trace_log)
    longer = jaxreg.posterior(LINE_FIT, seed=1, draws=1500, chains=5)
    assert_array_equal(longer["x"].reshape(5, -1)[:4, :1000].ravel(), first["x"])
    other = jaxreg.posterior(jaxreg.fit(Linear(), X, Y**2))
    assert len(compiled.trace_log) == trace_count and not jax.config.jax_enable_x64
    assert_array_equal(jaxreg.posterior(other.fit, seed=other.seed).draws, other.draws)
    assert_array_equal(pickle.loads(pickle.dumps(first)).draws, first.draws)


def test_a_stack_is_sampled_with_a_status_for_each_data_set():
    stack = [Y, np.where(np.arange(40) % 3, -Y, np.nan), Y * np.nan, 2 * X[:, 0]]
    fits = jaxreg.fit_many(Linear(), X[:, 0], stack, missing="drop", covariance="classical")
    post = jaxreg.posterior(fits, seed=0)
    assert post.status.tolist() == [0, 0, Status.RANK_DEFICIENT, Status.NO_RESIDUALS]
    assert post.sampler.tolist() == ["hmc", "hmc", "", ""]
    assert (np.abs(post.mean - fits.params)[:2] < 0.15 * fits.stderr[:2]).all()
    assert_allclose(post.sd[:2], fits.stderr[:2] * 1.05, rtol=0.07)
    for values in (post.hdi(), post.map_estimate(), post.predict([1]).prediction_band()):
        assert np.isfinite(values[:2]).all() and np.isnan(values[2:]).all()
    assert post.to_arviz().posterior["x"].shape == (4, 1000, 4)


def test_unconverged_chains_raise_an_error_that_holds_their_draws():
    x = np.linspace(1, 2, 10)
    fit = jaxreg.fit(DECAY, x, 0.5 * (-1) ** np.arange(10) + np.exp(-x), sigma=1)
    # The likelihood tends to a constant as b grows, so with flat priors the posterior is improper.
    with pytest.raises(jaxreg.SamplingError, match="narrower prior") as exception_info:
        jaxreg.posterior(fit, priors="flat", draws=200, warmup=200, seed=0)
    assert exception_info.value.posterior.draws.shape == (800, 2)


def test_prior_draws_follow_the_priors():
    priors = {"x": dist.Uniform(1, 2), "noise_sd": dist.Uniform(0, 1e-9)}
    y = jaxreg.bayes.prior_predictive(LINE_FIT, [0, 1], priors=priors, draws=4000, seed=0)
    assert stats.kstest(y[:, 1] - y[:, 0], stats.uniform(1, 1).cdf).pvalue > 0.001
    # The intercept keeps its own default: centered on y, with 2.5 times its sd at the mean of x.
    sd = 2.5 * np.hypot(Y.std(), LINE_FIT.noise_sd) * np.hypot(1, X.mean() / X.std())
    assert stats.kstest(y[:, 0], stats.norm(Y.mean(), sd).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (Huber(), {}, "StudentT"),
        (Quantile(), {}, "not a likelihood"),
        (None, {"priors": {"slope": "flat"}}, "the parameters are intercept, x, noise_sd"),
        (None, {"priors": {"x": stats.norm()}}, "NumPyro distribution"),
        (None, {"priors": {"x": dist.Poisson(1.0)}}, "one continuous number"),
        (None, {"priors": {"noise_sd": dist.Uniform(-2, -1)}}, "wholly outside"),
        (None, {"group_effects": "random"}, "needs groups"),
        (None, {"draws": 10**9}, "GiB"),
    ],
)
def test_invalid_arguments_are_rejected(family, options, message):
    fit = LINE_FIT if family is None else jaxreg.fit(Linear(family=family), X, Y)
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.posterior(fit, **options)


@pytest.mark.parametrize("name", bayes_accuracy.MODELS)
@pytest.mark.extended
def test_ranks_of_true_values_are_uniform(name):
    p_values, failure_count, _ = bayes_accuracy.check_calibration(
        name, 150, chains=2, draws=300, warmup=200
    )
    assert p_values.min() > 0.001 and not failure_count


@pytest.mark.optimized
@pytest.mark.extended
def test_a_decay_whose_rate_may_be_negative_is_sampled_again_and_matches_quadrature():
    x = np.linspace(0, 10, 15)
    y = 3 * np.exp(-0.2 * x) + 1 + 0.25 * np.random.default_rng(0).normal(size=15)
    priors = {"amplitude": dist.Normal(0, 10), "offset": dist.Normal(0, 10)}
    fit = jaxreg.fit(jaxreg.curves.exponential_decay(), x, y, sigma=0.4)
    post = jaxreg.posterior(fit, priors=priors | {"rate": dist.Normal(0, 0.3)}, seed=0)
    assert "sampled again" in str(post)
    rates = np.linspace(-0.4, 1.2, 1601)
    columns = np.exp(-rates[:, None] * x)
    covariances = 100 * (1 + columns[:, None] * columns[..., None]) + 0.16 * np.eye(15)
    chi2 = np.linalg.solve(covariances, y) @ y + (rates / 0.3) ** 2
    weights = special.softmax(-(chi2 + np.linalg.slogdet(covariances)[1]) / 2)
    sd = np.sqrt(np.cov(rates, aweights=weights, ddof=0))
    assert_moments(post, ["rate"], weights @ rates, sd)
    # The priors leave almost no density at a rate of 0, but every chain must cross it.
    negative_mass = weights[rates < 0].sum()
    negative_fractions = (post["rate"] < 0).reshape(4, -1).mean(axis=1)
    assert negative_mass > 0.02
    assert_allclose(negative_fractions, negative_mass, atol=4 * np.sqrt(negative_mass / 500))


def test_the_default_prior_on_a_prefactor_does_not_bias_the_activation_energy():
    kelvin = np.linspace(300, 350, 8)
    mean = 1e10 * np.exp(-6e4 / 8.314 / kelvin)
    y = mean * np.random.default_rng(0).normal(1, 0.25, 8)
    fit = jaxreg.fit(jaxreg.curves.arrhenius(), kelvin, y, sigma=0.25 * mean)
    assert abs(jaxreg.posterior(fit, seed=0).mean[1] - fit.params[1]) < 0.2 * fit.stderr[1]


@pytest.mark.extended
@pytest.mark.optimized
def test_a_gp_with_a_mean_matches_quadrature():
    x = X[:12, 0]
    y = Y[:12]
    kernel = jaxreg.kernels.RBF(fixed={"length_scale": 2})
    priors = {"amplitude": dist.HalfNormal(2), "intercept": dist.Normal(0, 4)}
    post = jaxreg.posterior(
        jaxreg.fit(jaxreg.GP(kernel), x, y, sigma=1), priors=priors, draws=4000, seed=0
    )
    eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-(np.subtract.outer(x, x) ** 2) / 8))

    def compute_log_density(amplitude, mean):
        rows = stats.norm.logpdf(
            (y - mean) @ eigenvectors, 0, np.sqrt(amplitude**2 * eigenvalues + 1)
        )
        return rows.sum(axis=-1) - (amplitude**2 / 8 + mean**2 / 32)[:, 0]

    assert_moments(
        post,
        post.names,
        *compute_quadrature_moments(post, post.names, compute_log_density, lower=[0, -99]),
    )
