"""Agreement with pyfixest, on a panel that has singletons and a level whose counts are all 0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.families import Poisson
from tests.panels.reference import fit_panel, make_panel

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore:Dropped:UserWarning")]

ERRORS = [
    ("classical", None, "iid"),
    ("hc1", None, "hetero"),
    ("cluster", "firm", {"CRV1": "firm"}),
    ("cluster", "region", {"CRV1": "region"}),
    ("cluster", "site", {"CRV1": "site"}),
    ("cluster", ["region", "year"], {"CRV1": "region+year"}),
]


@pytest.fixture
def panel():
    panel = make_panel(60, 12)
    panel.loc[:1, ["firm", "region"]] = [[98, 49], [99, 49]]
    panel.loc[panel["firm"] == 3, "count"] = 0
    return panel


@pytest.mark.parametrize("effects", ["firm", "firm + year + shift"])
@pytest.mark.parametrize(("kind", "groups", "vcov"), ERRORS)
def test_least_squares_agrees(panel, effects, kind, groups, vcov):
    import pyfixest

    formula = f"y ~ x + z | {effects}"
    expected = pyfixest.feols(
        formula,
        panel,
        vcov=vcov,
        weights="w",
        ssc=pyfixest.ssc(G_df="conventional"),
        demeaner=pyfixest.MapDemeaner(fixef_tol=1e-13),
    )
    fit = fit_panel(formula, panel, weights="w", groups=groups, covariance=kind)
    assert_allclose(fit.params, expected.coef(), rtol=1e-9)
    assert_allclose(fit.stderr, expected.se(), rtol=1e-9)
    assert_allclose(fit.interval(), expected.confint(), rtol=1e-9)


@pytest.mark.parametrize(("kind", "groups", "vcov"), ERRORS[:5])
def test_counts_agree(panel, kind, groups, vcov):
    import pyfixest

    # Counts that span many orders of magnitude, as trade flows do.
    panel["count"] *= np.round(np.exp(0.2 * panel["firm"] % 9 + panel["x"].clip(0))).astype(int)
    formula = "count ~ x + z | firm + year"
    expected = pyfixest.fepois(
        formula,
        panel,
        vcov=vcov,
        ssc=pyfixest.ssc(k_adj=kind != "classical"),
        iwls_tol=1e-13,
        iwls_maxiter=100,
        demeaner=pyfixest.MapDemeaner(fixef_tol=1e-8),
    )
    fit = fit_panel(formula, panel, Poisson(), groups=groups, covariance=kind)
    assert_allclose(fit.params, expected.coef(), rtol=1e-8)
    assert_allclose(fit.stderr, expected.se(), rtol=1e-8)
