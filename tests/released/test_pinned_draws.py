"""A seed reproduces the draws of the release, for every scheme, model and family."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.helpers import RELEASED_SCHEMES
from tests.released import cases

with np.load(cases.FIXTURE_DIRECTORY / "pinned_draws.npz") as archive:
    PINNED_DRAWS = dict(archive)


def test_every_scheme_and_fit_is_pinned():
    fit_names, schemes = zip(*map(str.split, PINNED_DRAWS), strict=True)
    assert set(fit_names) == set(cases.FITS)
    assert set(schemes) >= set(RELEASED_SCHEMES)


def mark_label(label):
    is_quick = label.split()[0] in ("linear", "curve")
    return pytest.param(label, marks=[] if is_quick else [pytest.mark.extended])


@pytest.mark.parametrize("label", [mark_label(label) for label in PINNED_DRAWS])
def test_first_draws_match_the_release(label):
    fit_name, scheme = label.split()
    expected = PINNED_DRAWS[label]
    # A different random stream changes a draw by about 1 sd; solver tolerance, by far less.
    tolerance = 1e-2 if fit_name.endswith("gp") else 1e-4
    sd = expected.std(axis=-2, keepdims=True)
    assert (sd > 0).all()
    assert_allclose(
        (cases.compute_first_draws(fit_name, scheme) - expected) / sd, 0, atol=tolerance
    )
