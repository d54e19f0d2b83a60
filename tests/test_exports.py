"""Summaries as LaTeX and Markdown."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxreg
from jaxreg.reports.numbers import format_measurement


@pytest.fixture(scope="module")
def mean_fit():
    # The mean is 2903.1, and its standard error is 1.23 / √4.
    y = 2903.1 + np.array([-1.0, 1, -2, 2])
    return jaxreg.fit(jaxreg.Polynomial(0), np.arange(4), y, sigma=1.23)


def test_markdown_has_the_estimate_beside_its_error(mean_fit):
    header, _, row = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in mean_fit.summary().to_markdown().splitlines()
    )
    assert header[:4] == ["parameter", "estimate", "lower", "upper"]
    assert row[:4] == ["intercept", "2903.1 ± 0.6", "2901.9", "2904.3"]


def test_latex_is_written_to_a_file_with_pandas_options(mean_fit, tmp_path):
    mean_fit.summary().to_latex(tmp_path / "table.tex", caption="Center")
    text = (tmp_path / "table.tex").read_text()
    assert r"intercept & $2903.1 \pm 0.6$ & $2901.9$ & $2904.3$" in text
    assert r"\caption{Center}" in text
    assert "2903.100 & 0.615" in mean_fit.summary().to_latex(float_format="%.3f")


def test_names_stay_text():
    name = r"$a_1$ | <b>50%</b> \input{x} *y*"
    x = pd.DataFrame({name: [0.0, 1, 2, 3]})
    summary = jaxreg.fit(jaxreg.Linear(), x, [1, 2, 2, 4]).summary()
    assert r"\$a_1\$ \| \<b\>50%\</b\> \\input{x} \*y\*" in summary.to_markdown()
    latex = summary.to_latex()
    assert r"\$a\_1\$ \textbar{} \textless{}b\textgreater{}50\%" in latex
    assert r"\input" not in latex


def test_every_row_of_a_long_stack_is_exported():
    y = np.random.default_rng(0).normal(size=(40, 6))
    text = jaxreg.fit_many(jaxreg.Linear(), np.arange(6), y).summary().to_markdown()
    assert text.count("±") == 80


@settings(derandomize=True, max_examples=300)
@given(st.floats(-1e6, 1e6), st.floats(1, 10), st.integers(-20, 20))
def test_measurement_reads_back_within_its_rounding(ratio, mantissa, exponent):
    error = mantissa * 10.0**exponent
    text = format_measurement(ratio * error, error)
    value_text, error_text, power = re.fullmatch(r"\(?(\S+) ± ([\d.]+)\)?(e.+)?", text).groups("")
    assert float(error_text + power) == pytest.approx(error, rel=0.15, abs=0)
    assert float(value_text + power) == pytest.approx(ratio * error, rel=0, abs=0.15 * error)
    assert len(error_text.replace(".", "").strip("0")) <= 2
