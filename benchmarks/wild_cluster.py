"""A wild cluster test with its inverted interval, against wildboottest's p-value alone.

Run ``python -m benchmarks.wild_cluster [--peer-python PATH]``. wildboottest needs Numba, so it
may run under another interpreter. It is compiled on a small problem first, and then timed once.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxreg
from benchmarks.timing import format_duration, time_call, time_repeated_calls

_DRAW_COUNT = 99_999
_PEER_CODE = """
import json, sys, time
import numpy as np, pandas as pd, statsmodels.api as sm
from wildboottest.wildboottest import wildboottest

results = []
for path in sys.argv[2:]:
    data = np.load(path)
    start = time.perf_counter()
    model = sm.OLS(data["y"], sm.add_constant(pd.DataFrame(data["x"]).add_prefix("x")))
    table = wildboottest(model, int(sys.argv[1]), data["groups"], "x0", seed=1, show=False)
    results.append([time.perf_counter() - start, *map(float, table.iloc[0])])
print(json.dumps(results))
"""


def simulate_groups(row_count, param_count, group_count):
    rng = np.random.default_rng(0)
    groups = np.arange(row_count) % group_count
    shared = rng.normal(size=(group_count, param_count))[groups]
    values = shared + rng.normal(size=(row_count, param_count))
    return {"x": values[:, 1:], "y": values[:, 0], "groups": groups}


def run_jaxreg(data):
    fit = jaxreg.fit(jaxreg.Linear(), **data)
    test = jaxreg.bootstrap_test(fit, fit.names[1:2], _DRAW_COUNT, seed=0)
    test.interval()
    return test


def run_peer(python, datasets):
    """Return the seconds, t statistic and p-value of each of `datasets`."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.npz") for index in range(len(datasets))]
        for path, data in zip(paths, datasets, strict=True):
            np.savez(path, **data)
        command = [python, "-c", _PEER_CODE, str(_DRAW_COUNT), *paths]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    small = simulate_groups(200, 3, 10)
    large = simulate_groups(10_000, 20, 1000)
    first_seconds, test = time_call(lambda: run_jaxreg(large))
    seconds = time_repeated_calls(lambda: run_jaxreg(large), 2)
    print(f"jaxreg: {format_duration(first_seconds)}, then {format_duration(seconds)}", flush=True)
    peer_results = run_peer(parser.parse_args().peer_python, [small, large])
    for ours, (_, t, p_value) in zip([run_jaxreg(small), test], peer_results, strict=True):
        print(f"t² {ours.statistic:.10g} and {t**2:.10g}; p {ours.p_value:.6g} and {p_value:.6g}")
    peer_seconds = peer_results[1][0]
    print(
        f"wildboottest: {format_duration(peer_seconds)}, which is "
        f"{peer_seconds / first_seconds:.0f} and {peer_seconds / seconds:.0f} times as long"
    )


if __name__ == "__main__":
    main()
