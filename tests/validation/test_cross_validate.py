import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics, model_selection
from sklearn.linear_model import LinearRegression

import jaxreg
from jaxreg import Linear, splits
from jaxreg.models.least_squares import folds as refits
from tests.helpers import fit_least_squares, make_design, make_regression_data

COMPLEMENTARY = [
    splits.HoldOut(0.3, repeats=4),
    splits.EveryNth(3),
    splits.KFold(4, repeats=2),
    splits.KFold(3, shuffle=False),
    splits.LeavePOut(2, samples=9),
    splits.LeavePOut(1),
]


def get_held_out_mask(validation, split):
    return (np.atleast_2d(validation.split) == split).any(axis=0)


@pytest.fixture(params=["host", "engine"])
def backend(request, monkeypatch):
    monkeypatch.setattr(refits, "_MIN_DEVICE_JOB_SIZE", 0 if request.param == "engine" else 10**9)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("splitter", COMPLEMENTARY, ids=repr)
def test_every_split_equals_a_brute_force_refit(backend, rng, splitter, grouped):
    x, y = make_regression_data()
    weights = rng.uniform(0.5, 2, 40)
    weights /= weights.mean()
    groups = rng.permutation(40) % 12 if grouped else None
    fit = jaxreg.fit(Linear(ridge=0.5), x, y, weights=weights, groups=groups)
    cv = jaxreg.cross_validate(fit, splitter, seed=0)
    penalty = 0.5 * np.diag(np.cov(x.T, aweights=weights, ddof=0))
    pooled = []
    for split, params in enumerate(cv.params):
        test = get_held_out_mask(cv, split)
        assert not grouped or not set(groups[test]) & set(groups[~test])
        assert_allclose(
            params, fit_least_squares(x, y, np.where(test, 0, weights), penalty), atol=1e-11
        )
        predicted = make_design(x[test]) @ params
        is_in_split = split == np.atleast_2d(cv.split).T
        assert_allclose(np.atleast_2d(cv.predictions).T[is_in_split], predicted, atol=1e-11)
        is_extrapolated = ((x < x[~test].min(0)) | (x > x[~test].max(0))).any(axis=1)
        assert_array_equal(np.atleast_2d(cv.outside).T[is_in_split], is_extrapolated[test])
        mae = metrics.mean_absolute_error(y[test], predicted, sample_weight=weights[test])
        assert_allclose(cv.fold_scores()["mae"][split], mae)
        pooled.append([y[test], predicted, weights[test]])
    observed, predicted, weights = np.hstack(pooled)
    assert_allclose(cv.scores()["r2"], metrics.r2_score(observed, predicted, sample_weight=weights))
    assert "held fixed" in " ".join(repr(cv).split())


SAME_AS_SKLEARN = [
    (splits.KFold(7, shuffle=False), model_selection.KFold(7)),
    (splits.KFold(110, shuffle=False), model_selection.KFold(110)),
    (splits.Forward(4), model_selection.TimeSeriesSplit(4)),
    (
        splits.Forward(3, size=5, gap=2, window=20),
        model_selection.TimeSeriesSplit(3, test_size=5, gap=2, max_train_size=20),
    ),
]


@pytest.mark.parametrize(("splitter", "sklearn_splitter"), SAME_AS_SKLEARN, ids=repr)
def test_fold_scores_match_scikit_learn(backend, splitter, sklearn_splitter):
    x, y = make_regression_data(230)
    scoring = {
        "r2": "r2",
        "mae": "neg_mean_absolute_error",
        "rmse": "neg_root_mean_squared_error",
        "max_error": "neg_max_error",
    }
    expected = model_selection.cross_validate(
        LinearRegression(), x, y, cv=sklearn_splitter, scoring=scoring
    )
    for splits_argument in (splitter, sklearn_splitter, list(sklearn_splitter.split(x))):
        cv = jaxreg.cross_validate(jaxreg.fit(Linear(), x, y), splits_argument)
        for name in scoring:
            values = expected[f"test_{name}"] * (1 if name == "r2" else -1)
            assert_allclose(cv.fold_scores()[name], values, rtol=1e-8)
            fold_statistics = cv.summary().loc[name, ["fold_mean", "fold_sd"]]
            assert_allclose(fold_statistics, [values.mean(), values.std(ddof=1)], rtol=1e-8)


def test_leave_p_out_takes_every_subset():
    x, y = make_regression_data(9, 1)
    cv = jaxreg.cross_validate(jaxreg.fit(Linear(), x, y), splits.LeavePOut(3))
    expected = [
        fit_least_squares(x[train], y[train]) for train, _ in model_selection.LeavePOut(3).split(x)
    ]
    assert_allclose(cv.params, expected)
    assert cv.predictions.shape == (math.comb(8, 2), 9)


@pytest.mark.parametrize(
    ("n", "p", "count"), [(100, 5, "75,287,520"), (10**6, 500_000, "about 10")]
)
def test_too_many_subsets_are_rejected_with_their_count(n, p, count):
    with pytest.raises(ValueError, match=f"{count}.*samples="):
        splits.LeavePOut(p).make_folds(n, None)


def test_out_of_bag_trains_on_a_resample_with_its_repeats(backend):
    x, y = make_regression_data()
    cv = jaxreg.cross_validate(jaxreg.fit(Linear(), x, y), splits.OutOfBag(300), seed=0)
    counts = cv.record.context.assignment.folds.get_training_counts(np.arange(300))
    assert (counts.sum(axis=1) == 40).all()
    assert_array_equal([get_held_out_mask(cv, k) for k in range(300)], counts == 0)
    assert_allclose(
        cv.params, [fit_least_squares(x, y, row.astype(float)) for row in counts], atol=1e-11
    )
    assert_allclose((counts == 0).mean(), (39 / 40) ** 40, atol=0.012)


def test_forward_splits_follow_the_order_of_the_groups_and_mark_extrapolation():
    x = np.arange(12.0)
    groups = np.repeat(["jan", "feb", "mar", "apr"], 3)
    cv = jaxreg.cross_validate(jaxreg.fit(Linear(), x, x**2, groups=groups), splits.Forward(3))
    assert cv.split.tolist() == np.repeat([-1, 0, 1, 2], 3).tolist()
    assert_array_equal(cv.outside, x >= 3)
    assert_allclose(cv.params[1], fit_least_squares(x[:6], x[:6] ** 2))


@given(st.integers(0, 2**32 - 1), st.integers(2, 9), st.integers(1, 3))
def test_a_seed_fixes_balanced_partitions(seed, k, repeats):
    fit = jaxreg.fit(Linear(), *make_regression_data())
    splitter = splits.KFold(k, repeats=repeats)
    cv = jaxreg.cross_validate(fit, splitter, seed=seed)
    assert_array_equal(jaxreg.cross_validate(fit, splitter, seed=cv.seed).split, cv.split)
    sizes = np.bincount(cv.split.ravel())
    assert len(sizes) == k * repeats and np.ptp(sizes) <= 1


@pytest.mark.parametrize("grouped", [False, True])
def test_each_data_set_of_a_stack_gets_its_own_splits(backend, rng, grouped):
    x = rng.normal(size=(5, 30))
    y = rng.normal(size=(5, 30))
    y[1, :4] = np.nan
    x[3] = 1
    groups = np.arange(30) // 2 if grouped else None
    fit = jaxreg.fit_many(Linear(), x, y, groups=groups, missing="drop")
    cv = jaxreg.cross_validate(fit, splits.KFold(3), seed=0, batch_size=10)
    assert (cv.split[0] != cv.split[1]).any() and cv.status[3].all() and "Undefined" in repr(cv)
    for k in (0, 1, 4):
        pairs = [(cv.split[k] != fold, cv.split[k] == fold) for fold in range(3)]
        single_cv = jaxreg.cross_validate(jaxreg.fit(Linear(), x[k], y[k], missing="drop"), pairs)
        assert_allclose(cv.params[k], single_cv.params)
        assert_allclose(cv.fold_scores().loc[k], single_cv.fold_scores())
        assert_array_equal(cv.outside[k, single_cv.fit.kept], single_cv.outside)


def test_rank_deficient_split_does_not_affect_other_splits(backend):
    anscombe_four = jaxreg.datasets.anscombe().query("dataset == 'IV'")
    cv = jaxreg.cross_validate(
        jaxreg.fit(Linear(), "x", "y", data=anscombe_four), splits.KFold(3, False)
    )
    assert cv.status.tolist() == [0, 1, 0] and np.isfinite(cv.scores()).all()
    assert_array_equal(np.isnan(cv.predictions), cv.split == 1)


BAD_SPLITS = {
    "divides the group": model_selection.KFold(3),
    "also holds out": [(np.arange(20), np.arange(10, 40))],
    "row numbers from 0 to 39": [(np.arange(20), [40])],
    "no test rows": [(np.arange(20), [])],
    "even for one split": (np.arange(20), np.arange(20, 40)),
    "is empty": iter([]),
    "must be a splitter": 5,
    "at least 9 rows or groups; there are 8": splits.KFold(9),
}


@pytest.mark.parametrize("message", BAD_SPLITS)
def test_bad_splits_name_their_cause(message):
    fit = jaxreg.fit(Linear(), *make_regression_data(), groups=np.arange(40) // 5)
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.cross_validate(fit, BAD_SPLITS[message])
