"""What bootstraps and posteriors share: ArviZ, modes, comparisons and overlaid plots."""

import itertools

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from matplotlib.path import Path
from numpy.testing import assert_allclose
from scipy import signal, stats

import jaxreg
from jaxreg.draws.diagnostics import compute_diagnostics
from jaxreg.draws.modes import estimate_joint_mode, estimate_marginal_modes
from tests.helpers import make_regression_data

SPECIAL_NAME = "a/b [$x$] <i>"
# ArviZ's plots and files use parts of other libraries that are deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def results():
    x, y = make_regression_data(200, d=1)
    fit = jaxreg.fit(jaxreg.Linear(), {SPECIAL_NAME: x[:, 0] + 1000}, y)
    return {"bootstrap": jaxreg.bootstrap(fit, seed=0), "bayes": jaxreg.posterior(fit, seed=0)}


@pytest.mark.parametrize("autocorrelation", [-0.5, 0, 0.9])
def test_diagnostics_match_arviz(rng, autocorrelation):
    chains = signal.lfilter(
        [1], [1, -autocorrelation], rng.standard_t(3, (4, 1000))
    ) + 0.1 * np.eye(4, 1)
    expected = az.rhat(chains), az.ess(chains), az.ess(chains, method="tail", prob=(0.05, 0.95))
    assert_allclose(compute_diagnostics(chains)[0], expected[0], rtol=1e-5)
    assert_allclose(compute_diagnostics(chains)[1:], np.array(expected[1:], float), rtol=0.01)


def test_tied_draws_share_their_rank(results):
    post = results["bayes"]
    derived = post.derive(lambda p: p[SPECIAL_NAME] > post.mean[1] - post.sd[1])
    chains = derived.draws.reshape(4, -1)
    row = derived.summary().iloc[0]
    assert_allclose([row["ess_bulk"], row["mode"]], [az.ess(chains), 1], rtol=0.01)


def test_the_joint_mode_is_not_the_list_of_marginal_modes(rng):
    # The narrow joint mode at (3, 3) has too little mass to be either marginal mode.
    broad = [rng.normal([0, 0], [0.5, 6], (9000, 2)), rng.normal([0, 0], [6, 0.5], (9000, 2))]
    draws = np.vstack(
        [*(b + [[-9, 9], [9, -9]][k] for k, b in enumerate(broad)), rng.normal(3, 0.6, (6000, 2))]
    )
    assert_allclose(estimate_joint_mode(rng.permutation(draws).T)[0], [3, 3], atol=0.3)


def test_the_error_of_a_mode_is_its_sd_over_seeds(rng):
    modes, errors = np.array(
        [estimate_joint_mode(rng.gamma(9, 1e-9, (2, 4000))) for _ in range(60)]
    ).swapaxes(0, 1)
    assert_allclose(errors.mean(axis=0), modes.std(axis=0), rtol=0.35)
    assert_allclose(modes.mean(axis=0), 8e-9, rtol=0.03)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (stats.lognorm(1), np.exp(-1)),
        (stats.lognorm(0.4), np.exp(-0.16)),
        (stats.gamma(2), 1),
        (stats.invgamma(2), 1 / 3),
        (stats.beta(2, 8), 1 / 8),
    ],
)
@pytest.mark.parametrize("scale", [1e-9, -1e3])
def test_modes_of_skewed_draws_match_the_density_maximum(rng, distribution, expected, scale):
    draws = scale * (1000 + distribution.rvs((2, 4000), random_state=rng))
    # Four Monte Carlo errors are about a fifth of the mode.
    assert_allclose(estimate_marginal_modes(draws) / scale - 1000, expected, rtol=0.2)
    assert_allclose(estimate_joint_mode(draws)[0] / scale - 1000, expected, rtol=0.2)
    assert_allclose(estimate_joint_mode(draws[:1])[0] / scale - 1000, expected, rtol=0.2)


def test_a_marginal_mode_is_the_global_maximum_or_an_atom(rng):
    bimodal = np.append(rng.normal(size=2800), rng.normal(6, 0.2, 1200))
    clipped = np.maximum(rng.normal(1, 1, 4000), 0)
    assert_allclose(estimate_marginal_modes(np.array([bimodal, clipped])), [6, 0], atol=0.1)


@pytest.mark.parametrize("label", ["bootstrap", "bayes"])
def test_summaries_and_netcdf_files_match_the_draws(results, label, tmp_path):
    result = results[label]
    ordered = np.sort(result[SPECIAL_NAME])
    widths = ordered[int(0.9 * len(ordered)) :] - ordered[: -int(0.9 * len(ordered))]
    assert_allclose(np.diff(result.hdi(0.9)[1]), widths.min())
    summary = result.summary()
    assert ("r_hat" in summary) == (label == "bayes") and "<i>" not in summary._repr_html_()
    assert_allclose(
        summary.loc[SPECIAL_NAME, ["mean", "median"]], [ordered.mean(), np.median(ordered)]
    )
    assert abs(summary.loc[SPECIAL_NAME, "mode"] - result.fit.params[1]) < 0.25 * ordered.std()
    assert abs(result.map_estimate()[1] - result.fit.params[1]) < 0.25 * ordered.std()

    result.to_arviz().to_netcdf(tmp_path / "draws.nc")
    stored = az.from_netcdf(tmp_path / "draws.nc")
    assert_allclose(
        stored.posterior[SPECIAL_NAME.replace("/", "∕")].to_numpy().ravel(), result[SPECIAL_NAME]
    )
    assert_allclose(stored.observed_data["y"], result.fit.fitted + result.fit.residuals)


def test_arviz_loo_is_near_exact_leave_one_out(results):
    post = results["bayes"]
    held_out = jaxreg.loo(post.fit)
    fit = post.fit
    sds = fit.noise_sd / np.sqrt(1 - held_out.leverage)
    expected = stats.norm.logpdf(fit.fitted + fit.residuals, held_out.predictions, sds).sum()
    actual = az.loo(post.to_arviz())
    # The exact sum holds the noise sd fixed, which accounts for about one parameter.
    assert abs(actual.elpd + 1 - expected) < 0.7


def test_failed_refits_are_excluded_from_an_hdi():
    table = jaxreg.datasets.anscombe().query("dataset == 'IV'")
    boot = jaxreg.bootstrap(
        jaxreg.fit(jaxreg.Linear(), "x", "y", data=table), scheme="pairs", seed=0
    )
    assert np.isfinite(boot.hdi()).all() and np.isfinite(boot.map_estimate()).all()
    assert boot.to_arviz().posterior["x"].size == 9999 - boot.n_failed


def test_compare_measures_each_result_against_the_first(results):
    table = jaxreg.compare(**results).loc[SPECIAL_NAME]
    boot, post = (result[SPECIAL_NAME] for result in results.values())
    assert table.index.tolist() == ["bootstrap", "bayes", "classical", "sandwich"]
    assert_allclose(
        table.loc["bayes", "shift"], (np.median(post) - np.median(boot)) / boot.std(), atol=1e-3
    )
    assert_allclose(table.loc["bayes", "wasserstein"], stats.wasserstein_distance(boot, post), 0.1)
    assert_allclose(table.loc["sandwich", "sd"] ** 2, results["bayes"].fit.covariance("hc3")[1, 1])
    assert table.loc["bootstrap", ["width_ratio", "shift", "overlap"]].tolist() == [1, 0, 1]


@pytest.mark.extended
def test_compare_names_the_likely_cause(results):
    def get_notes(fit, scheme="auto", **options):
        boot = jaxreg.bootstrap(fit, 999, scheme=scheme, seed=0)
        post = jaxreg.posterior(fit, seed=0, **options)
        return " ".join(jaxreg.compare(bootstrap=boot, bayes=post).attrs["notes"])

    engel = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
    assert "unequal variance" in get_notes(engel) and "prior" not in get_notes(engel)
    text = get_notes(results["bayes"].fit, priors={SPECIAL_NAME: dist.Normal(0, 0.1)})
    assert "a strong prior" in text and "variance" not in text
    anscombe_iv = jaxreg.datasets.anscombe().query("dataset == 'IV'")
    assert "refits failed" in get_notes(
        jaxreg.fit(jaxreg.Linear(), "x", "y", data=anscombe_iv), "pairs"
    )
    x, y = make_regression_data(d=1)
    bounded = jaxreg.Curve(lambda x, a, b: a + b * x, [1, 2], bounds={"b": (1.1, None)})
    assert "a bound" in get_notes(jaxreg.fit(bounded, x, y))


def test_compare_reports_the_direction_of_dependence_within_groups():
    x = np.tile(np.arange(5.0), 20)
    groups = np.arange(100) // 5
    # All groups have one curvature, so their slopes agree far better than the residuals suggest.
    y = x + (x - 2) ** 2 + np.random.default_rng(0).normal(0, 0.1, 100)
    fit = jaxreg.fit(jaxreg.Linear(), x, y, groups=groups)
    post = jaxreg.posterior(fit, group_effects="random", seed=0)
    assert "groups agree more closely" in jaxreg.compare(fit=fit, bayes=post).attrs["notes"][0]


def test_compare_distinguishes_within_and_between_slopes_only_if_they_differ(rng):
    groups = np.arange(100) // 5
    group_x = rng.normal(size=20)[groups]
    within_x = np.tile(np.arange(5.0), 20)
    y = within_x + 5 * group_x + rng.normal(size=100)
    for x, expected in ((within_x, False), (within_x + group_x, True)):
        fit = jaxreg.fit(jaxreg.Linear(), x, y, groups=groups)
        post = jaxreg.posterior(fit, group_effects="random", seed=0)
        notes = jaxreg.compare(fit=fit, bayes=post).attrs["notes"]
        assert ("different questions" in notes[-1]) == expected


def test_corner_contours_enclose_their_probability_under_strong_correlation(results):
    grid = jaxreg.plots.corner(bayes=results["bayes"], truth=[-999, 1])
    contours = grid[1, 0].collections[0]
    to_data = contours.get_transform() - grid[1, 0].transData
    draws = results["bayes"].draws
    enclosed_fractions = [
        np.mean(
            np.any(
                [
                    Path(polygon).contains_points(to_data.inverted().transform(draws))
                    for polygon in path.to_polygons()
                ],
                axis=0,
            )
        )
        for path in contours.get_paths()
        if len(path.vertices) > 20
    ]
    assert_allclose(sorted(enclosed_fractions), [0.68, 0.95], atol=0.04)
    assert SPECIAL_NAME in grid[1, 1].get_xlabel()


@pytest.mark.parametrize("k", [1, 2, 5])
def test_corner_labels_do_not_overlap(k):
    x, y = make_regression_data(d=k)
    columns = {f"a rather long column name {j}": x[:, j] * 10.0 ** (7 * j - 9) for j in range(k)}
    boot = jaxreg.bootstrap(
        jaxreg.fit(jaxreg.Linear(intercept=False), columns, y + 1e6 * x[:, 0]), 999, seed=0
    )
    grid = jaxreg.plots.corner(boot)
    figure = grid[0, 0].figure
    panels = [ax for ax in grid.flat if ax.get_visible()]
    figure.draw_without_rendering()
    texts = [t for ax in panels for t in (ax.xaxis.label, ax.yaxis.label, *ax.get_yticklabels())]
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    boxes += [grid[0, 0].get_legend().get_window_extent()]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)


def test_overlay_plots_show_the_values_of_each_result(results):
    post = results["bayes"]
    lines = jaxreg.plots.forest(**results)[1].lines
    assert any(np.array_equal(line.get_xdata(), post.interval()[1]) for line in lines)
    assert_allclose(jaxreg.plots.trace(post)[1].lines[1].get_ydata(), post[SPECIAL_NAME][1000:2000])
    grid, lower = jaxreg.plots.bands(post.fit, bayes=post).lines[2].get_data()
    assert_allclose(lower, post.predict(grid).confidence_band()[:, 0])
    observed = jaxreg.plots.predictive(post).lines[-1].get_xdata()
    assert_allclose(observed, np.sort(post.fit.fitted + post.fit.residuals))


@pytest.mark.parametrize("label", ["bootstrap", "bayes"])
def test_prediction_at_no_points_is_empty(results, label):
    prediction = results[label].predict(np.empty(0))
    assert prediction.prediction_band().shape == (0, 2)
    assert prediction.confidence_band(simultaneous=True).shape == (0, 2)
