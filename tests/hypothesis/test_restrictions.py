"""Reading a hypothesis."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.data.restrictions import MAX_RESTRICTIONS, read_restrictions

NAMES = (
    *("intercept", "x", "z", "x:z", "x^2", "C(g)[T.b]", "C(g)[T.c, d]", "vmax[treated]"),
    *("I(x - z)", "CD4+", "2020", "body mass", "bs(x, df=4)[1]"),
)


@pytest.mark.parametrize(
    ("hypothesis", "expected"),
    [
        ("x = z, x:z = -1e-3", [({"x": 1, "z": -1}, 0), ({"x:z": 1}, -0.001)]),
        ("2*(x - z)/4 + 1 == -x^2", [({"x": 0.5, "z": -0.5, "x^2": 1}, -1)]),
        ("-x + z = 2", [({"x": -1, "z": 1}, 2)]),
        ("x - z - x^2 = x - 2*x", [({"x": 2, "z": -1, "x^2": -1}, 0)]),
        ("x = z = 1", [({"x": 1, "z": -1}, 0), ({"z": 1}, 1)]),
        ("C(g)[T.b]-C(g)[T.c, d]", [({"C(g)[T.b]": 1, "C(g)[T.c, d]": -1}, 0)]),
        ("vmax[treated]=I(x-z)", [({"vmax[treated]": 1, "I(x - z)": -1}, 0)]),
        ("CD4+ + `2020` = 2020", [({"CD4+": 1, "2020": 1}, 2020)]),
        ("body mass = bs(x,df=4)[1]", [({"body mass": 1, "bs(x, df=4)[1]": -1}, 0)]),
        (["2020", "x = 1"], [({"2020": 1}, 0), ({"x": 1}, 1)]),
        (["C(g)"], [({"C(g)[T.b]": 1}, 0), ({"C(g)[T.c, d]": 1}, 0)]),
        (["z:x"], [({"x:z": 1}, 0)]),
        ({"x + z": 3}, [({"x": 1, "z": 1}, 3)]),
        ((np.eye(len(NAMES))[1:3], [4, 5]), [({"x": 1}, 4), ({"z": 1}, 5)]),
        ("x = 1e-14 * z, x = 0", [({"x": 1, "z": -1e-14}, 0), ({"x": 1}, 0)]),
    ],
)
def test_hypothesis_gives_its_matrix(hypothesis, expected):
    matrix, values, _ = read_restrictions(hypothesis, NAMES)
    assert_allclose(matrix, [[row.get(name, 0) for name in NAMES] for row, _ in expected])
    assert_allclose(values, [value for _, value in expected])


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("Intercept = 0", "'Intercept', which is not a parameter. Did you mean 'intercept'"),
        ("C(g)[T.q] = 0", r"'C\(g\)\[T.q\]', which is not a parameter"),
        ("z:x = 0", "'z:x', which is not a parameter"),
        ("C(g) = 0", "all the levels"),
        ("1 = 1", "names no parameter"),
        ("x - x = 0", "names no parameter"),
        (
            "x = z, z = 1, 2 * x = 2",
            r"'2 \* x = 2' is redundant: it is implied by 'x = z', 'z = 1'",
        ),
        (["x", "x"], "redundant"),
        ("x = 0, z = 0, x = 1", "'x = 1' contradicts 'x = 0'"),
        ("x * z = 1", "not a linear equation"),
        ("x / 0 = 1", "not a linear equation"),
        ("(x = 1", "not a linear equation"),
        ("x z", "not a linear equation"),
        ("x > 0", "inequality"),
        ("x = 0,", "empty"),
        ("", "empty"),
        ([], "no restriction"),
        ([[1, 0]], "a column for each"),
        ({"x": np.nan}, "finite"),
        (["x"] * (MAX_RESTRICTIONS + 1), "limited to 2,000 restrictions"),
        ("x, " * 10**5 + "x", "limited to 2,000 restrictions"),
        (np.broadcast_to(1.0, (10**10, len(NAMES))), "limited to 2,000 restrictions"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_hypothesis_raises(hypothesis, message):
    with pytest.raises(ValueError, match=message):
        read_restrictions(hypothesis, NAMES)


def test_hypothesis_of_another_type_raises():
    with pytest.raises(TypeError, match="must be text"):
        read_restrictions(3, NAMES)


def test_random_equations_are_read_back():
    rng = np.random.default_rng(0)
    for _ in range(20):
        row, value = rng.normal(size=len(NAMES)) * 10.0 ** rng.integers(-9, 9), rng.normal()
        text = " ".join(f"{c:+.17g} * `{name}`" for c, name in zip(row, NAMES, strict=True))
        matrix, values, _ = read_restrictions(f"{text} = {value}", NAMES)
        assert_allclose([*matrix[0], *values], [*row, value], rtol=1e-15)


@pytest.mark.parametrize(
    ("term", "index"), [("age", 0), ("age:x", 1), ("bs(x, knots=[1, 2])", 2), ("C(dose)", 3)]
)
def test_term_is_found_if_its_name_or_levels_hold_brackets(term, index):
    names = "age[T.(20, 30]]", "age[T.(20, 30]]:x", "bs(x, knots=[1, 2])[1]", "C(dose)[T.[1, 2)]"
    assert_allclose(read_restrictions([term], names).matrix, np.eye(4)[[index]])
