"""Validation, the bootstrap and the other verbs on Gaussian processes."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.model_selection import GridSearchCV

import jaxreg
from jaxreg import GP, metrics
from jaxreg import kernels as k
from jaxreg.models.gp.padding import compute_padded_order
from tests.models.gp.helpers import compute_rbf, make_data, predict_dense

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def fit():
    return jaxreg.fit(GP(), *make_data(32, 1), covariance="classical")


@pytest.fixture(scope="module")
def boot(fit):
    return jaxreg.bootstrap(fit, 999, seed=0)


@pytest.mark.extended
@pytest.mark.parametrize("mean", ["zero", "linear"])
def test_loo_equals_refitting_at_the_same_hyperparameters(mean, rng):
    x, y = make_data(32, 1)
    sigma = rng.uniform(0.1, 0.4, 32)
    fit = jaxreg.fit(GP(mean=mean), x, y, sigma=sigma)
    loo = jaxreg.loo(fit)
    refits = [
        predict_dense(x[mask], y[mask], sigma[mask] ** 2, x[~mask], *fit.params[:2], mean)
        for mask in ~np.eye(32, dtype=bool)
    ]
    means = np.array([refit.mean[0] for refit in refits])
    sds = np.sqrt([refit.covariance[0, 0] for refit in refits] + sigma**2)
    assert_allclose([loo.predictions, loo.observed_sd], [means, sds], 0, 1e-9)
    assert_allclose(loo.params[:, 2:], [refit.coefficients for refit in refits], 0, 1e-9)
    assert_allclose(loo.pit, stats.norm.cdf(y, means, sds), 0, 1e-9)
    assert_allclose(loo.leverage, fit.predict(x).sd ** 2 / sigma**2, 1e-8)
    assert_allclose(loo.scores()["crps"], metrics.crps(y, means, sds, weights=sigma**-2))
    assert loo.coverage(0.5)["covered"].item() == np.mean(np.abs(y - means) < 0.67449 * sds)
    assert "held fixed in each split: the hyperparameters" in repr(loo)
    with pytest.raises(ValueError, match="Use `bootstrap`"):
        _ = loo.stderr


def test_cross_validation_retunes_and_equals_fitting_each_fold():
    x, y = make_data(40, 1)
    cv = jaxreg.cross_validate(jaxreg.fit(GP(), x, y), jaxreg.splits.KFold(5), seed=0)
    for split in range(5):
        test = cv.split == split
        fold_fit = jaxreg.fit(GP(), x[~test], y[~test])
        assert_allclose(cv.params[split], fold_fit.params, 1e-4, 1e-6)
        prediction = fold_fit.predict(x[test])
        assert_allclose(cv.predictions[test], prediction.mean, 0, 1e-5)
        assert_allclose(cv.observed_sd[test], prediction.observed_sd, 1e-4)
        assert_allclose(
            cv.fold_scores()["log_score"][split],
            stats.norm.logpdf(y[test], prediction.mean, prediction.observed_sd).mean(),
            0,
            1e-4,
        )
    assert "held fixed" not in repr(cv)
    with pytest.raises(ValueError, match="repeat training rows"):
        jaxreg.cross_validate(cv.fit, [([0, 0, *range(1, 30)], [35])])


@pytest.mark.extended
def test_select_prefers_the_kernel_that_generated_the_data(rng):
    x = np.sort(rng.uniform(0, 30, 32))
    fit = jaxreg.fit(GP(), x, np.sin(2 * np.pi * x / 3.1) + 0.1 * rng.normal(size=32))
    selection = jaxreg.select(fit, kernel=[k.RBF(), periodic := k.Periodic()], score="crps")
    assert selection.best.kernel is periodic and "hyperparameters" in repr(selection)
    validation = selection.validation(periodic)
    assert_allclose(selection.summary()["crps"].iloc[1], validation.scores()["crps"])
    assert abs(validation.fit.params[0] - 3.1) < 0.02
    with pytest.raises(ValueError, match="Only a `GP`"):
        jaxreg.select(fit, [jaxreg.Linear()], score="crps")


def test_bootstrap_of_the_mean_alone_has_its_exact_distribution():
    x, y = make_data(32, 1)
    fit = jaxreg.fit(GP(k.RBF(fixed={"length_scale": 1, "amplitude": 1})), x, y, sigma=0.3)
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    assert boot.scheme == "parametric" and isinstance(boot, jaxreg.Bootstrap)
    assert (
        stats.kstest(boot["intercept"], stats.norm(fit.params[0], fit.stderr[0]).cdf).pvalue > 0.01
    )
    # With nothing tuned, the mixture has a single component.
    mixture = boot.predict([1, 8])
    exact = fit.predict([1, 8])
    assert_allclose(mixture.sd, exact.sd)
    assert_allclose(mixture.prediction_band(), exact.prediction_band(), 0, 0.02)


def test_bootstrap_of_a_scale_is_chi_square_and_each_method_matches_the_exact_interval():
    x, y = make_data(32, 1)
    model = GP(k.Matern(0.5, fixed={"length_scale": 1}), mean="zero")
    fit = jaxreg.fit(model, x, y, sigma=1e-5)
    boot = jaxreg.bootstrap(fit, 3999, seed=0)
    assert (
        stats.kstest(32 * (boot["amplitude"] / fit.params[0]) ** 2, stats.chi2(32).cdf).pvalue
        > 0.01
    )
    exact = fit.params[0] * np.sqrt(32 / stats.chi2(32).ppf([0.975, 0.025]))
    for method in ("bca", "studentized"):
        error = boot.interval_error(method=method)[0]
        assert (np.abs(boot.interval(method=method)[0] - exact) < 3.5 * error).all()
    assert_allclose(
        boot.derive(lambda p: p["amplitude"] ** 2).interval(), boot.interval() ** 2, 1e-3
    )


def test_bootstrap_draws_are_distributed_like_fits_to_independent_simulations(fit, boot, rng):
    x = make_data(32, 1)[0]
    matrix = compute_rbf(x, x, *fit.params[:2]) + fit.noise_sd**2 * np.eye(32)
    simulated_fits = jaxreg.fit_many(
        GP(), x[None], rng.multivariate_normal([fit.params[2]] * 32, matrix, 400)
    )
    assert boot.n_failed == 0 and np.isfinite(boot.summary().to_numpy()).all()
    for draws, expected in zip(
        [*boot.draws.T, boot["noise_sd"]],
        [*simulated_fits.params.T, simulated_fits.noise_sd],
        strict=True,
    ):
        assert stats.ks_2samp(draws, expected).pvalue > 0.005


def test_draws_are_reproducible_from_the_seed_and_centered_on_truth(fit, boot):
    smaller_boot = jaxreg.bootstrap(fit, 100, seed=0, batch_size=40)
    assert_allclose(smaller_boot.draws, boot.draws[:100], 1e-6, 1e-8)
    truth = {"length_scale": 0.5, "amplitude": 9, "intercept": 100, "noise_sd": 0.5}
    study = jaxreg.bootstrap(fit, 999, seed=0, truth=truth)
    assert_allclose(np.median(study.draws, axis=0), [0.5, 9, 100], 0.15)


def test_bootstrap_bands_are_quantiles_of_the_mixture_of_posteriors(fit, boot):
    x, y = make_data(32, 1)
    x_new = np.array([[2.0], [5.5]])
    posteriors = [
        predict_dense(x, y, noise**2, x_new, *draw[:2], "constant")
        for draw, noise in zip(boot.draws, boot["noise_sd"], strict=True)
    ]
    means = np.array([posterior.mean for posterior in posteriors])
    variances = np.array([np.diag(posterior.covariance) for posterior in posteriors])
    prediction = boot.predict(x_new)
    for band, noise in (
        (prediction.confidence_band(0.8), 0),
        (prediction.prediction_band(0.8), boot["noise_sd"][:, None]),
    ):
        probabilities = stats.norm.cdf(band.T[:, None], means, np.sqrt(variances + noise**2)).mean(
            axis=1
        )
        assert_allclose(probabilities, [[0.1, 0.1], [0.9, 0.9]], 0, 0.02)
    simultaneous_band = prediction.confidence_band(0.8, simultaneous=True)
    assert (np.diff(simultaneous_band) > np.diff(prediction.confidence_band(0.8))).all()


def test_prediction_bands_cover_new_points_drawn_from_the_model(rng):
    x = rng.uniform(0, 10, (200, 1))
    y = rng.multivariate_normal(np.zeros(200), compute_rbf(x, x, 1, 1) + 0.09 * np.eye(200), 100)
    band = jaxreg.fit_many(GP(), x[None, :100], y[:, :100]).predict(x[None, 100:]).prediction_band()
    assert 0.93 < metrics.coverage(y[:, 100:], band).mean() < 0.97


def test_plots_draw_the_fit_its_refits_and_its_calibration(fit, boot):
    loo = jaxreg.loo(fit)
    plots = jaxreg.plots
    line = plots.fit(fit).lines[-1]
    assert_allclose(line.get_ydata(), fit.predict(line.get_xdata()).mean)
    levels, coverages = plots.calibration(loo).lines[-1].get_data()
    assert_allclose(coverages[100], loo.coverage(levels[100])["covered"].item())
    curves = plots.folds(loo).collections[1].get_segments()
    extreme_rows = np.argsort(make_data(32, 1)[0][:, 0])[[0, -1]]
    assert_allclose(
        [curves[extreme_rows[0]][0, 1], curves[extreme_rows[1]][-1, 1]],
        loo.predictions[extreme_rows],
    )
    assert len(plots.ensemble(boot, n_curves=7).collections[1].get_segments()) == 7
    assert len(plots.diagnostics(fit)) == 6
    plt.close("all")


def test_scikit_learn_can_search_over_kernels():
    x, y = make_data(40, 1, noise=0.02)
    grid = {"model__kernel": [k.Linear(), k.RBF()]}
    search = GridSearchCV(jaxreg.sklearn.Regressor(GP()), grid, cv=5).fit(x, y)
    assert isinstance(search.best_params_["model__kernel"], k.RBF) and search.best_score_ > 0.99


@pytest.mark.extended
def test_nearby_sizes_and_other_settings_do_not_recompile(caplog):
    def run_all_verbs(n, start, restarts, n_points, n_folds, n_resamples, inducing):
        x, y = make_data(n, 1)
        x_new = np.linspace(0, 5, n_points)
        fit = jaxreg.fit(GP(k.RBF(start), restarts=restarts), x, y)
        fit.summary()
        fit.predict(x_new).confidence_band(simultaneous=True)
        jaxreg.loo(fit).scores()
        jaxreg.cross_validate(fit, jaxreg.splits.KFold(n_folds), seed=0)
        jaxreg.bootstrap(fit, n_resamples, seed=0).predict(x_new)
        jaxreg.fit(GP(inducing=inducing, restarts=0), x, y)

    run_all_verbs(40, None, None, 9, 10, 99, 8)
    with jax.log_compiles():
        run_all_verbs(37, 0.5, 3, 30, 20, 300, 7)
        run_all_verbs(35, 2, 0, 1, 12, 20, 4)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x)(1)
    assert "Compiling" in caplog.text
    assert max(len({*map(compute_padded_order, range(n, n + 20))}) for n in range(1, 3000)) <= 3
