"""Known errors in x as well as in y, fitted by orthogonal distance regression.

For given parameters each point's true x is estimated separately, so the cost is linear in n. The
rest is an ordinary least-squares problem in the parameters (Boggs, Byrd and Schnabel 1987).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxreg.error_structures.base import ErrorStructure
from jaxreg.numerics.factor import EPS
from jaxreg.numerics.stacks import compress_rows

_MAX_STEPS = 100


class NearestPoints(NamedTuple):
    """The points of a curve that are nearest to the data, in the metric of the error bars."""

    x: Float[Array, "d n"]
    sqrt_weights: Float[Array, " n"]
    """Reduced for the error that x adds through the curve's slope."""
    residuals: Float[Array, " n"]
    """Signed distances, positive where the curve is above the point."""
    x_magnitude: Float[Array, " n"]
    """The size of x in the units of `residuals`, which sets its part of their rounding error."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ErrorsInX(ErrorStructure):
    """The structure of a fit with `sigma` and `sigma_x`."""

    x_sd: Float[np.ndarray, "datasets d n"]

    has_exact_x: ClassVar[bool] = False
    argument_name: ClassVar[str] = "sigma_x"
    title_suffix: ClassVar[str] = " with errors in x"

    def select_rows(self, is_kept: np.ndarray) -> Self:
        return compress_rows(self, is_kept)

    def to_solver_form(self, unit_sd: np.ndarray) -> Self:
        return replace(self, weights=None, x_sd=self.x_sd / unit_sd[:, None, None])

    def get_incompatibility(self, reweights_rows: bool, draws_from_family: bool) -> str | None:
        if reweights_rows or draws_from_family:
            return None
        return "puts all the noise in y, but the fit has errors in x"

    def to_fit_arguments(
        self, unit_sd: float, predictor_names: Sequence[str]
    ) -> dict[str, np.ndarray | dict[str, np.ndarray]]:
        sigma_x = dict(zip(predictor_names, self.x_sd[0], strict=True))
        return super().to_fit_arguments(unit_sd, predictor_names) | {"sigma_x": sigma_x}

    def find_nearest_points(
        self,
        curve: Callable[[Array], Array],
        x: Array,
        y: Array,
        sqrt_weights: Array,
        unit_sd: Array,
        is_linear_in_x: bool,
    ) -> NearestPoints:
        """Shift each x to minimise the sum of its two squared errors, on the device.

        Unless the curve `is_linear_in_x`, that point may be on either side of a peak, or the
        measured x may be outside the curve's domain. So the search also starts 2.5 error bars to
        each side. A shift of `unit_sd` is one error bar.
        """
        x_sd = jnp.asarray(self.x_sd)
        scaled_x = jnp.abs(x) / jnp.where(x_sd > 0, x_sd, 1)

        def compute_residuals(shift: Array) -> Array:
            return (curve(x + shift * x_sd) - y) * sqrt_weights

        def compute_cost(shift: Array) -> Array:
            return compute_residuals(shift) ** 2 + (shift**2).sum(axis=0)

        def linearize_at(shift: Array) -> tuple[Array, Array, Array]:
            """Return the residuals in y, their gradient, and the tangent's residuals at `x`."""
            residuals, vjp_fn = jax.vjp(compute_residuals, shift)
            (gradient,) = vjp_fn(jnp.ones_like(residuals))
            gradient = jnp.where((x_sd > 0) & jnp.isfinite(gradient), gradient, 0)
            return residuals, gradient, residuals - (gradient * shift).sum(axis=0)

        def project_on_tangent(gradient: Array, tangent_residuals: Array) -> Array:
            return -gradient * (tangent_residuals / (1 + (gradient**2).sum(axis=0)))[None]

        def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            shift, step_fraction, _, step_count = state
            residuals, gradient, tangent_residuals = linearize_at(shift)
            step = project_on_tangent(gradient, tangent_residuals) - shift
            decrease = (step**2).sum(axis=0) + (gradient * step).sum(axis=0) ** 2

            def differentiate(point: Array) -> Array:
                return jax.jvp(compute_residuals, (point,), (step,))[1]

            # The second derivative turns that Gauss-Newton step into Newton's.
            curvature = jax.jvp(differentiate, (shift,), (step,))[1]
            newton_factor = 1 / jnp.maximum(
                1 + jnp.nan_to_num(residuals * curvature / decrease), 0.25
            )
            trial = shift + step * (step_fraction * newton_factor)[None]
            cost = residuals**2 + (shift**2).sum(axis=0)
            magnitude = jnp.abs(y * sqrt_weights) + (jnp.abs(gradient) * scaled_x).sum(axis=0)
            roundoff = 8 * EPS * magnitude
            is_better = compute_cost(trial) <= cost + (1e-14 * cost + 4 * roundoff * jnp.sqrt(cost))
            is_active = jnp.sqrt(decrease) * step_fraction > 1e-7 * jnp.sqrt(cost) + roundoff
            step_fraction = jnp.where(
                is_better, jnp.minimum(2 * step_fraction, 1), step_fraction / 4
            )
            shift = jnp.where(is_better[None], trial, shift)
            return shift, step_fraction, is_active.any(), step_count + 1

        def minimize_from(start: Array) -> tuple[Array, Array]:
            initial: tuple[Array, ...] = start, jnp.ones_like(y), jnp.bool_(True), jnp.int32(0)
            final = lax.while_loop(
                lambda state: state[2] & (state[3] < _MAX_STEPS), take_step, initial
            )
            return final[0], jnp.nan_to_num(compute_cost(final[0]), nan=jnp.inf)

        if is_linear_in_x:
            shift = project_on_tangent(*linearize_at(jnp.zeros_like(x))[1:])
        else:
            starts = (
                jnp.array([0, 2.5, -2.5])[:, None, None] * jnp.where(x_sd > 0, unit_sd, 0)[None]
            )
            shifts, costs = jax.vmap(minimize_from)(starts)
            shift = jnp.take_along_axis(shifts, costs.argmin(axis=0)[None, None], axis=0)[0]
        residuals, gradient, tangent_residuals = linearize_at(shift)
        distance = jnp.sqrt(residuals**2 + (shift**2).sum(axis=0))
        inflation = jnp.sqrt(1 + (gradient**2).sum(axis=0))
        return NearestPoints(
            x=x + shift * x_sd,
            sqrt_weights=sqrt_weights / inflation,
            residuals=jnp.where(tangent_residuals < 0, -distance, distance),
            x_magnitude=(jnp.abs(gradient) * scaled_x).sum(axis=0) / inflation,
        )
