"""Rejection of a `Custom` kernel whose fit is sensitive to the rounding of a float32 variable."""

from dataclasses import replace

import jax
import numpy as np

from jaxreg.data.functions import find_variables, replace_variable
from jaxreg.models.gp.custom import Custom
from jaxreg.models.gp.kernel import Kernel
from jaxreg.models.gp.layout import KernelLayout, replace_leaves
from jaxreg.models.gp.rows import NOISE_INDEX, compute_nominal_variances
from jaxreg.models.gp.solution import GPSolution
from jaxreg.models.iterative import rounding
from jaxreg.numerics.stacks import get_dataset

_MAX_ROWS = 256


def check_rounding(kernel: Kernel, solution: GPSolution) -> None:
    """Raise `ValueError` if perturbing a variable by its rounding error changes `solution`."""
    layout = solution.problem.layout
    leaves = layout.get_fitted_leaves(kernel)
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Custom):
            continue
        for name, value in find_variables(leaf.f, rounding.is_rounded):
            with jax.enable_x64(True):
                perturbed_values = list(rounding.perturb_value(value))
            for perturbed in perturbed_values:
                perturbed_leaf = replace(leaf, f=replace_variable(leaf.f, value, perturbed))
                perturbed_leaves = iter([*leaves[:index], perturbed_leaf, *leaves[index + 1 :]])
                perturbed_layout = KernelLayout(
                    replace_leaves(kernel, perturbed_leaves), layout.input_names
                )
                if shift := _measure_shift(solution, perturbed_layout):
                    effect = f"the kernel by {shift:.2g}"
                    raise ValueError(rounding.describe_rounding(name, value, effect))


def _measure_shift(solution: GPSolution, perturbed_layout: KernelLayout) -> float:
    """Return the largest change in a covariance, or 0 if the data could not detect the change."""
    problem = solution.problem
    succeeded = np.flatnonzero(~solution.failed)
    datasets_by_noise = succeeded[np.argsort(solution.theta[succeeded, NOISE_INDEX])]
    for dataset in datasets_by_noise[: rounding.MAX_DATASETS]:
        x, used, relative_variance = get_dataset(
            (problem.rows.x, problem.rows.used, problem.rows.relative_variance), dataset
        )
        rows = np.flatnonzero(used)
        rows = rows[:: (len(rows) - 1) // _MAX_ROWS + 1]
        theta = solution.theta[dataset]
        a = x[:, rows, None]
        b = x[:, None, rows]
        with jax.enable_x64(True):
            fitted, perturbed = (
                np.asarray(layout.covariance(theta, a, b))  # type: ignore[arg-type]
                for layout in (problem.layout, perturbed_layout)
            )
        shift = perturbed - fitted
        max_shift = np.abs(shift).max()
        if not max_shift > rounding.MIN_RELATIVE_SHIFT * np.abs(fitted).max():
            continue
        noise = compute_nominal_variances(theta, relative_variance[rows])
        eigenvalues, eigenvectors = np.linalg.eigh(fitted + np.diag(noise))
        whitener = eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-12 * eigenvalues[-1]))
        # The Fisher distance between the two normal distributions, which is in standard errors.
        distance = np.linalg.norm(whitener.T @ shift @ whitener) / np.sqrt(2)
        if distance * np.sqrt(used.sum() / len(rows)) > rounding.MAX_SHIFT_IN_STDERRS:
            return float(max_shift)
    return 0.0
