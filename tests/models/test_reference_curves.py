"""Nonlinear fits against NIST's certified values and results from R."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg

NIST_PROBLEMS = """Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1 Gauss2 Gauss3
Hahn1 Kirby2 Lanczos1 Lanczos2 Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson
Rat42 Rat43 Roszman1 Thurber"""


@pytest.mark.parametrize("name", NIST_PROBLEMS.split())
def test_nist_problems_have_9_correct_digits_from_both_starts_in_any_units(reference, name):
    case = reference(f"nist/nonlinear/{name}.json")
    x = np.array(case["x"])
    y = np.array(case["y"])
    param_count = len(case["start1"])
    y = np.log(y) if name == "Nelson" else y
    formula = case["model"].replace("x1", "x[:, 0]").replace("x2", "x[:, 1]")
    f = eval(
        f"lambda x, {', '.join(f'b{j + 1}' for j in range(param_count))}: {formula}",
        dict(vars(jnp)),
    )

    def evaluate_in_units(x, x_unit, y_unit, b_unit, *b):
        return y_unit * f(x / x_unit, b[0] / b_unit, *b[1:])

    for units in ([1, 1, 1], [3e-7, 7e8, 1.3e-11]):
        fixed = dict(zip(("x_unit", "y_unit", "b_unit"), units, strict=True))
        scale = np.append(units[2], np.ones(param_count - 1))
        for start in (case["start1"], case["start2"]):
            start = fixed | {f"b{j}": value for j, value in enumerate(start * scale)}
            fit = jaxreg.fit(
                jaxreg.Curve(evaluate_in_units, start, fixed=fixed),
                x * units[0],
                y * units[1],
                covariance="classical",
            )
            assert_allclose(fit.params / scale, case["certified_params"], rtol=1e-9)
            # The residuals of Lanczos1 are as small as the rounding error of its data.
            if name != "Lanczos1":
                assert_allclose(fit.stderr / scale, case["certified_sd"], rtol=1e-8)


@pytest.mark.parametrize("state", ["treated", "untreated"])
def test_puromycin_matches_r(reference, state):
    r_results = reference("classics/puromycin.json")[state]
    table = jaxreg.datasets.puromycin()
    fit = jaxreg.fit(
        jaxreg.curves.michaelis_menten(), "conc", "rate", data=table[table["state"] == state]
    )
    for actual, key in [
        (fit.params, "coef"),
        (fit.covariance(), "vcov"),
        (fit.noise_sd, "sigma"),
        (fit.aic, "aic"),
    ]:
        assert_allclose(actual, r_results[key], rtol=1e-7)
    # R interpolates its profile by splines, to about 4 digits.
    assert_allclose(fit.interval(method="profile"), r_results["ci95_profile"], rtol=3e-4)
