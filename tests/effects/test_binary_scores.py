"""The scores and the calibration plot of predicted probabilities, against scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

import jaxreg
from jaxreg import Linear, metrics, plots
from jaxreg.families import Binomial

REFERENCES = {"log_loss": log_loss, "brier_score": brier_score_loss, "auc": roc_auc_score}


@pytest.mark.parametrize("name", REFERENCES)
def test_scores_match_scikit_learn_with_ties_and_weights(name):
    rng = np.random.default_rng(0)
    probabilities = rng.random((3, 50)).round(1)
    y = rng.integers(2, size=50)
    weights = rng.integers(3, size=50)
    expected = [REFERENCES[name](y, row, sample_weight=weights) for row in probabilities]
    score = getattr(metrics, name)
    assert_allclose(score(y, np.where(weights, probabilities, np.nan), weights=weights), expected)
    assert np.isnan(score(y, np.where(weights, probabilities[0], np.nan)))
    grouped = score([1 / 3, 1], [0.2, 0.6], weights=[3, 2])
    assert_allclose(grouped, REFERENCES[name]([1, 0, 0, 1, 1], [0.2, 0.2, 0.2, 0.6, 0.6]))
    with pytest.raises(ValueError, match="`probability` must be from 0 to 1; got 2"):
        score([0, 1], [0.5, 2])


@pytest.mark.extended
def test_validation_and_selection_score_the_held_out_probabilities(table):
    models = {f: Linear(f, family=Binomial()) for f in ("event ~ x + log(z)", "event ~ flag")}
    fit = jaxreg.fit(models["event ~ x + log(z)"], data=table)
    settings = {"splits": jaxreg.splits.KFold(4), "seed": 0}
    validation = jaxreg.cross_validate(fit, **settings)
    y = table.event.to_numpy()
    predicted = validation.predictions
    for name, reference in REFERENCES.items():
        assert_allclose(validation.scores()[name], reference(y, predicted))
        is_first = validation.split == 0
        assert_allclose(
            validation.fold_scores()[name][0], reference(y[is_first], predicted[is_first])
        )
        selection = jaxreg.select(fit, models, score=name, **settings)
        assert_allclose(selection.summary()[name].iloc[0], reference(y, predicted))
        assert selection.best == selection.one_se == fit.model
    wins = predicted[y == 1, None] > predicted[y == 0]
    delong = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    assert_allclose(selection.summary()["stderr"].iloc[0], np.sqrt(delong), rtol=0.005)
    held_out = jaxreg.loo(fit)
    assert_allclose(
        held_out.summary().loc["auc", "held_out"], roc_auc_score(y, held_out.predictions)
    )
    assert plots.calibration(validation).get_xlabel() == "held-out probability"


@pytest.mark.extended
def test_calibration_plot_shows_the_means_of_equal_bins(table):
    fit = jaxreg.fit(Linear("event ~ x", family=Binomial()), data=table)
    order = np.argsort(fit.fitted)
    expected = [
        values[order].reshape(6, -1).mean(axis=1) for values in (fit.fitted, table.event.to_numpy())
    ]
    assert_allclose(plots.calibration(fit).lines[-1].get_data(), expected)
