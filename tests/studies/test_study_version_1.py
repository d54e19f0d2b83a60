"""Stores that jaxreg 0.1.0 wrote, most of them under Python 3.13."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import jaxreg
from jaxreg.studies import Analytic, Bootstrapped, rules
from jaxreg.studies.blocks import Block
from jaxreg.studies.version_1 import Version1Method
from tests.studies.helpers import assert_same_rows, read_files
from tests.version_1 import stored_studies

STORES = Path(__file__).parents[1] / "version_1" / "stores"


@pytest.fixture
def copy_store(tmp_path):
    return lambda name: shutil.copytree(STORES / name, tmp_path / name)


def assert_released_rows(result, name):
    expected = pd.read_csv(STORES / f"{name}.csv")
    rows = result.rows()
    rows = rows[rows["method"].isin(expected["method"])]
    rows = rows[rows["replication"].isin(expected["replication"])]
    actual = pd.read_csv(io.StringIO(rows.to_csv(index=False)))
    assert_frame_equal(actual, expected, check_exact=True)


@pytest.mark.parametrize("name", ["lines", "nonlinear", "coverage"])
def test_a_released_store_loads(name):
    assert_released_rows(jaxreg.load(STORES / name), name)


def test_every_kind_of_method_is_recognized_by_its_released_digests():
    digests = json.loads((STORES / "digests.json").read_text())
    for name, method in stored_studies.get_pinned_methods().items():
        candidate = Version1Method(method)
        assert [key for key in digests if candidate.compare_fingerprint(digests[key]) is None] == [
            name
        ]


@pytest.mark.parametrize(
    ("name", "verb", "get_arguments"),
    [
        ("lines", jaxreg.study, stored_studies.get_line_arguments),
        ("nonlinear", jaxreg.study, stored_studies.get_nonlinear_arguments),
        ("coverage", jaxreg.check_coverage, stored_studies.get_coverage_arguments),
    ],
)
def test_rows_of_a_changed_default_are_never_reused(copy_store, name, verb, get_arguments):
    store = copy_store(name)
    with pytest.raises(ValueError, match=r"version 1 of jaxreg's automatic rule.*`jaxreg.load`"):
        verb(**get_arguments(), store=store)
    assert read_files(store) == read_files(STORES / name)


def test_a_released_store_resumes_with_the_classical_covariance(copy_store, monkeypatch):
    monkeypatch.setattr(
        Block, "run_methods", lambda block: pytest.fail("A stored block ran again.")
    )
    arguments = stored_studies.get_nonlinear_arguments()
    arguments["methods"] = {
        label: Analytic(model, covariance="classical")
        for label, model in arguments["methods"].items()
    }
    assert_released_rows(jaxreg.study(**arguments, store=copy_store("nonlinear")), "nonlinear")


def test_a_released_store_gains_replications_and_methods(copy_store, monkeypatch):
    store = copy_store("lines")
    arguments = stored_studies.get_line_arguments() | {"n_datasets": 11, "store": store}
    # As if those rules were unchanged. Stored replications still run again, and must match.
    for rule in ("priors", "scheme"):
        monkeypatch.setitem(rules.RULE_VERSIONS, rule, 1)
    arguments["methods"]["ols"] = Analytic(jaxreg.Linear(), covariance="classical")
    arguments["methods"]["hc1"] = Analytic(jaxreg.Linear(), covariance="hc1")
    stored_studies.CALLS.clear()
    result = jaxreg.study(**arguments)
    # In each scenario, 2 replications are verified and 1 is new.
    assert len(stored_studies.CALLS) == 6
    assert_released_rows(result, "lines")
    assert read_files(STORES / "lines").items() < read_files(store).items()
    assert_same_rows(jaxreg.load(store), result)

    # On another device, chains would give other draws of the same posterior.
    posterior = jaxreg.posterior
    arguments |= {"methods": {"bayes": arguments["methods"]["bayes"]}}
    arguments |= {"scenarios": {"slope": [2], "label": ["a"]}}
    monkeypatch.setattr(
        "jaxreg.studies.methods.posterior",
        lambda fit, seed, **settings: posterior(fit, seed=seed + np.uint64(1), **settings),
    )
    jaxreg.study(**arguments)


def test_a_released_store_is_rejected_after_any_change(copy_store, monkeypatch):
    store = copy_store("lines")
    arguments = stored_studies.get_line_arguments() | {"store": store}

    def assert_rejected(label, method, message):
        with pytest.raises(ValueError, match=f"different study: the method '{label}' .*{message}"):
            jaxreg.study(**arguments | {"methods": {label: method}})
        assert read_files(store) == read_files(STORES / "lines")

    assert_rejected("hc3", Analytic(jaxreg.Linear(), covariance="hc2"), "other settings")
    assert_rejected(
        "bootstrap",
        Bootstrapped(jaxreg.Linear(), 199, scheme="pairs", method="basic"),
        "other settings",
    )
    with monkeypatch.context() as patch:
        patch.setitem(jaxreg.Linear.__init__.__kwdefaults__, "ridge", 1e-12)
        patch.setattr(jaxreg.Linear.__dataclass_fields__["ridge"], "default", 1e-12)
        classical = Analytic(jaxreg.Linear(), covariance="classical")
        assert_rejected("ols", classical, "a default that has since changed")
    assert_rejected("ols", jaxreg.Linear(), "version 1 of jaxreg's automatic rule")
    monkeypatch.setitem(stored_studies.OPTIONS, "trim", 2)
    assert_rejected("trimmed", stored_studies.estimate_trimmed_slope, "another result")
