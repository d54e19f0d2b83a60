"""Linear fits against NIST's certified values and results from R."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg

NIST_DATASETS = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST_DATASETS += [f"Wampler{k}" for k in range(1, 6)]
CLASSIC_DATASETS = {
    "cars": (["speed"], "dist"),
    "duncan": (["income", "education"], "prestige"),
    "stackloss": (["air_flow", "water_temp", "acid_conc"], "stack_loss"),
    "petersen": (["x"], "y"),
}


@pytest.fixture
def fit_classic(reference):
    def fit_dataset(name, covariance="classical", **options):
        table = reference(f"classics/{name}.csv")
        return jaxreg.fit(
            jaxreg.Linear(), *CLASSIC_DATASETS[name], data=table, covariance=covariance, **options
        )

    return fit_dataset


@pytest.mark.parametrize("name", NIST_DATASETS)
def test_nist_sets_have_12_correct_digits_in_any_row_order(reference, rng, name):
    case = reference(f"nist/linear/{name}.json")
    x = np.array(case["x"])
    y = np.array(case["y"])
    model = jaxreg.Linear(intercept=case["intercept"])
    if x.shape[1] == 1 and case["degree"] > 1:
        model = jaxreg.Polynomial(case["degree"])
    for order in (np.arange(len(y)), *(rng.permutation(len(y)) for _ in range(5))):
        fit = jaxreg.fit(model, x[order], y[order], covariance="classical")
        assert_allclose(fit.params, case["certified_params"], rtol=1e-12)
        assert_allclose(fit.stderr, case["certified_sd"], rtol=1e-12)
        assert_allclose(fit.noise_sd, case["residual_sd"], rtol=1e-12)
        assert_allclose(fit.r2, case["r2"], rtol=1e-12)


@pytest.mark.parametrize("name", CLASSIC_DATASETS)
def test_fit_and_robust_stderr_match_r(reference, fit_classic, name):
    fit = fit_classic(name)
    r_results = reference(f"classics/{name}.json")["ols"]
    actual = {"coef": fit.params, "se": fit.stderr, "ci95": fit.interval(), "r2": fit.r2}
    actual |= {"vcov": fit.covariance(), "sigma": fit.noise_sd, "loglik": fit.log_likelihood}
    actual |= {"aic": fit.aic, "bic": fit.bic, "p": fit.summary()["p_value"]}
    actual |= {"loo_mse": jaxreg.loo(fit).scores()["rmse"] ** 2}
    for key, value in actual.items():
        assert_allclose(value, r_results[key], rtol=1e-9, err_msg=key)
    for kind, expected in r_results["se_hc"].items():
        assert_allclose(np.sqrt(np.diag(fit.covariance(kind.lower()))), expected, rtol=1e-10)


@pytest.mark.parametrize("groups", ["firm", "year"])
def test_cluster_stderr_matches_r(reference, fit_classic, groups):
    expected = reference("classics/petersen.json")["cluster_se"][groups]
    assert_allclose(fit_classic("petersen", "cluster", groups=groups).stderr, expected, rtol=1e-10)


def test_bands_and_influence_match_r(reference, fit_classic):
    r_results = reference("classics/cars.json")
    prediction = fit_classic("cars").predict(r_results["predict"]["speed"])
    assert_allclose(
        prediction.confidence_band(), np.array(r_results["predict"]["confidence95"])[:, 1:]
    )
    assert_allclose(
        prediction.prediction_band(), np.array(r_results["predict"]["prediction95"])[:, 1:]
    )
    loo = jaxreg.loo(fit_classic("duncan"))
    r_results = reference("classics/duncan.json")["ols"]
    assert_allclose(loo.leverage, r_results["leverage"], rtol=1e-10)
    assert_allclose(loo.cooks_distance, r_results["cooks_distance"], rtol=1e-9)


@pytest.mark.parametrize("name", ["cars", "duncan"])
def test_replayed_resamples_match_r_replicates_and_intervals(reference, fit_classic, name):
    r_results = reference(f"classics/{name}_boot.json")
    indices = reference(f"classics/{name}_boot_indices.csv", header=None)
    boot = jaxreg.bootstrap(fit_classic(name), indices=indices)
    assert_allclose(boot.draws, r_results["replicates"], rtol=1e-10)
    assert_allclose(boot.bias, r_results["bias"], rtol=1e-9)
    assert_allclose(boot.stderr, r_results["se"], rtol=1e-10)
    for expected in r_results["r_boot_ci"]:
        level = expected["level"]
        for method, r_method in {
            "percentile": "perc",
            "basic": "basic",
            "normal": "norm",
            "bca": "bca",
        }.items():
            assert_allclose(boot.interval(level, method=method), expected[r_method], rtol=1e-9)
        studentized = boot.interval(level, method="studentized", covariance="classical")
        assert_allclose(studentized, expected["stud"], rtol=1e-9)


def test_bundled_data_equal_r_copies(reference):
    stackloss = reference("classics/stackloss.csv")
    assert_allclose(jaxreg.datasets.stackloss()[stackloss.columns], stackloss)
    assert_allclose(jaxreg.datasets.engel(), reference("classics/engel.csv"), rtol=1e-10)
    assert jaxreg.datasets.puromycin().equals(reference("classics/puromycin.csv"))
    co2 = reference("classics/co2_monthly.csv")[["year", "month", "t", "co2"]]
    assert_allclose(jaxreg.datasets.co2(), co2, rtol=0, atol=1e-4)
