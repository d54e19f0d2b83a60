"""`plots.effect`, against predictions at the same points."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Linear, plots


def test_curve_and_band_hold_the_other_columns_at_typical_values(table):
    fit = jaxreg.fit(Linear("y ~ x + log(z) + site"), data=table)
    ax = plots.effect(fit, "z")
    grid, curve = ax.lines[0].get_data()
    held = {"x": table.x.mean(), "site": table.site.mode()[0]}
    prediction = fit.predict({"z": grid, **held})
    assert_allclose(curve, prediction.mean)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(np.unique(band), np.unique(prediction.confidence_band()))
    partial_residuals = fit.predict(table.assign(**held)).mean + fit.residuals
    assert_allclose(ax.collections[1].get_offsets(), np.column_stack([table.z, partial_residuals]))
    assert f"site = {held['site']}" in ax.get_title("left")


def test_category_has_an_interval_for_each_level_and_each_value_of_by(table):
    fit = jaxreg.fit(Linear("y ~ x + site * flag"), data=table)
    ax = plots.effect(fit, "site", by="flag", at={"x": 1}, level=0.8)
    expected = fit.predict({"site": ["a", "b", "c"], "flag": True, "x": 1}).confidence_band(0.8)
    assert_allclose(np.array(ax.collections[1].get_segments())[..., 1], expected)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "flag = False",
        "flag = True",
    ]


def test_unnamed_columns_are_addressed_by_their_default_names(table):
    fit = jaxreg.fit(Linear(), table[["x", "z"]].to_numpy(), table.y)
    grid, curve = plots.effect(fit, "x1", by="x0").lines[1].get_data()
    assert_allclose(curve, fit.params[0] + fit.params[1] * table.x.median() + fit.params[2] * grid)
    with pytest.raises(ValueError, match="`predictor` names 'z'"):
        plots.effect(fit, "z")
    with pytest.raises(ValueError, match="different columns"):
        plots.effect(fit, "x0", by="x0")
