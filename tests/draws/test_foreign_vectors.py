"""Matching a vector of coefficients, as a plain PyMC model has, by its labels."""

from jaxreg.draws.foreign_names import match_variables


def test_a_vector_takes_the_names_in_its_labels_unless_another_has_them_too():
    known_names = ["intercept", "u", "v"]
    variables = {"intercept": [], "beta": [["v", "u"]]}
    assert match_variables(variables, known_names)["beta"] == ["v", "u"]
    ambiguous = match_variables(variables | {"scale": [["u", "v"]]}, known_names)
    assert ambiguous["beta"] == ["beta[v]", "beta[u]"]
