"""`fit_many` of a long table gives each level what `fit` gives it alone."""

import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Linear, Status


def make_table(sizes, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.uniform(1, 5, len(codes))
    sd = rng.uniform(0.1, 0.3, len(codes))
    return pd.DataFrame(
        {
            "sample": np.array([f"s{code:04d}" for code in range(len(sizes))])[codes],
            "x": x,
            "y": codes % 7 + 2 * x + sd * rng.normal(size=len(codes)),
            "sd": sd,
            "day": rng.integers(4, size=len(codes)),
        }
    )


TABLE = make_table([30, 17, 24])
RAGGED = make_table([20_000, 1, *[8] * 20])


@pytest.mark.parametrize(
    "arguments", [{}, {"sigma": "sd"}, {"weights": "sd"}, {"sigma": 0.2}, {"groups": "day"}]
)
def test_each_level_gets_its_own_fit(arguments):
    fits = jaxreg.fit_many(Linear(), "x", "y", data=TABLE, by="sample", **arguments)
    assert list(fits.levels) == ["s0000", "s0001", "s0002"]
    for index, (label, rows) in enumerate(TABLE.groupby("sample")):
        expected = jaxreg.fit(Linear(), "x", "y", data=rows, **arguments)
        assert_allclose(fits.params[index], expected.params, rtol=1e-10)
        assert_allclose(fits.interval()[index], expected.interval(), rtol=1e-8)
        assert_allclose(fits.log_likelihood[index], expected.log_likelihood, rtol=1e-9)
        assert_allclose(fits.summary().loc[label], expected.summary(), rtol=1e-7)
        assert_allclose(fits[label].stderr, expected.stderr, rtol=1e-9)
        assert_allclose(fits.residuals[rows.index], expected.residuals, atol=1e-10)
        assert fits[index].kept.tolist() == [True] * len(rows)


def test_formula_takes_polars_and_drops_missing_rows_and_levels():
    table = TABLE.copy()
    table.loc[3, "sample"] = None
    table.loc[table["sample"] == "s0001", "y"] = np.nan
    model = Linear("y ~ log(x) + C(day)")
    with pytest.raises(ValueError, match=r"`by` has missing .* row 3"):
        jaxreg.fit_many(model, data=table.fillna({"y": 0}), by="sample")
    polars_table = pl.DataFrame(table.astype(object).where(table.notna(), None).to_dict("list"))
    fits = jaxreg.fit_many(model, data=polars_table, by="sample", missing="drop")
    expected = jaxreg.fit(model, data=table[table["sample"] == "s0002"])
    assert_allclose(fits.params[2], expected.params, rtol=1e-9)
    assert fits.status[1] != Status.SUCCESS
    assert_array_equal(fits.kept, table.notna().all(axis=1))
    assert fits.n_dropped[1] == (table["sample"] == "s0001").sum()


def test_categorical_order_is_kept_and_dot_omits_by():
    order = ["s0002", "s0000", "s0001"]
    table = TABLE[["x", "y"]].assign(sample=pd.Categorical(TABLE["sample"], order))
    fits = jaxreg.fit_many(Linear("y ~ ."), data=table, by="sample")
    assert list(fits.levels) == order
    assert fits.names == ("intercept", "x")
    assert_allclose(fits["intercept"], [2, 0, 1], atol=0.4)


@pytest.mark.parametrize("table", [TABLE, RAGGED], ids=["padded", "partitioned"])
def test_predictions_follow_each_rows_level(table):
    fits = jaxreg.fit_many(Linear(), "x", "y", data=table, by="sample")
    assert_allclose(fits.predict(table).mean, fits.fitted, rtol=1e-10)
    expected = jaxreg.fit(Linear(), "x", "y", data=table[table["sample"] == "s0002"])
    expected = expected.predict([1.0, 2.0])
    by_row = pickle.loads(pickle.dumps(fits.predict({"x": [1.0, 2.0], "sample": "s0002"})))
    assert_allclose(by_row.summary(), expected.summary(), rtol=1e-8)
    assert_allclose(by_row.observed_sd, expected.observed_sd, rtol=1e-8)
    for x in ([1.0, 2.0], np.tile([1.0, 2.0], (len(fits.levels), 1))):
        assert_allclose(fits.predict(x).summary().loc["s0002"], expected.summary(), rtol=1e-8)
    with pytest.raises(ValueError, match="level 'other'"):
        fits.predict({"x": [1.0], "sample": ["other"]})


def test_one_long_level_does_not_pad_the_others():
    table = make_table([50_000, 1, *[8] * 2000])
    tracemalloc.start()
    fits = jaxreg.fit_many(Linear(), "x", "y", data=table, by="sample")
    summary = fits.summary()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One array with every level padded to the longest would take 800 MB.
    assert peak_bytes < 50e6
    assert np.flatnonzero(fits.status).tolist() == [1]
    for label in ("s0000", "s1500"):
        expected = jaxreg.fit(Linear(), "x", "y", data=table[table["sample"] == label])
        assert_allclose(summary.loc[label], expected.summary(), rtol=1e-7)
        assert_allclose(fits[label].params, expected.params, rtol=1e-9)
    assert_array_equal(fits["x"], fits.params[:, 1])
    with pytest.raises(ValueError, match="50,000 rows of the level 's0000'"):
        jaxreg.bootstrap(fits)


def test_select_reads_other_formulas_from_the_long_table():
    fits = jaxreg.fit_many(Linear("y ~ x"), data=TABLE, by="sample")
    models = {"line": fits.model, "days": Linear("y ~ x + C(day)")}
    alone = jaxreg.fit(fits.model, data=TABLE[TABLE["sample"] == "s0001"])
    expected = jaxreg.select(alone, models).summary()["rmse"]
    assert_allclose(jaxreg.select(fits, models).summary().loc["s0001", "rmse"], expected)
    assert_allclose(jaxreg.select(fits[1], models).summary()["rmse"], expected)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="`by` needs the column 'plate'"):
        jaxreg.fit_many(Linear(), "x", "y", data=TABLE, by="plate")
    with pytest.raises(ValueError, match="one label for each of the 71 rows"):
        jaxreg.fit_many(Linear(), "x", "y", data=TABLE, by=["sample", "day"])
    with pytest.raises(ValueError, match="`cov` relates the rows of different levels"):
        jaxreg.fit_many(Linear(), "x", "y", data=TABLE, by="sample", cov=np.eye(71))


@pytest.mark.extended
@pytest.mark.parametrize("table", [TABLE, RAGGED], ids=["padded", "partitioned"])
def test_bootstrap_keeps_labels_through_a_file(table, tmp_path):
    fits = jaxreg.fit_many(Linear(), "x", "y", data=table, by="sample")
    boot = jaxreg.bootstrap(fits, 99, scheme="parametric", seed=0)
    assert_allclose(boot.stderr[2], fits[2].covariance("classical").diagonal() ** 0.5, rtol=0.3)
    assert boot.predict(table[:5], method="percentile").confidence_band().shape == (5, 2)
    jaxreg.save(boot, tmp_path / "boot.npz")
    loaded = jaxreg.load(tmp_path / "boot.npz")
    pd.testing.assert_index_equal(loaded.summary(0.9, method="basic").index, boot.summary().index)
    pd.testing.assert_index_equal(loaded.fit.levels, fits.levels)


@pytest.mark.extended
def test_curve_that_mixes_its_points_is_never_padded():
    model = jaxreg.Curve(lambda x, a, b: a + b * (x - jnp.mean(x)), {"a": [0, 1, 2], "b": 1})
    fits = jaxreg.fit_many(model, "x", "y", data=TABLE, by="sample")
    assert_allclose(fits["a"], TABLE.groupby("sample")["y"].mean(), rtol=1e-8)
    with pytest.raises(ValueError, match="differ in length"):
        jaxreg.loo(fits)


@pytest.mark.extended
def test_noise_formula_reads_the_long_table():
    model = Linear(noise=jaxreg.noise.LogLinear("~ sd"))
    fits = jaxreg.fit_many(model, "x", "y", data=TABLE, by="sample")
    expected = jaxreg.fit(model, "x", "y", data=TABLE[TABLE["sample"] == "s0001"])
    assert_allclose(fits["log_sd[sd]"][1], expected["log_sd[sd]"], rtol=1e-5)
