"""Many fits of one curve by optimistix's Levenberg-Marquardt, under `vmap`."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

BATCH_SIZE = 100


@jax.enable_x64(True)
def compile_optimistix_solver(
    mean_function: Callable[..., Array], n: int, p: int
) -> Callable[..., np.ndarray]:
    """Compile a solver that takes initial parameters and `BATCH_SIZE` rows of x, y and weights."""
    import optimistix

    def fit_dataset(initial_params: Array, x: Array, y: Array, weights: Array) -> Array:
        def compute_residuals(params: Array, _: None) -> Array:
            return (mean_function(x, *params) - y) * weights**0.5

        solver = optimistix.LevenbergMarquardt(1e-8, 1e-8)
        return optimistix.least_squares(
            compute_residuals, solver, initial_params, throw=False
        ).value

    batched_fit = jax.jit(jax.vmap(fit_dataset, (None, 0, 0, 0)))
    compiled = batched_fit.lower(np.ones(p), *np.ones((3, BATCH_SIZE, n))).compile()

    @jax.enable_x64(True)
    def solve_batch(initial_params: np.ndarray, *rows: np.ndarray) -> np.ndarray:
        return np.asarray(compiled(initial_params, *np.broadcast_arrays(*rows)))

    return solve_batch
