"""The likelihood with the parameters of a mean `Curve` at their optimum, for any solver.

At each θ, Levenberg-Marquardt minimizes the residuals' norm under the inverse covariance. By the
envelope theorem, the gradient in θ is then that of the solver with the mean held fixed.
"""

from types import ModuleType

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxreg.means.base import evaluate_with_repair
from jaxreg.models.gp.layout import CovarianceFunction
from jaxreg.models.gp.rows import CurveRows, GPRows, LossEvaluation
from jaxreg.numerics.levenberg import LMSettings, Objective, QuadraticModel, minimize_objective

# The tolerance is in standard errors. One more Gauss-Newton step follows it.
_SETTINGS = LMSettings(use_qr=False, tolerance=1e-4, max_steps=40, damping=0.0)
_RELATIVE_ROUNDOFF = 1e-10


def _get_curve(rows: GPRows[Array]) -> tuple[CurveRows[Array], Array]:
    """Return the curve of `rows`, and the points at which to evaluate it."""
    assert rows.curve is not None
    return rows.curve, rows.x if rows.curve.points is None else rows.curve.points


def _align_with_rows(rows: GPRows[Array], values: Float[Array, "*columns points"]) -> Array:
    """Return `values` in the order of the padded `rows`, with 0 for those that are unused."""
    if _get_curve(rows)[0].points is not None:
        padding = [(0, 0)] * (values.ndim - 1) + [(0, len(rows.y) - values.shape[-1])]
        values = jnp.pad(values, padding)
        values = values if rows.order is None else values[..., rows.order]
    return jnp.where(jnp.broadcast_to(rows.used, values.shape), values, 0)


def compute_curve_change(rows: GPRows[Array], params: Array) -> Float[Array, " n"]:
    """Return the curve at `params` less that at its anchor. It can be differentiated."""
    curve, x = _get_curve(rows)
    values = evaluate_with_repair(curve.function, x, curve.fixed, params)
    anchored = curve.function.compute_predictor(x, curve.anchor, curve.fixed)
    return _align_with_rows(rows, values - anchored)


def evaluate_loss(
    solver: ModuleType,
    covariance: CovarianceFunction,
    theta: Array,
    rows: GPRows[Array],
    rescale: Array,
    gradient: bool,
) -> LossEvaluation[Array]:
    """Return ``solver.evaluate_loss`` at the optimal parameters of ``rows.curve``."""
    curve, x = _get_curve(rows)
    function = curve.function
    plain_rows = rows._replace(basis=rows.basis[:0], curve=None)
    compute_gram = solver.make_gram_function(covariance, theta, plain_rows)
    anchored = function.compute_predictor(x, curve.anchor, curve.fixed)
    lower, upper = curve.limits.T

    def build_model(params: Array, use_qr: bool) -> QuadraticModel:
        values, jacobian = function.compute_jacobian(
            x, params, curve.fixed, function.needs_accurate_jacobian
        )
        residuals = rows.y - _align_with_rows(rows, values - anchored)
        gram = compute_gram(jnp.vstack([-_align_with_rows(rows, jacobian), residuals[None]]))
        chi2 = jnp.abs(gram[-1, -1])
        noise_scale = jnp.sqrt(chi2 / rows.used.sum())
        roundoff = _RELATIVE_ROUNDOFF * chi2
        return QuadraticModel(gram, None, jnp.sqrt(chi2), noise_scale, loss_roundoff=roundoff)

    state = minimize_objective(Objective(build_model, None, lower, upper), curve.anchor, _SETTINGS)
    is_converged = state.point.is_converged(_SETTINGS.tolerance)
    params = jnp.where(is_converged, state.get_final_params(lower, upper), state.point.params)
    values = function.compute_predictor(x, params, curve.fixed)
    residuals = rows.y - _align_with_rows(rows, values - anchored)
    evaluation = solver.evaluate_loss(
        covariance, theta, plain_rows._replace(y=residuals), rescale, gradient
    )
    # A parameter that is on a bound, or has no effect, is independent of the others.
    information = state.point.gram[:-1, :-1] * (curve.units[:, None] * curve.units[None])
    is_free = state.point.is_free & (jnp.diagonal(information) > 0)
    placeholder = jnp.where(is_free.any(), jnp.diagonal(information).max(), 1) * jnp.eye(
        len(params)
    )
    return evaluation._replace(
        coefficients=(params - curve.anchor) / curve.units,
        information=jnp.where(is_free[:, None] & is_free[None], information, placeholder),
    )
