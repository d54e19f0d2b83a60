"""The names, settings and errors of composite curves. Nothing here is compiled."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Curve, curves, families
from jaxreg.studies import Analytic
from jaxreg.studies.identity import compute_identity
from tests.composites.helpers import TRUTH, X, compute_spectrum, make_model


def compute_line(x, a, b):
    return a + b * x


def list_free_names(curve):
    return repr(curve).partition(": ")[2].rstrip(")").split(", ")


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (make_model(), "a_height a_center a_width b_height b_center b_width c0 c1"),
        (curves.gaussian_peak(prefix="a_"), "a_height a_center a_width a_offset"),
        (
            curves.lorentzian_peak() + curves.exponential_decay(),
            "height center width amplitude rate offset",
        ),
        (curves.exponential_decay() + curves.polynomial(0), "amplitude rate c0"),
        (
            sum(curves.exponential_decay(prefix=prefix) for prefix in ("a_", "b_")),
            "a_amplitude a_rate a_offset b_amplitude b_rate",
        ),
        (
            curves.power_law() * Curve(compute_line, [1, 0], prefix="k_", fixed={"a": 1}),
            "amplitude exponent k_b",
        ),
        (
            Curve(make_model(), prefix="s_", fixed={"c1": 0}, tied={"b_width": lambda p: 1.0}),
            "s_a_height s_a_center s_a_width s_b_height s_b_center s_c0",
        ),
    ],
)
def test_a_sum_keeps_one_free_constant_and_prefixes_rename_parameters(curve, expected):
    assert list_free_names(curve) == expected.split()
    assert list_free_names(dataclasses.replace(curve)) == expected.split()


@jax.enable_x64(True)
def test_the_function_follows_the_expression_and_the_ties():
    assert_allclose(make_model().f(X, *TRUTH), compute_spectrum(X, *TRUTH), rtol=1e-14)
    line = Curve(compute_line, [0, 0], prefix="k_")
    nested = (make_model() * line + curves.power_law()).f
    expected = compute_spectrum(X, *TRUTH) * (2 + 3 * X) + 4 * X**2
    assert_allclose(nested(X, *TRUTH, 2, 3, amplitude=4, exponent=2), expected, rtol=1e-14)
    # A term's tie reads its own names without the prefix, and may read a tied parameter.
    ties = {"width": lambda p: p["center"] - 4.4, "b_center": lambda p: p["a_center"] + 1.5}
    tied = pickle.loads(pickle.dumps(make_model(second={"tied": ties})))
    assert_allclose(tied.f(X, *np.delete(TRUTH, [4, 5])), compute_spectrum(X, *TRUTH), rtol=1e-13)


def test_a_family_and_its_range_apply_to_the_whole_sum():
    peak = curves.gaussian_peak(family=families.Poisson())
    model = peak + curves.polynomial(0)
    assert model.family == families.Poisson() and model.bounds["c0"] == (0, np.inf)
    with pytest.raises(ValueError, match="differ in `family`"):
        peak + curves.polynomial(0, family=families.Huber())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: curves.gaussian_peak() + curves.voigt_peak(), "'height', 'center'.*prefix"),
        (lambda: curves.polynomial(1) * curves.polynomial(0), "named 'c0'"),
        (
            lambda: Curve(
                make_model(), tied={"a_width": lambda p: p["c0"], "c0": lambda p: p["a_width"]}
            ),
            "cycle: 'a_width' -> 'c0' -> 'a_width'",
        ),
        (lambda: Curve(compute_line, [1], tied={"b": lambda p: p["b"]}), "cycle: 'b' -> 'b'"),
        (
            lambda: make_model(
                {"tied": {"width": lambda p: p["b_width"]}},
                {"tied": {"width": lambda p: p["a_width"]}},
            ),
            "cycle: 'a_width' -> 'b_width' -> 'a_width'",
        ),
        (lambda: Curve(compute_line, [1], tied={"b": lambda p: p["c"]}), r"\['b'\]` reads 'c'"),
        (
            lambda: jaxreg.fit(make_model({"tied": {"width": lambda p: p["z_width"]}}), X, X),
            "reads 'z_width'",
        ),
        (lambda: Curve(make_model(), tied={"width": lambda p: 1}), "`tied` names 'width'"),
        (lambda: Curve(make_model(), tied={"c1": "c0"}), "must be a function"),
        (lambda: Curve(make_model(), tied={"c1": lambda p: [1, 2]}), "must return one number"),
        (lambda: curves.power_law(tied={"exponent": abs}, fixed={"exponent": 1}), "fixed and tied"),
        (lambda: curves.voigt_peak(start={"centre": 1}), "`start` names 'centre'"),
        (lambda: curves.voigt_peak(start={"fraction": 2}), "'fraction' is outside its bounds"),
        (lambda: curves.voigt_peak(start={"center": np.nan}), "'center' must be finite"),
        (lambda: Curve(compute_line, {"a": 1}, prefix="k_"), "needs a value for k_b"),
        (lambda: curves.hill(prefix=1), "`prefix` must be text"),
        (lambda: curves.polynomial(21), "`degree` is limited"),
        (lambda: curves.polynomial(1, origin=np.inf), "`origin` must be a finite"),
        (lambda: curves.hill() + 1, "unsupported operand"),
        (lambda: jaxreg.fit(curves.hill(), X - 1, X), "doses of 0 or more"),
        (lambda: jaxreg.fit(make_model(), np.c_[X, X**2], X), "one predictor"),
        (lambda: jaxreg.fit(jaxreg.Linear(), X, X**2).components(X), "needs a `Curve`"),
        (lambda: jaxreg.fit(jaxreg.Linear(), X, X**2).peaks(), "needs a model with a peak"),
    ],
)
def test_invalid_input_raises_an_error_that_names_it(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_a_study_distinguishes_every_part_of_a_composite():
    def make_models():
        yield make_model()
        yield make_model({"start": {"center": 3}})
        yield make_model({"start": {"center": 4}})
        yield make_model() * curves.power_law()
        yield make_model() + curves.power_law()
        yield curves.gaussian_peak() + curves.polynomial(1)
        yield curves.lorentzian_peak() + curves.polynomial(1)
        yield curves.lorentzian_peak() + curves.polynomial(1, origin=2)
        for ratio in (1, 2):
            yield Curve(make_model(), tied={"c1": lambda p, ratio=ratio: ratio * p["c0"]})
            yield make_model() + Curve(lambda x, k, r=ratio: k * jnp.sin(r * x), {"k": 1})

    first, second = ([str(compute_identity(Analytic(m))) for m in make_models()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)
    assert compute_identity(Analytic(make_model()))["rules"]["curve_search"] == 2
