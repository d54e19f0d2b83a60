"""The precision, alignment and labels of printed tables."""

import html
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear
from jaxreg.reports import build_summary
from jaxreg.reports.numbers import format_estimate, format_number, format_percent
from tests.helpers import make_regression_data

X = np.arange(30.0)
NOISE = np.random.default_rng(0).normal(size=30)


def parse_text(result):
    """Return the cells of each column of a table with a single-level index, with their offsets."""
    _, header, *lines = repr(result).splitlines()
    rows = [list(re.finditer(r"\S+", line))[1:] for line in lines[: len(result.summary())]]
    return dict(zip(header.split(), zip(*rows, strict=True), strict=True))


@given(st.floats(-10, 10), st.floats(1, 10), st.integers(-60, 60), st.integers(-3, 11))
def test_an_estimate_is_rounded_at_the_second_digit_of_its_error(value, error, power, ratio):
    value *= 10.0 ** (power + ratio)
    error *= 10.0**power
    printed = Decimal(format_estimate(value, error))
    assert abs(printed - Decimal(value)) <= Decimal(0.051 * error)
    assert printed % Decimal(1).scaleb(Decimal(f"{error:.1e}").adjusted() - 1) == 0
    assert len(format_estimate(value, error)) < 24


def test_formatting_of_zero_nan_infinity_and_extreme_fractions():
    assert format_estimate(-0.001, 1.0) == "0.0" and format_estimate(2459000.52, 0) == "2459000.52"
    assert [format_estimate(value, 1.0) for value in (np.nan, -np.inf)] == ["NaN", "-inf"]
    assert format_estimate(2459000.5, np.nan) == "2459000.5"
    assert format_number(1 - 3e-9) == "0.999999997" and format_percent(1e-4) == "0.010%"


def test_text_and_html_show_the_same_aligned_digits():
    fit = jaxreg.fit(Linear(), X, 2459000.5199 + 1e-3 * NOISE, sigma=1e-3)
    columns = parse_text(fit)
    summary = fit.summary()
    for name in ("estimate", "stderr", "lower", "upper"):
        printed = np.array([cell[0] for cell in columns[name]], float)
        assert (np.abs(printed - summary[name]) < 0.05 * summary["stderr"]).all()
        assert len({cell.start() + cell[0].index(".") for cell in columns[name]}) == 1
    cells = [html.unescape(cell) for cell in re.findall("<td>(.*?)</td>", fit._repr_html_())]
    first_row, second_row = np.reshape(cells, (2, -1)).tolist()
    assert [cell.strip() for cell in first_row] == [column[0][0] for column in columns.values()]
    assert first_row[0].index(".") == second_row[0].index(".") and len(first_row[0]) == len(
        second_row[0]
    )


def test_the_statistic_is_z_only_with_infinite_degrees_of_freedom():
    known_noise = jaxreg.fit(Linear(), X, X + NOISE, sigma=1)
    assert "z" in parse_text(known_noise) and "t" not in known_noise.summary()
    assert "t" in known_noise.summary(covariance="hc3")
    assert "t" in parse_text(jaxreg.fit(Linear(), X, X + NOISE))


def test_a_p_value_that_underflows_is_printed_as_a_bound():
    fit = jaxreg.fit(Linear(), X, 100 * X + NOISE, sigma=1)
    intercept, slope = (cell[0] for cell in parse_text(fit)["p_value"])
    assert fit.summary()["p_value"]["x"] == 0 and slope == "<1e-16"
    assert_allclose(float(intercept), fit.summary()["p_value"]["intercept"], rtol=0.05)


def test_printed_prediction_includes_only_available_limits():
    prediction = jaxreg.fit(Linear(), X, X + NOISE).predict([1, 50])
    printed = {
        name: [float(cell[0]) for cell in cells] for name, cells in parse_text(prediction).items()
    }
    assert_allclose([printed["lower"], printed["upper"]], prediction.confidence_band().T, atol=5e-3)
    assert_allclose(printed["prediction_upper"], prediction.prediction_band()[:, 1], atol=5e-3)
    assert_allclose(prediction.summary(0.5)[["lower", "upper"]], prediction.confidence_band(0.5))
    unknown_noise = jaxreg.fit(Linear(), X, X + NOISE, sigma=1 + X).predict([1])
    assert list(parse_text(unknown_noise)) == ["mean", "sd", "lower", "upper"]
    assert "as many parameters as rows" in repr(jaxreg.fit(Linear(), [0, 1], [1, 3]).predict([2]))


def test_precision_is_preserved_with_inflated_stderr_or_unprinted_errors():
    row = {"estimate": 4.512, "stderr": 5825.0, "lower": 2.812, "upper": 11.03}
    text = repr(build_summary(pd.DataFrame([row]), "", {}, []))
    assert text.split()[-4:] == ["4.5", "5800", "2.8", "11.0"]
    errors = pd.DataFrame({"bias_mc_error": [0.002]})
    assert repr(build_summary(pd.DataFrame({"bias": [123.45678]}), "", {}, [], errors)).endswith(
        ".4568"
    )


@pytest.mark.parametrize("dataset_count", [30, 31, 500])
def test_a_long_table_shows_its_first_and_last_rows(dataset_count):
    x, y = make_regression_data(d=1)
    fits = jaxreg.fit_many(Linear(), x.T, y + np.arange(dataset_count)[:, None])
    lines = repr(fits).splitlines()
    assert any("..." in line for line in lines) == (dataset_count > 30)
    index, _, estimate, *_ = lines[-2].split()
    assert int(index) == dataset_count - 1 and abs(float(estimate) - fits.params[-1, 0]) < 0.01


def test_a_row_without_a_test_prints_no_nan():
    rows = {"estimate": [2.0, 0.5], "stderr": 0.5, "t": [4.0, np.nan], "p_value": [0.01, np.nan]}
    *_, tested, untested = repr(build_summary(pd.DataFrame(rows), "", {}, [])).splitlines()
    assert tested.split()[1:] == ["2.00", "0.50", "4.00", "0.010"]
    assert untested.split()[1:] == ["0.50", "0.50"]


@pytest.mark.parametrize("error", [0.0, 3e-17])
def test_a_constant_width_prints_six_digits(error):
    errors = pd.DataFrame({"median_width_mc_error": [error]})
    summary = build_summary(pd.DataFrame({"median_width": [1 / 7]}), "", {}, [], errors)
    assert repr(summary).split()[-1] == "0.142857"


def test_heavy_tailed_sd_does_not_round_away_the_estimate():
    columns = {"estimate": 5.17, "bias": 6.1e6, "stderr": 5.5e8, "lower": 2.4, "upper": 230.0}
    table = build_summary(pd.DataFrame(columns, index=["ec50"]), "", {}, [])
    assert repr(table).split()[-5:] == ["5.2", "6100000", "5.5e+08", "2.4", "230.0"]
    assert r"$5.2 \pm 5.5 \times 10^{8}$" in table.to_latex()


def test_small_estimate_and_its_limits_share_a_notation():
    columns = {"estimate": -3.8e-6, "stderr": 2.5e-6, "lower": -2.4e-5, "upper": 1.65e-5}
    table = build_summary(pd.DataFrame(columns, index=["a"]), "", {}, [])
    assert repr(table).split()[-4:] == ["-3.8e-06", "2.5e-06", "-2.40e-05", "1.65e-05"]
