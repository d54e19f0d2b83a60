"""Files saved by the release load completely, with the values that it computed before saving."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.released import cases


def read_expected_members(file_stem):
    with np.load(cases.FIXTURE_DIRECTORY / "expected_members.npz") as archive:
        prefix = f"{file_stem}: "
        return {key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)}


def assert_members_equal(result, expected):
    members = cases.read_members(result)
    assert members.keys() == expected.keys()
    for name, values in members.items():
        assert_allclose(values, expected[name], rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("file_stem", cases.SAVED_RESULTS)
def test_file_loads_without_its_fit_and_can_be_saved_again(file_stem, tmp_path):
    expected = read_expected_members(file_stem)
    expected.pop("band", None)
    loaded = jaxreg.load(cases.FIXTURE_DIRECTORY / f"{file_stem}.npz")
    assert_members_equal(loaded, expected)
    jaxreg.save(loaded, tmp_path / "copy.npz")
    copy = jaxreg.load(tmp_path / "copy.npz")
    assert_members_equal(copy, expected)
    assert repr(copy) == repr(loaded)


@pytest.mark.parametrize("file_stem", cases.SAVED_RESULTS)
def test_file_loads_with_its_fit(file_stem):
    expected = read_expected_members(file_stem)
    fit = cases.get_fit(cases.SAVED_RESULTS[file_stem][0])
    loaded = jaxreg.load(cases.FIXTURE_DIRECTORY / f"{file_stem}.npz", fit=fit)
    if isinstance(loaded, jaxreg.Draws):
        assert_allclose(cases.compute_band(loaded), expected.pop("band"), rtol=1e-5)
    assert_members_equal(loaded, expected)


def test_diverged_refits_keep_their_status():
    loaded = jaxreg.load(cases.FIXTURE_DIRECTORY / "diverged_curve_bootstrap.npz")
    diverged = loaded.status == jaxreg.Status.RAN_AWAY
    assert diverged.sum() == 4
    assert np.isnan(loaded.draws[diverged]).all()
    assert np.isposinf(loaded.interval(method="percentile")[:, 1]).all()
