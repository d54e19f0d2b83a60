"""Effects and inverse prediction with absorbed effects, against the same fit with indicators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear, families, plots


def fit_both_ways(table, terms, family):
    data = table.assign(firm=np.arange(240) // 12, year=np.arange(240) % 4)
    return [
        jaxreg.fit(Linear(f"{terms} {effects}", family=family), data=data, covariance="classical")
        for effects in ("| firm + year", "+ C(firm) + C(year)")
    ]


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("y", families.Gaussian()),
        ("count", families.Poisson()),
    ],
)
@pytest.mark.extended
def test_marginal_effects_match_those_with_indicators(table, response, family):
    absorbed, explicit = fit_both_ways(table, f"{response} ~ x * site + log(z) + flag", family)
    effects = absorbed.marginal_effects()
    expected = explicit.marginal_effects(["x", "site", "z", "flag"])
    assert effects.names == expected.names
    assert_allclose(effects.params, expected.params, rtol=1e-6)
    assert_allclose(effects.covariance(), expected.covariance(), rtol=1e-5)
    boot = jaxreg.bootstrap(absorbed, 999, scheme="parametric", seed=0).marginal_effects()
    assert_allclose(boot.stderr, effects.stderr, rtol=0.12)
    assert_allclose(np.diff(boot.interval()), np.diff(effects.interval()), rtol=0.15)
    with pytest.raises(ValueError, match="'firm', whose effect is absorbed"):
        absorbed.marginal_effects("firm")


@pytest.mark.extended
def test_robust_errors_of_count_effects_match_those_with_indicators(table):
    rng = np.random.default_rng(0)
    rows = np.arange(240)
    data = table.assign(firm=rows // 12, year=rows % 4, region=rng.integers(15, size=240))
    data["count"] = rng.poisson(np.exp(2 + 0.8 * data.x) * rng.gamma(2, 0.5, 240))
    absorbed, explicit = (
        jaxreg.fit(
            Linear(f"count ~ x + flag {effects}", family=families.Poisson()),
            data=data,
            groups="region",
        ).marginal_effects(["x", "flag"])
        for effects in ("| firm + year", "+ C(firm) + C(year)")
    )
    for kind in ("auto", "hc0", "hc1", "hc2", "hc3", "cluster", "cr3"):
        assert_allclose(absorbed.covariance(kind), explicit.covariance(kind), rtol=1e-5)


@pytest.mark.extended
def test_inversion_and_plot_match_those_with_indicators(table):
    fits = fit_both_ways(table, "y ~ x", families.Gaussian())
    at = {"firm": 3, "year": 1}
    absorbed, explicit = (fit.invert([0, 1], at=at, replicates=9) for fit in fits)
    assert_allclose(absorbed.interval(), explicit.interval(), rtol=1e-7)
    assert_allclose(absorbed.covariance(), explicit.covariance(), rtol=1e-7)
    boot = jaxreg.bootstrap(fits[0], 1999, seed=0).invert([0, 1], at=at, replicates=9)
    assert_allclose(boot.stderr, absorbed.stderr, rtol=0.15)
    with pytest.raises(ValueError, match="without a value are 'x', 'firm', 'year'"):
        fits[0].invert(0)
    grid, curve = plots.effect(fits[0], "x", at=at).lines[0].get_data()
    assert_allclose(curve, fits[1].predict({"x": grid, **at}).mean)
    assert "firm = " in plots.effect(fits[0], "x").get_title("left")
