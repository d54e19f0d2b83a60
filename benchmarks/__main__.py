"""Run the long benchmarks, or those that are named: ``python -m benchmarks [name ...]``.

Typical problem sizes are covered by ``python -m benchmarks.sweep``.
"""

import argparse
import importlib

from benchmarks.timing import TABLE_HEADER, describe_machine

BENCHMARK_NAMES = (
    "composites",
    "functions",
    "studies",
    "bayes",
    "multilevel",
    "processes",
    "accuracy",
    "gp_accuracy",
    "bayes_accuracy",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(BENCHMARK_NAMES)}")
names = parser.parse_args().names or BENCHMARK_NAMES
if not set(names) <= set(BENCHMARK_NAMES):
    parser.error(f"each name must be one of {', '.join(BENCHMARK_NAMES)}; got {', '.join(names)}")

print(describe_machine(), end="\n\n")
if "composites" in names:
    print(TABLE_HEADER)
for name in names:
    importlib.import_module(f"benchmarks.{name}").run_benchmark()
