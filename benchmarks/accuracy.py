"""Correct digits on NIST's reference problems, read from the same directory as in the tests."""

import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxreg

REFERENCE_DIRECTORY = Path(os.environ.get("JAXREG_REFERENCE_DATA", "../shared/reference"))


def format_correct_digits(actual: np.ndarray, certified: np.ndarray) -> str:
    """Return the minimum number of correct digits in `actual`, up to the 15 that are certified."""
    error = np.abs(np.subtract(actual, certified)) / np.where(np.equal(certified, 0), 1, certified)
    return f"{abs(np.log10(np.clip(np.abs(error).max(), 1e-15, 1))):.1f}"


def run_benchmark() -> None:
    """Print the table of digits."""
    print("\n| NIST set | Parameters | Standard errors | `numpy.linalg.lstsq` |\n|---|--:|--:|--:|")
    fits = {}
    for path in sorted(REFERENCE_DIRECTORY.glob("nist/linear/*.json")):
        case = json.loads(path.read_text(encoding="utf-8"))
        x = np.array(case["x"], float)
        model = jaxreg.Linear(intercept=case["intercept"])
        design = np.column_stack([np.ones((len(x), 1 if case["intercept"] else 0)), x])
        if x.shape[1] == 1 and case["degree"] > 1:
            model = jaxreg.Polynomial(case["degree"])
            design = x ** np.arange(case["degree"] + 1)
        fit = jaxreg.fit(model, x, case["y"], covariance="classical")
        certified = case["certified_params"]
        cells = (
            format_correct_digits(fit.params, certified),
            format_correct_digits(fit.stderr, case["certified_sd"]),
        )
        numpy_digits = format_correct_digits(np.linalg.lstsq(design, case["y"])[0], certified)
        print(f"| {path.stem} | {' | '.join(cells)} | {numpy_digits} |")
        fits[path.stem] = fit

    print("\n| NIST set | Pairs | Residual | Wild | Parametric |\n|---|--:|--:|--:|--:|")
    for name, fit in fits.items():
        schemes = "pairs", "residual", "wild", "parametric"
        print(
            f"| {name} | {' | '.join(_format_float32_error(fit, scheme) for scheme in schemes)} |"
        )

    nonlinear_scores = [
        _score_nonlinear_fit(json.loads(path.read_text(encoding="utf-8")), start_key)
        for path in sorted(REFERENCE_DIRECTORY.glob("nist/nonlinear/*.json"))
        for start_key in ("start1", "start2")
    ]
    if nonlinear_scores:
        param_digits = min(row[1] for row in nonlinear_scores)
        stderr_digits = min(row[2] for row in nonlinear_scores if row[0] != "Lanczos1")
        print(
            f"\nWorst of {len(nonlinear_scores)} nonlinear runs: parameters {param_digits}, "
            f"standard errors {stderr_digits}"
        )
        print(
            "Lanczos1's standard errors:",
            *(row[2] for row in nonlinear_scores if row[0] == "Lanczos1"),
        )


def _format_float32_error(fit: jaxreg.Fit, scheme: str) -> str:
    """Return the maximum difference of 9,999 draws in float32 and float64, in standard errors."""
    single, double = (
        jaxreg.bootstrap(fit, scheme=scheme, seed=0, precision=precision)
        for precision in ("float32", "float64")
    )
    assert (single.status == double.status).all()
    differences = np.abs(single.draws - double.draws)[double.status == 0]
    return (
        f"{(differences / np.where(differences > 0, fit.stderr, 1)).max():.0e}"
        if differences.any()
        else "0"
    )


def _score_nonlinear_fit(case: dict, start_key: str) -> tuple[str, float, float]:
    """Return the name of `case`, and the correct digits of its parameters and standard errors."""
    names = ", ".join(f"b{j + 1}" for j in range(len(case[start_key])))
    formula = case["model"].replace("x1", "x[:, 0]").replace("x2", "x[:, 1]")
    model = jaxreg.Curve(eval(f"lambda x, {names}: {formula}", dict(vars(jnp))), case[start_key])
    y = np.log(case["y"]) if case["name"] == "Nelson" else case["y"]
    fit = jaxreg.fit(model, case["x"], y, covariance="classical")
    pairs = (fit.params, case["certified_params"]), (fit.stderr, case["certified_sd"])
    return case["name"], *(float(format_correct_digits(*pair)) for pair in pairs)
