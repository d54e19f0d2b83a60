"""Saved files: round trips, rejection of invalid input, and atomicity under failure."""

import datetime
import errno
import io
import json
import os
import zipfile
from decimal import Decimal
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

import jaxreg
from jaxreg import Linear, Polynomial, load, save
from jaxreg.bayes import sampling
from jaxreg.engine import replicates
from jaxreg.families import Huber
from jaxreg.splits import KFold
from jaxreg.storage import files

VERSION_1 = Path(__file__).parents[1] / "version_1"
X = np.linspace(0.2, 5, 24)
NOISE = np.cos(np.arange(24.0) ** 2)
Y = 1 + 2 * X + NOISE
LINE = jaxreg.fit(Linear(), X, Y)


# The function's name is the name of the derived quantity.
def ratio(p):
    return p["intercept"] / p["x"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "$a b$.npz"


@pytest.fixture
def round_trip(path):
    def save_and_load(result, **options):
        save(result, path)
        return load(path, **options)

    return save_and_load


def assert_same_table(actual, expected):
    assert_frame_equal(actual, expected, rtol=1e-9)
    assert repr(actual) == repr(expected) and type(actual) is type(expected)


def assert_same_draws(loaded, original):
    assert isinstance(loaded, jaxreg.Bootstrap) == isinstance(original, jaxreg.Bootstrap)
    assert loaded.names == original.names and repr(loaded) == repr(original)
    for name in ("draws", "status", "correlation"):
        assert_allclose(getattr(loaded, name), getattr(original, name), rtol=1e-12)
    for name in original.record.all_names:
        assert_array_equal(loaded[name], original[name])
    for name in ("interval", "hdi", "map_estimate"):
        assert_allclose(getattr(loaded, name)(), getattr(original, name)(), rtol=1e-9)
    assert_same_table(loaded.summary(), original.summary())


BOOTSTRAPS = {
    "line": lambda: (LINE, {"scheme": "pairs"}),
    "strata": lambda: (LINE, {"strata": np.arange(24) % 2}),
    "truth": lambda: (LINE, {"truth": {"intercept": 0.5, "x": 1, "noise_sd": 3}}),
    # Rounding these coefficients to float64 loses the curve.
    "years": lambda: (jaxreg.fit(Polynomial(7), 2000 + X, Y), {"scheme": "residual"}),
    "stack with a failure": lambda: (
        jaxreg.fit_many(Linear(), [X, np.zeros_like(X), X**2], [Y, Y, -Y]),
        {"scheme": "pairs", "seed": np.array([1, 2, 2**63], np.uint64)},
    ),
    "diverged": lambda: (
        jaxreg.fit(
            jaxreg.Curve(lambda x, v, k: v * x / (k + x), [30, 10], bounds={"k": (0, None)}),
            X,
            40 * X / (25 + X) + NOISE,
        ),
        {"scheme": "pairs"},
    ),
    "gp": lambda: (jaxreg.fit(jaxreg.GP(restarts=0), X, np.sin(2 * X) + NOISE / 4), {}),
}


@pytest.mark.parametrize("case", BOOTSTRAPS)
def test_bootstrap_round_trips_with_and_without_its_fit(case, path, monkeypatch):
    fit, options = BOOTSTRAPS[case]()
    boot = jaxreg.bootstrap(fit, 199, **{"seed": 1} | options)
    assert (boot.status == jaxreg.Status.RAN_AWAY).any() == (case == "diverged")
    save(boot, path)
    with monkeypatch.context() as patch:
        patch.delattr(replicates.ReplicateBatch, "launch_chunks")
        patch.delattr("jaxreg.models.gp.refit.tune_from_start")
        without_fit = load(path)
        with_fit = load(path, fit=fit)
        assert_same_draws(without_fit, boot)
    assert_same_draws(with_fit, boot)
    for loaded in (without_fit, with_fit):
        assert loaded.scheme == boot.scheme and loaded.method == boot.method
        assert_array_equal(loaded.seed, boot.seed)
        assert_array_equal(loaded.n_failed, boot.n_failed)
        assert_allclose(loaded.interval_error(0.9), boot.interval_error(0.9), rtol=1e-6)
        for method in ("percentile",) if case == "truth" else ("percentile", "basic", "normal"):
            for failed in ("count", "drop"):
                tables = (
                    result.record.build_table(0.83, method, failed) for result in (loaded, boot)
                )
                assert_same_table(*tables)
    if case != "truth":
        assert_allclose(with_fit.interval(0.83, method="bca"), boot.interval(0.83, method="bca"))
        with pytest.raises(ValueError, match="fit="):
            without_fit.interval(0.83, method="bca")
    points = X[:5] + 2000 if case == "years" else X[:5]
    actual, expected = (result.predict(points, method="percentile") for result in (with_fit, boot))
    assert_allclose(actual.prediction_band(), expected.prediction_band(), rtol=1e-8)
    with pytest.raises(ValueError, match="fit="):
        without_fit.predict(points)


@pytest.fixture(scope="module")
def boot():
    return jaxreg.bootstrap(LINE, 199, scheme="pairs", seed=jax.random.key(3))


@pytest.fixture(scope="module")
def post():
    return jaxreg.posterior(LINE, draws=200, warmup=200, seed=0)


def test_derived_quantities_are_saved_and_can_be_made_after_loading(boot, round_trip):
    derived = boot.derive(ratio)
    expected = boot["intercept"] / boot["x"]
    assert_same_draws(round_trip(derived), derived)
    band = round_trip(derived, fit=LINE).predict(X).confidence_band()
    assert_allclose(band, boot.predict(X).confidence_band())
    assert_allclose(round_trip(boot, fit=LINE).derive(ratio).interval(), derived.interval())
    derived_after_load = round_trip(boot).derive(ratio)
    for result in (derived_after_load, round_trip(derived_after_load)):
        assert_allclose(result["ratio"], expected)
        assert_allclose(result.interval(method="percentile")[0], np.sort(expected)[[4, -5]])
        assert "percentile" in repr(result)
        with pytest.raises(ValueError, match="fit="):
            result.interval()


def test_precision_round_trips_and_is_float64_in_older_files(boot, path):
    float32_boot = jaxreg.bootstrap(boot.fit, 199, scheme="residual", precision="float32", seed=0)
    jaxreg.save(float32_boot, path)
    for loaded in (jaxreg.load(path), jaxreg.load(path, fit=boot.fit)):
        assert loaded.precision == "float32" and "float32" in repr(loaded)
    old = Path(__file__).parents[1] / "version_1" / "bootstrap.npz"
    assert "precision" not in files.read_archive(old, "bootstrap")[0]
    assert jaxreg.load(old).precision == "float64"


def test_prng_key_seed_round_trips(boot, round_trip):
    seed = round_trip(boot).seed
    assert seed == jax.random.key(3)
    assert_array_equal(jaxreg.bootstrap(LINE, 199, scheme="pairs", seed=seed).draws, boot.draws)


def test_posterior_round_trips_without_sampling(post, round_trip, monkeypatch):
    monkeypatch.delattr(sampling, "run_hmc")
    monkeypatch.delattr(sampling, "run_nuts")
    without_fit = round_trip(post)
    with_fit = round_trip(round_trip(post), fit=LINE)
    for loaded in (without_fit, with_fit):
        assert_same_draws(loaded, post)
        assert (loaded.priors, loaded.seed) == (post.priors, 0)
        assert_same_draws(round_trip(loaded.derive(ratio)), post.derive(ratio))
    assert_allclose(with_fit.predictive(), post.predictive(), atol=1e-9)
    assert_allclose(with_fit.to_arviz().log_likelihood["y"], post.to_arviz().log_likelihood["y"])
    assert_array_equal(
        without_fit.to_arviz().sample_stats["lp"], post.to_arviz().sample_stats["lp"]
    )
    for operation in (
        without_fit.predictive,
        lambda: without_fit.predict(X),
        lambda: jaxreg.loo(without_fit.fit),
    ):
        with pytest.raises(ValueError, match="fit="):
            operation()


def test_loaded_results_can_be_compared_and_plotted(boot, post, round_trip):
    loaded = {"bootstrap": round_trip(boot), "bayes": round_trip(post)}
    assert_same_table(jaxreg.compare(**loaded), jaxreg.compare(bootstrap=boot, bayes=post))
    actual = jaxreg.plots.corner(**loaded)
    expected = jaxreg.plots.corner(boot, post)
    assert_array_equal(actual[0, 0].lines[0].get_xydata(), expected[0, 0].lines[0].get_xydata())
    plt.close("all")


@pytest.mark.parametrize("splits", [None, KFold(3), [([1, 1, 2, 3, 4], [7, 8]), (range(9), [9])]])
def test_validation_round_trips(splits, round_trip):
    result = jaxreg.loo(LINE) if splits is None else jaxreg.cross_validate(LINE, splits, seed=0)
    loaded = round_trip(result)
    assert isinstance(loaded, type(result)) and loaded.seed == result.seed
    for name in ("predictions", "split", "outside", "params", "status"):
        assert_array_equal(getattr(loaded, name), getattr(result, name))
    assert_series_equal(loaded.scores(), result.scores())
    table_names = ["summary", "fold_scores"]
    if splits is None:
        table_names.append("influence")
    for name in table_names:
        assert_same_table(getattr(loaded, name)(), getattr(result, name)())
    actual, expected = (
        jaxreg.plots.folds(validation) for validation in (round_trip(result, fit=LINE), result)
    )
    assert_allclose(*(ax.collections[-1].get_paths()[0].vertices for ax in (actual, expected)))
    with pytest.raises(ValueError, match="fit="):
        jaxreg.plots.folds(loaded)
    plt.close("all")


def test_saved_gp_validation_preserves_pit_and_coverage(round_trip):
    result = jaxreg.loo(BOOTSTRAPS["gp"]()[0])
    assert_array_equal(round_trip(result).pit, result.pit)
    assert_same_table(round_trip(result).coverage([0.3, 0.77]), result.coverage([0.3, 0.77]))


def test_selection_round_trips_with_its_models(round_trip):
    fit = jaxreg.fit(Polynomial(1), X, Y + X**2)
    result = jaxreg.select(fit, degree=range(4), ridge=[0, 0.1], splits=KFold(3), seed=0)
    loaded = round_trip(result)
    assert_same_table(loaded.summary(), result.summary())
    assert loaded.models == result.models and loaded.one_se == result.one_se
    actual = round_trip(result, fit=fit).validation((2, 0.1)).predictions
    assert_array_equal(actual, result.validation((2, 0.1)).predictions)


def test_study_round_trips(round_trip):
    def simulate_data(key, scenario):
        return X, X + scenario["sd"] * jax.random.normal(key, X.shape)

    options = {"scenarios": {"sd": [1, 2.5]}, "n_datasets": 20, "seed": 2**63}
    result = jaxreg.study(simulate_data, {"$/line": Linear()}, truth={"x": 1}, **options)
    loaded = round_trip(result)
    assert (loaded.scenarios, loaded.seed) == (result.scenarios, 2**63)
    assert_same_table(loaded.summary(null=1), result.summary(null=1))
    assert_same_table(round_trip(result.summary()), result.summary())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y": np.where(X > 4.9, Y + 1e-6, Y)}, "`y` differs"),
        ({"x": X[1:], "y": Y[1:]}, "shape"),
        ({"x": np.where(X > 4.9, X + 1e-6, X)}, "`x`"),
        ({"x": np.column_stack([X, X**2])}, "parameters"),
        ({"sigma": 1}, "`sigma`"),
        ({"weights": X}, "`weights`"),
        ({"groups": np.arange(24) // 2}, "`groups`"),
        ({"model": Linear(ridge=1e-9)}, "model"),
        ({"model": Linear(family=Huber())}, "model"),
    ],
)
def test_mismatched_fit_is_rejected(boot, round_trip, change, cause):
    with pytest.raises(ValueError, match=f"not the fit .*{cause}"):
        round_trip(boot, fit=jaxreg.fit(**{"model": Linear(), "x": X, "y": Y} | change))


def test_equivalent_fit_from_a_formula_is_accepted(boot, round_trip):
    fit = jaxreg.fit(Linear("y ~ x"), data=pd.DataFrame({"x": X, "y": Y * (1 + 2e-16)}))
    assert_allclose(round_trip(boot, fit=fit).interval(), boot.interval())


def test_tables_keep_their_dtypes_labels_and_notes(round_trip):
    times = pd.date_range("2024-03-30", periods=3, tz="Europe/Oslo", name=("a", 1))
    columns = {
        "<b>$x$": np.array([1, 2, 2**64 - 1], np.uint64),
        "../up": pd.Categorical(["b", None, "a"], ["b", "c", "a"], ordered=True),
        7: pd.array([2**62 + 1, None, 3], "Int64"),
        (1, "t"): pd.array(["a\0", None, "é"], "string"),
        np.inf: [Decimal("1.10"), (1, None), {"$": b"\xff", 2: [1j]}],
        None: times,
        datetime.date(2020, 1, 2): pd.period_range("2020-01", periods=3, freq="M"),
        "bins": pd.cut([1, 5, 9], 2),
        "text": ["x", np.nan, ""],
        "spans": pd.to_timedelta([1, None, 3], "ns"),
        "objects": np.array([times[0], pd.NA, pd.Timedelta(1, "ns")], object),
    }
    frame = pd.DataFrame(columns, times)
    frame.attrs = {"credit": "someone", 3: np.nan}
    levels = pd.MultiIndex.from_arrays([[1.5, np.nan, 1.5], ["a", "a", None]], names=["p", None])
    duplicate_labels = pd.DataFrame(np.eye(3, dtype="float32"), levels, ["a", "a", "b"])
    for table in (
        frame,
        frame[:0],
        frame[[]],
        duplicate_labels,
        duplicate_labels.T,
        pd.DataFrame(),
        LINE.summary(),
    ):
        assert_same_table(round_trip(table), table)
        assert repr(round_trip(table).attrs) == repr(table.attrs)
    assert_series_equal(round_trip(frame[(1, "t")]), frame[(1, "t")])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.dates()


@given(st.lists(st.tuples(SCALARS | st.tuples(SCALARS, SCALARS), SCALARS), max_size=5))
def test_any_labels_and_cells_round_trip_through_strict_json(tmp_path_factory, pairs):
    path = tmp_path_factory.getbasetemp() / "labels.npz"
    index = pd.Index([label for label, _ in pairs], object, tupleize_cols=False)
    save(pd.Series([cell for _, cell in pairs], index, object), path)
    assert repr(list(load(path).items())) == repr(pairs)
    with np.load(path) as archive:
        json.loads(archive["jaxreg.json"], parse_constant=pytest.fail)


def test_file_is_readable_with_numpy_only(boot, path):
    save(boot, path)
    with np.load(path, allow_pickle=False) as archive:
        envelope = json.loads(archive["jaxreg.json"])
        assert_array_equal(archive["draws"], boot.draws)
        assert all(archive[name].dtype != object for name in envelope["arrays"])
    assert (envelope["version"], envelope["kind"]) == (1, "bootstrap")
    assert envelope["header"]["names"] == ["intercept", "x"]


def test_files_of_version_1_still_open():
    """These files are never to be written again. They also pin the random streams of a seed."""
    boot, post, cv, selection, table = (
        load(VERSION_1 / f"{name}.npz")
        for name in ("bootstrap", "posterior", "validation", "selection", "table")
    )
    slope, intercept = np.polyfit(X, Y, 1)
    assert_allclose([boot.estimate, table["estimate"]], [[intercept, slope]] * 2)
    assert_allclose(boot.draws, jaxreg.bootstrap(LINE, 39, scheme="pairs", seed=7).draws)
    assert_allclose(boot.interval(method="percentile").T, np.sort(boot.draws, axis=0)[[0, -1]])
    assert_allclose(post.summary()["mean"][:2], post.draws.mean(axis=0))
    assert_allclose(cv.scores()["mae"], np.abs(cv.predictions - Y).mean())
    assert selection.one_se == Linear() and repr(table).startswith("Linear fit to 24 rows")
    assert (boot.summary()["lower"] < boot.summary()["upper"]).all()
    for name in ("bootstrap", "posterior"):
        loaded = load(VERSION_1 / f"{name}.npz", fit=LINE)
        assert_allclose(loaded.predict([2]).sd, (loaded.draws @ [1, 2]).std(), rtol=0.02)
    assert load(VERSION_1 / "study.npz").summary()["truth"].tolist() == [2]


def test_bad_arguments_are_named_and_write_nothing(boot, path):
    table = pd.DataFrame({"a": [object()]})
    for result, message in [(LINE, "summary"), (X, "ndarray"), (table, "pickle")]:
        with pytest.raises(TypeError, match=message):
            save(result, path)
    with pytest.raises(TypeError, match="`path`"):
        save(path, boot)
    with pytest.raises(FileNotFoundError, match="no directory"):
        save(boot, path / "inner.npz")
    assert not list(path.parent.iterdir())
    save(LINE.summary(), path)
    with pytest.raises(ValueError, match="no use for `fit`"):
        load(path, fit=LINE)


def test_other_files_are_neither_read_nor_replaced(boot, path):
    archive = io.BytesIO()
    np.savez(archive, draws=X)
    for content in (b"x,y\n1,2\n", b"P", archive.getvalue()):
        path.write_bytes(content)
        with pytest.raises(FileExistsError, match="not a file that jaxreg saved"):
            save(boot, path)
        with pytest.raises(ValueError, match="not a file that jaxreg saved"):
            load(path)
        assert path.read_bytes() == content
    with pytest.raises(FileExistsError):
        save(boot, path.parent)


def test_damage_and_later_versions_are_reported(path, monkeypatch):
    files.write_archive(path, "block", {"a": 1}, {"x": X})
    intact = path.read_bytes()
    flipped = intact.replace(X[5].tobytes(), X[6].tobytes())
    for content in (flipped, *(intact[:length] for length in range(4, len(intact), 7))):
        path.write_bytes(content)
        with pytest.raises(files.DamagedFileError, match="truncated or damaged"):
            files.read_any(path)
    path.write_bytes(intact)
    with pytest.raises(ValueError, match="'block', not a 'table'"):
        files.read_archive(path, "table")
    with pytest.raises(ValueError, match="cannot load"):
        load(path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", 2)
        save(LINE.summary(), path)
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        load(path)


def test_a_pickle_in_a_file_is_never_loaded(path):
    files.write_archive(path, "table", {}, {"x": X})
    with zipfile.ZipFile(path) as archive:
        header = archive.read("jaxreg.json")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("jaxreg.json", header)
        with archive.open("x.npy", "w") as member:
            np.save(member, np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle"):
        load(path)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "Disk full"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", [(np, "save"), (os, "fsync"), (os, "replace")])
def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch, step, failure):
    def raise_failure(*_, **__):
        raise failure

    save(LINE.summary(), path)
    before = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(*step, raise_failure)
        save(LINE.summary(0.5), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_through_a_link_keeps_the_link_and_the_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    save(LINE.summary(), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_same_table(load(path), LINE.summary())


def test_radial_basis_draws_load_into_a_fit_with_differently_rounded_directions(
    tmp_path, monkeypatch, rng
):
    x = rng.uniform(0, 10, 128)
    y = np.sin(x) + 0.1 * rng.normal(size=128)
    model = jaxreg.RadialBasis(2.0, rcond=1e-10)
    boot = jaxreg.bootstrap(jaxreg.fit(model, x, y), 199, scheme="wild", seed=1)
    jaxreg.save(boot, tmp_path / "bumps.npz")
    monkeypatch.setattr("jaxreg.models.radial.find_row_space", lambda matrices: None)
    monkeypatch.setattr("jaxreg.storage.coordinates._is_close", lambda *_: False)
    loaded = jaxreg.load(tmp_path / "bumps.npz", fit=jaxreg.fit(model, x, y))
    bands = (
        result.predict([1.0, 5.0], method="percentile").confidence_band()
        for result in (boot, loaded)
    )
    assert_allclose(*bands, atol=1e-3)
