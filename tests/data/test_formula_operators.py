"""Interactions expand as in formulaic, and an expansion above the term limit raises."""

import string

import formulaic
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxreg
from jaxreg.data.formula_operators import BOUNDED_PARSER

FORMULAS = st.recursive(
    st.sampled_from(["a", "b", "(c + a)", "(d + c + b)"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+:*"), inner)
        | st.builds("({}**{})".format, inner, st.integers(1, 4))
    ),
    max_leaves=4,
)


@given(FORMULAS)
def test_terms_and_their_order_equal_those_of_formulaic(formula):
    actual = formulaic.Formula.from_spec(formula, parser=BOUNDED_PARSER)
    assert list(map(str, actual)) == list(map(str, formulaic.Formula(formula)))


def test_high_power_of_few_variables_gives_each_subset_once():
    terms = formulaic.Formula.from_spec("(a+b+c+d+e+f+g+h+i+j)**1000000000", parser=BOUNDED_PARSER)
    assert len(terms) == 2**10


@pytest.mark.parametrize("formula", ["y ~ .**10", "y ~ " + "*".join(string.ascii_uppercase)])
def test_expansion_above_term_limit_raises(formula):
    table = dict.fromkeys(["y", *string.ascii_uppercase], np.arange(5.0))
    with pytest.raises(ValueError, match="expands to over"):
        jaxreg.fit(jaxreg.Linear(formula), data=table)


@pytest.mark.parametrize("exponent", ["00", "1.5", "b"])
def test_exponent_must_be_a_positive_integer(exponent):
    table = dict.fromkeys("yab", np.arange(5.0))
    with pytest.raises(ValueError, match="positive integer"):
        jaxreg.fit(jaxreg.Linear(f"y ~ (a + b)**{exponent}"), data=table)
