"""Run the sweep, or those of its cases whose names match a pattern such as "pairs *"."""

import argparse
import warnings
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.sweep import startup
from benchmarks.sweep.cases import CASES
from benchmarks.sweep.measure import measure_case
from benchmarks.sweep.report import update_page
from benchmarks.sweep.results import Results, format_progress
from benchmarks.timing import describe_machine

parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
parser.add_argument("patterns", nargs="*", metavar="pattern", default=["*"])
parser.add_argument("--quick", action="store_true", help="only each case's usual size")
parser.add_argument("--json", type=Path, help="merge the results into this file")
parser.add_argument(
    "--report", action="store_true", help="run no cases; update docs/reference/sweep.md from --json"
)
arguments = parser.parse_args()

results = Results.load(arguments.json)
if arguments.report:
    if not results.cases:
        parser.error(f"--report needs --json to name a file of sweep results; got {arguments.json}")
    update_page(results, Path(__file__).parents[2] / "docs/reference/sweep.md")
    parser.exit()

case_names = [*CASES, startup.CASE_NAME]
selected_names = [
    name for name in case_names if any(fnmatch(name, pattern) for pattern in arguments.patterns)
]
if not selected_names:
    parser.error(f"no case matches {arguments.patterns}; the cases are {', '.join(case_names)}")
results.cases = {name: results.cases[name] for name in CASES if name in results.cases}
results.machine = describe_machine()
print(results.machine)
warnings.filterwarnings("ignore", module="sklearn|statsmodels|glum|scipy|benchmarks")
for name in selected_names:
    if name in CASES:
        results.cases[name] = []
        for record in measure_case(CASES[name], arguments.quick):
            results.cases[name].append(record)
            print(format_progress(name, record), flush=True)
    elif not arguments.quick:
        results.startup = startup.measure_startup()
        print(*results.startup, sep="\n")
    if arguments.json:
        results.save(arguments.json)
