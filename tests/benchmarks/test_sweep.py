"""The benchmark sweep's case list and derived statistics. No test depends on a timing."""

import pytest

from benchmarks.sweep.case import Case, Comparison, Peer
from benchmarks.sweep.cases import CASES
from benchmarks.sweep.measure import measure_case
from benchmarks.sweep.results import Results, compute_exponents, compute_speedup, rank_losses
from benchmarks.timing import make_closeness_check
from jaxreg import plots
from jaxreg.bootstrapping.intervals import METHODS
from jaxreg.resampling.schemes import get_scheme_names
from tests.manual_pages import read_verb_table


def test_sweep_covers_every_verb_model_scheme_method_and_plot():
    expected = {
        f"{verb} {model}" for verb, model, support in read_verb_table() if support.startswith("yes")
    }
    expected |= {f"{name} Linear" for name in (*get_scheme_names(), *METHODS) if name != "auto"}
    assert expected | {f"plot {name}" for name in plots.__all__} <= set(CASES)


def test_peer_mismatch_is_recorded_and_sweep_continues(monkeypatch, tmp_path):
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # Keep other tests' compiled kernels.

    def build_comparison(size):
        return Comparison(
            lambda: [size.n], [Peer("constant", lambda: [5])], make_closeness_check(0)
        )

    results = Results(
        cases={"case": list(measure_case(Case("v", "m", build_comparison, (3, 5), (1,)), False))}
    )
    results.save(tmp_path / "sweep.json")
    loaded = Results.load(tmp_path / "sweep.json")
    assert loaded.cases["case"][0]["error"].startswith("AssertionError")
    assert [record["n"] for _, record in loaded.iter_successful_records()] == [5]


def test_speedup_uses_fastest_peer_and_exponent_uses_largest_sizes():
    records = [
        {"axis": axis, "n": n, "repeat": seconds, "needs": 1, "peers": {"a": 9, "b": 6}}
        for axis, n, seconds in [("usual", 10, 2), ("n", 100, 200), ("n", 1, 2)]
    ]
    assert compute_speedup(records[0]) == 3
    assert compute_exponents(records, "n") == pytest.approx((2, 1))


def test_cases_are_ranked_by_lost_seconds_at_their_worst_size():
    times = {"ratio": [(0.1, 0.001)], "seconds": [(3, 2.95), (5, 4)], "ahead": [(1, 2)]}
    cases = {
        name: [{"repeat": seconds, "peers": {"a": peer}} for seconds, peer in pairs]
        for name, pairs in times.items()
    }
    ranking = rank_losses(Results(cases=cases), "repeat")
    assert [(name, record["repeat"]) for name, record in ranking] == [
        ("seconds", 5),
        ("ratio", 0.1),
    ]
