"""`compare` names the cause that a simulation put in the data, and its remedy."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import jaxreg
from jaxreg import Linear
from jaxreg.families import Poisson

X, Z, NOISE = np.random.default_rng(0).normal(size=(3, 300))
TIME = np.arange(300) / 100
TABLE = pd.DataFrame({"x": X, "z": Z, "time": TIME, "site": np.where(Z > 1.2, "b", "a")})
CASES = {
    "mean": ("x + z", (9 + X + Z) * (1 + (9 + X + Z) ** 3 * NOISE / 2e4), "Power()"),
    "column": ("x + z", 20 + 3 * X + NOISE * np.exp(Z), 'LogLinear("~ z")'),
    "category": ("x + site", 20 + X + NOISE * np.where(Z > 1.2, 5, 1), 'LogLinear("~ site")'),
    "both ends": ("x", X + NOISE * X, 'LogLinear("~ poly(x, 2)")'),
    "series": ("time", TIME + lfilter([1], [1, -0.7], NOISE), "AR()"),
}


def get_notes(model, y, **options):
    """Compare the default errors with those of the stated model, which a posterior shares."""
    fits = (
        jaxreg.fit(model, data=TABLE.assign(y=y), covariance=kind, **options)
        for kind in ("auto", "classical")
    )
    table = jaxreg.compare(**dict(zip(("default", "stated"), fits, strict=True)))
    return " ".join(table.attrs["notes"])


@pytest.mark.parametrize(("terms", "y", "noise_model"), CASES.values(), ids=CASES)
def test_the_remedy_is_the_noise_model_of_the_simulation(terms, y, noise_model):
    notes = get_notes(Linear(f"y ~ {terms}"), y)
    assert "Likely cause" in notes and f"`noise=jaxreg.noise.{noise_model}`" in notes
    assert notes.count("noise=") == 1


def test_engel_needs_noise_that_follows_the_mean():
    fit = jaxreg.fit(Linear(), "income", "food", data=jaxreg.datasets.engel())
    assert "`noise=jaxreg.noise.Power()`" in jaxreg.compare(fit=fit).attrs["notes"][0]


def test_error_bars_that_are_too_small_are_reported_although_the_results_agree():
    notes = get_notes(Linear("y ~ x"), 2 * NOISE, sigma=1)
    assert "agrees" in notes and "noise.Extra()" in notes
    assert get_notes(Linear("y ~ x"), NOISE, sigma=1) == "stated agrees with default."


def test_a_slope_that_varies_between_groups_is_named(rng):
    groups = np.arange(300) // 15
    y = NOISE + rng.normal(size=20)[groups]
    assert "slope" not in get_notes(Linear("y ~ x + z"), y, groups=groups)
    notes = get_notes(Linear("y ~ x + z"), y + rng.normal(size=20)[groups] * Z, groups=groups)
    assert "a missing random slope, as the coefficient of z" in notes
    assert '`jaxreg.posterior(fit, group_effects="1 + z")`' in notes


@pytest.mark.extended
def test_overdispersed_counts_need_another_family(rng):
    notes = get_notes(Linear("y ~ x", family=Poisson()), rng.negative_binomial(1, 0.2, 300))
    assert "overdispersion" in notes and "NegativeBinomial()" in notes


def test_a_saved_result_keeps_its_cause(tmp_path):
    fit = jaxreg.fit(Linear(), X[:40], NOISE[:40] * 3, sigma=1)
    boot = jaxreg.bootstrap(fit, 99, seed=0)
    jaxreg.save(boot, tmp_path / "boot.npz")
    notes = jaxreg.compare(bootstrap=jaxreg.load(tmp_path / "boot.npz")).attrs["notes"]
    assert notes == jaxreg.compare(bootstrap=boot).attrs["notes"] and "Extra()" in notes[0]


def test_the_sandwich_row_is_the_default_interval_wherever_that_is_a_sandwich(rng):
    stack = np.array([CASES["series"][1], *rng.normal(TIME, size=(4, 300))])
    fits = jaxreg.fit_many(Linear(), TIME, stack)
    assert {"hac", "classical"} <= set(fits.covariance_kind)
    expected = [
        fits[index].interval(covariance="hc3" if kind == "classical" else None)
        for index, kind in enumerate(fits.covariance_kind)
    ]
    actual = jaxreg.compare(fit=fits).xs("sandwich", level="method")[["lower", "upper"]]
    np.testing.assert_allclose(actual, np.concatenate(expected))


def test_a_cause_is_stated_once_and_a_misfit_names_its_fit():
    y = CASES["series"][1]
    default = jaxreg.fit(Linear(), TIME, y)
    stated = jaxreg.fit(Linear(), TIME, y, covariance="classical")
    notes = " ".join(jaxreg.compare(default=default, a=stated, b=stated).attrs["notes"])
    assert notes.count("AR()") == 1 and "allowances" not in notes
    assert notes.endswith("The likely cause is the same.")
    notes = jaxreg.compare(line=default, other=jaxreg.fit(Linear(), TIME, 2 * y)).attrs["notes"]
    assert notes[-1].startswith("The residuals of the fit of line show serial correlation")


def test_extreme_draws_do_not_mask_a_shift():
    fit = jaxreg.fit(Linear(), X[:40], NOISE[:40] * 3, sigma=1)
    boot = jaxreg.bootstrap(fit, 999, seed=0)
    cutoff = np.quantile(boot["x"], 0.995)
    first, second = (
        boot.derive(lambda p, offset=offset: {"q": p["x"] + offset + 1e9 * (p["x"] > cutoff)})
        for offset in (0, 1)
    )
    half_range = np.ptp(np.quantile(boot["x"], [0.025, 0.975])) / 2
    shift = jaxreg.compare(first=first, second=second).loc[("q", "second"), "shift"]
    assert shift == pytest.approx(1 / half_range, rel=0.05)


def test_parameters_that_a_result_lacks_are_named():
    table = TABLE.assign(y=NOISE)
    full, reduced = (jaxreg.fit(Linear(f"y ~ {terms}"), data=table) for terms in ("x + z", "x"))
    notes = jaxreg.compare(full=full, reduced=reduced).attrs["notes"]
    assert "Not compared, since some result lacks them: z." in notes
