"""The first steps of a refit in float32, for a card whose float64 is slow.

They only move the start of the float64 search, so they affect its time and not its optimum.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.numerics.levenberg import LMSettings, minimize_objective
from jaxreg.solvers.iterative.resampled_problem import ResampledProblem

_SETTINGS = LMSettings(use_qr=False, tolerance=1e-3, max_steps=8, damping=1e-5)
FINAL_TOLERANCE = 1e-4
"""That of the float64 search which follows, and which ends with one more step."""


def improve_start(replicate: ResampledProblem, start: Array) -> Array:
    """Return the optimum of `replicate` in float32; or `start`, if float32 cannot find it."""

    def narrow_array(leaf: Array) -> Array:
        return jnp.asarray(
            leaf, jnp.float32 if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else jnp.int32
        )

    arrays = replicate.problem, replicate.counts, replicate.whitened_noise, start
    problem, counts, noise, narrow_start = jax.tree.map(narrow_array, arrays)
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        family = replicate.family.bind_constants(problem.family_constants)
        narrow = replicate._replace(
            family=family, problem=problem, counts=counts, whitened_noise=noise
        )
        state = minimize_objective(narrow.build_objective(problem.scale), narrow_start, _SETTINGS)
        point = state.point
        is_converged = point.reducible_norm <= _SETTINGS.tolerance * point.tolerance_scale
        params = state.get_final_params(problem.lower, problem.upper)
    improved = jnp.clip(params.astype(float), replicate.problem.lower, replicate.problem.upper)
    return jnp.where(is_converged, improved, start)
