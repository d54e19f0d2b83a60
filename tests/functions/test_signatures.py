"""Which arguments of a function are parameters."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.functions.helpers import START, X, Y, evaluate_decay, fit_curve, fit_with_scipy

VALUES = {"a": 1, "k": 1, "c": 0}


def hold_last(t, a, k, c, temperature=298.0, unit="K"):
    assert unit == "K"
    return evaluate_decay(t, a * temperature / 298, k, c)


def hold_middle(t, a, temperature=298.0, k=5.0, *, c):
    return hold_last(t, a, k, c, temperature)


def take_keywords(x, **p):
    return evaluate_decay(x, p["a"], p["k"], p["c"])


@pytest.mark.parametrize(
    ("f", "start"),
    [
        (hold_last, START),
        (hold_last, VALUES),
        (hold_middle, VALUES),
        (take_keywords, VALUES),
        (lambda x, a=9, k=9, c=9: evaluate_decay(x, a, k, c), START),
        (partial(hold_last, temperature=298), START),
        (lambda x, a, k, c, t=298.0: hold_last(x, a, k, c, t), lambda x, y, weights: VALUES),
    ],
)
def test_defaults_are_held_and_keywords_are_passed(f, start):
    fit = fit_curve(f, start=start)
    assert fit.names == ("a", "k", "c")
    assert_allclose(fit.params, fit_with_scipy(evaluate_decay, X, Y, START)[0], rtol=1e-7)


def test_default_is_replaced_by_fixed_or_freed_by_start():
    a, *others = fit_with_scipy(evaluate_decay, X, Y, START)[0]
    fit = fit_curve(hold_last, fixed={"temperature": 596})
    assert_allclose(fit.params, [a / 2, *others], rtol=1e-7)
    fit = fit_curve(hold_last, start={"k": 1, "c": 0, "temperature": 100}, fixed={"a": 1})
    assert_allclose(fit.params, [*others, 298 * a], rtol=1e-7)


def test_keyword_function_takes_a_prefix():
    model = jaxreg.Curve(take_keywords, {"a": 2, "b_k": 3, "c": 4}, prefix="b_")
    assert_allclose(model.f(X, 2, 3, 4), 2 * np.exp(-3 * X) + 4)
    assert list(model.start) == ["b_a", "b_k", "b_c"]


def test_keyword_function_needs_a_dict():
    with pytest.raises(ValueError, match="must be a dict"):
        jaxreg.Curve(take_keywords, START)
