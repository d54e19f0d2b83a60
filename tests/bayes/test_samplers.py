"""The choice between fixed-length HMC and NUTS, and the plan for an accelerator."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.diagnostics import effective_sample_size
from scipy import stats

import jaxreg
from jaxreg import Linear
from jaxreg.bayes import sampling
from jaxreg.draws.diagnostics import compute_nested_r_hat, compute_variance_ess
from jaxreg.engine.arrays import DeviceArray
from jaxreg.engine.elements import ElementBatch
from tests.engine.helpers import use_gpu_plan
from tests.helpers import make_regression_data

X, Y = make_regression_data(d=1)
# With so few rows, the coefficients and the noise sd form a funnel.
SHORT_Y = np.where(np.arange(40) < 9, Y, np.nan)
LINE_FIT = jaxreg.fit(Linear(), X, Y)
SHORT_FIT = jaxreg.fit(Linear(), X, SHORT_Y, missing="drop")


def assert_exact_tails(post, y):
    """Check each tail of the slope and the noise sd under flat priors, to 4 Monte Carlo errors."""
    x = X[~np.isnan(y), 0]
    y = y[~np.isnan(y)]
    (slope, _), (rss,), *_ = np.polyfit(x, y, 1, full=True)
    df = len(y) - 3
    levels = (
        stats.t(df, slope, np.sqrt(rss / df / len(x) / x.var())).cdf(post["x"]),
        stats.chi2(df).cdf(rss / post["noise_sd"] ** 2),
    )
    for level in levels:
        for is_in_tail in (level < 0.02, level > 0.98):
            ess = effective_sample_size(is_in_tail.reshape(4, -1).astype(float))
            assert ess > level.size / 10
            assert abs(is_in_tail.mean() - 0.02) < 4 * np.sqrt(0.02 / ess)


def test_a_nearly_gaussian_posterior_needs_no_nuts_and_mixes_in_its_tails_and_squares(monkeypatch):
    monkeypatch.setattr(sampling, "run_nuts", lambda *_: pytest.fail("NUTS ran."))
    post = jaxreg.posterior(LINE_FIT, priors="flat", draws=4000, seed=0)
    assert post.sampler == "hmc"
    assert_exact_tails(post, Y)
    squares = ((post.draws - post.mean) ** 2).reshape(4, 4000, 2)
    assert effective_sample_size(squares).min() > 0.4 * 16_000
    assert np.ptp(post.record.get_sampler_statistics()["n_steps"]) == 0


def test_each_data_set_of_a_stack_gets_the_sampler_and_draws_that_it_would_alone(tmp_path):
    fits = jaxreg.fit_many(Linear(), X[:, 0], [SHORT_Y, Y], missing="drop")
    post = jaxreg.posterior(fits, priors="flat", seed=np.array([3, 4]))
    assert post.sampler.tolist() == ["nuts", "hmc"]
    alone = jaxreg.posterior(LINE_FIT, priors="flat", seed=4)
    assert_allclose(post.draws[1], alone.draws, atol=1e-9)
    assert jaxreg.posterior(SHORT_FIT, priors="flat", seed=3).sampler == "nuts"
    jaxreg.save(alone, tmp_path / "posterior.npz")
    assert jaxreg.load(tmp_path / "posterior.npz").sampler == "hmc"


def build_mixture(separation):
    modes = [dist.Normal(0.0, 1.0), dist.Normal(separation, 1.0)]
    return dist.MixtureGeneral(dist.Categorical(np.array([0.9, 0.1])), modes)


@pytest.mark.parametrize(
    ("prior", "is_gaussian"),
    [
        (dist.StudentT(30), True),
        (dist.StudentT(3), False),
        (build_mixture(0.5), True),
        (build_mixture(7.0), False),
    ],
)
def test_a_heavy_tail_or_a_second_mode_is_left_to_nuts(monkeypatch, prior, is_gaussian):
    def raise_sampler_name(name):
        raise InterruptedError(name)

    monkeypatch.setattr(sampling, "run_hmc", lambda *_: raise_sampler_name("hmc"))
    monkeypatch.setattr(sampling, "run_nuts", lambda *_: raise_sampler_name("nuts"))
    # The noise is so large that the slope's posterior is its prior.
    fit = jaxreg.fit(Linear(), X, Y, sigma=1e4)
    with (
        pytest.raises(InterruptedError, match="hmc" if is_gaussian else "nuts"),
        # NumPyro's sampler for mixtures relies on rank promotion.
        jax.numpy_rank_promotion("allow"),
    ):
        jaxreg.posterior(fit, priors={"x": prior})


def test_hmc_chains_in_a_funnel_are_rejected_even_if_the_probe_admits_it(monkeypatch):
    monkeypatch.setattr(sampling, "find_nearly_gaussian", lambda problem: np.array([True]))
    y = np.where(np.arange(40) < 6, Y, np.nan)
    post = jaxreg.posterior(jaxreg.fit(Linear(), X, y, missing="drop"), priors="flat", seed=0)
    assert post.sampler == "nuts"
    assert_exact_tails(post, y)


def test_resonant_trajectories_are_rejected(monkeypatch):
    build_target = sampling.build_target

    def build_resonant_target(priors):
        target, data = build_target(priors)
        # A trajectory then lasts half a period, and ends at minus its start.
        return target, data._replace(inverse_whitener=1.47 * data.inverse_whitener)

    monkeypatch.setattr(sampling, "build_target", build_resonant_target)
    post = jaxreg.posterior(LINE_FIT, priors="flat", draws=4000, seed=0)
    assert post.sampler == "nuts"
    assert_exact_tails(post, Y)


def use_recorded_gpu_plan(monkeypatch):
    """Return lists that gain each dispatch's element count, and each download's bytes."""
    use_gpu_plan(monkeypatch)
    launch_chunks = ElementBatch.launch_chunks
    download_array = DeviceArray.__array__
    element_counts = []
    downloaded_bytes = []

    def record_launch(batch, *arguments):
        element_counts.append(batch.grid.shape[1])
        return launch_chunks(batch, *arguments)

    def record_download(array, *arguments, **options):
        downloaded_bytes.append(array.array.nbytes)
        return download_array(array, *arguments, **options)

    monkeypatch.setattr(ElementBatch, "launch_chunks", record_launch)
    monkeypatch.setattr(DeviceArray, "__array__", record_download)
    return element_counts, downloaded_bytes


@pytest.mark.extended
def test_an_accelerator_runs_subchains_and_downloads_only_the_draws(monkeypatch):
    element_counts, downloaded_bytes = use_recorded_gpu_plan(monkeypatch)
    post = jaxreg.posterior(LINE_FIT, priors="flat", draws=1990, seed=0)
    assert post.sampler == "hmc" and post.draws.shape == (4 * 1990, 2)
    # After the probe: two segments of warm-up and one of draws, for 40 subchains of each chain.
    assert element_counts[1:] == [160] * 3
    assert sum(downloaded_bytes) < 1.05 * 8 * 4 * 1990 * (3 + 6)
    assert_exact_tails(post, Y)
    chains = post["x"].reshape(4, -1)
    assert post.record.chains.diagnostics[0, 1, 0] >= compute_nested_r_hat(chains, 50)
    shorter = jaxreg.posterior(LINE_FIT, priors="flat", draws=1720, seed=0)
    assert_array_equal(shorter["x"].reshape(4, -1), chains[:, :1720])

    downloaded_bytes.clear()
    post = jaxreg.posterior(SHORT_FIT, priors="flat", seed=0)
    assert post.sampler == "nuts" and not jax.config.jax_enable_x64
    attempt_count = post.record.chains.attempts[0]
    assert sum(downloaded_bytes) < 1.05 * 8 * 4000 * (3 + 6) * attempt_count
    assert_exact_tails(post, SHORT_Y)


def test_an_accelerator_reduces_the_curves_of_a_posterior(monkeypatch):
    fit = jaxreg.fit(jaxreg.Curve(lambda x, a: a * x, [1]), X, Y, sigma=1)
    post = jaxreg.posterior(fit, priors="flat", draws=250, seed=0)
    x = np.linspace(1, 2, 100)
    _, downloaded_bytes = use_recorded_gpu_plan(monkeypatch)
    prediction = post.predict(x, sigma=1)
    assert_allclose(prediction.mean, x * post["a"].mean())
    assert_allclose(prediction.confidence_band(), x[:, None] * post.interval())
    limit = np.quantile(np.abs(post["a"] - post["a"].mean()), 0.95)
    assert_allclose(
        np.diff(prediction.confidence_band(simultaneous=True))[:, 0], 2 * limit * x, 0.02
    )
    assert 0 < sum(downloaded_bytes) < 8 * 1000 * len(x) / 20


def test_nested_r_hat_measures_what_subchains_retain_of_their_start(rng):
    starts = np.array([-0.3, 0.3])[:, None, None]
    subchains = starts + rng.normal(0, 0.6, (2, 4000, 1)) + rng.normal(0, 0.8, (2, 4000, 10))
    # A subchain's mean also has a tenth of the variance within it.
    expected = np.sqrt(1 + starts.var(ddof=1) / (0.6**2 + 1.1 * 0.8**2))
    assert_allclose(compute_nested_r_hat(subchains.reshape(2, -1), 10), expected, rtol=0.01)


def test_the_variance_ess_is_low_for_chains_that_alternate_in_sign(rng):
    chains = rng.normal(size=(4, 200)).repeat(20, axis=1) * (-1) ** np.arange(4000)
    assert_allclose(compute_variance_ess(chains), 4 * 200, rtol=0.25)
