"""Write the fixtures of `cases.py`, with the release that they pin on the import path.

Usage: ``python -m tests.released.write_fixtures OUTPUT_DIRECTORY``. Those in `tests/version_1/`
come from commit 946ce9a, and must not be regenerated.
"""

import sys
from pathlib import Path

import numpy as np

import jaxreg
from tests.helpers import RELEASED_SCHEMES
from tests.released import cases


def write_pinned_draws(output_directory):
    draws = {}
    for name in cases.FITS:
        for scheme in (*RELEASED_SCHEMES, "bayesian:groups", "pairs:strata"):
            try:
                draws[f"{name} {scheme}"] = cases.compute_first_draws(name, scheme)
            except ValueError as error:
                print(f"Rejected: {name}, {scheme}: {error}")
    np.savez_compressed(output_directory / "pinned_draws.npz", **draws)


def write_saved_results(output_directory):
    """Save each result, and its in-memory member values, to `output_directory`."""
    expected = {}
    for file_stem, (fit_name, compute_result) in cases.SAVED_RESULTS.items():
        result = compute_result(cases.get_fit(fit_name))
        jaxreg.save(result, output_directory / f"{file_stem}.npz")
        members = cases.read_members(result)
        if isinstance(result, jaxreg.Draws):
            members["band"] = cases.compute_band(result)
        expected |= {f"{file_stem}: {name}": value for name, value in members.items()}
    np.savez_compressed(output_directory / "expected_members.npz", **expected)


if __name__ == "__main__":
    write_saved_results(Path(sys.argv[1]))
    write_pinned_draws(Path(sys.argv[1]))
