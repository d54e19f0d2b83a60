"""The mode of the posterior density of the user's parameters, without any Jacobian term."""

__lazy_modules__ = ["scipy.optimize"]

from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.optimize import minimize

from jaxreg.bayes.padding import DimensionPadding
from jaxreg.bayes.sampling import SamplerRun
from jaxreg.bayes.segments import BYTES_PER_VALUE, STATISTICS, TargetOperand, make_operand
from jaxreg.bayes.target import TargetDensity, reparameterize_target, unconstrain_values
from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.run import map_batched
from jaxreg.numerics.stacks import get_dataset, select_datasets


def find_map_estimates(run: SamplerRun) -> Float[np.ndarray, "datasets named"]:
    """Maximize each data set's density from its draw of greatest ``lp``; NaN if it has no draws."""
    padding = DimensionPadding.from_model(run.priors.model)
    user_priors = tuple(run.priors.proper_priors.values())
    target, data = padding.pad_target(run.target, run.data)
    is_constrained = False
    if run.priors.model.has_constrained_state:
        # A mode on the boundary is reached only in coordinates that enforce the constraint.
        target, data = reparameterize_target(run.priors, target, data, is_retry=False)
        is_constrained = target.reparameterization is not None
    cost = ElementCost(BYTES_PER_VALUE * run.priors.model.count_gradient_values())
    points = np.full((len(run.status), 1, run.points.shape[-1]), np.nan)
    for dataset in np.flatnonzero(~np.isnan(run.points[:, 0, 0])):
        values = run.chains.values[dataset].reshape(run.points.shape[1:])
        best_draw = values[run.chains.statistics[dataset, ..., STATISTICS.index("lp")].argmax()]
        initial_values = None if is_constrained else padding.pad_array(best_draw)
        operand = make_operand(select_datasets(data, [dataset]), user_priors)
        point = _maximize_density(target, operand, cost, initial_values)
        points[dataset] = padding.unpad_array(point)
    return run.priors.map_draws_to_named(points)[..., 0]


def _maximize_density(
    target: TargetDensity,
    operand: TargetOperand,
    cost: ElementCost,
    initial_values: np.ndarray | None,
) -> np.ndarray:
    """Return the point at the mode of a stack of one, by BFGS in the sampler's coordinates.

    The search starts at `initial_values`, or at the center if that is None.
    """
    data = get_dataset(operand[0], 0)
    unconstrained = data.center
    if initial_values is not None:
        unconstrained = unconstrain_values(initial_values, data.lower, data.upper)[0]
    initial_z = np.linalg.solve(data.inverse_whitener, unconstrained - data.center)
    batch = ElementBatch(operand, initial_z[None], cost)

    def evaluate_loss(z: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        outputs = map_batched(_LossKernel(target), batch.with_elements(z[None]))
        return get_dataset(fetch_arrays(outputs), 0)

    def compute_objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        (loss, _), gradient = evaluate_loss(z)
        if not np.isfinite(loss):
            return np.inf, np.zeros_like(z)
        return float(loss) - offset, gradient

    # The objective subtracts `offset`, which makes it 0 at `initial_z`.
    offset = 0.0
    offset = compute_objective(initial_z)[0]
    result = minimize(compute_objective, initial_z, jac=True, method="BFGS", options={"gtol": 1e-8})
    return evaluate_loss(result.x)[0][1]


@dataclass(frozen=True)
class _LossKernel:
    """Returns the negative log density and the point at a position, and the former's gradient."""

    target: TargetDensity

    def __call__(self, operand: TargetOperand, z: Array) -> tuple[tuple[Array, Array], Array]:
        data, user_priors = operand

        def compute_loss(z: Array) -> tuple[Array, Array]:
            values = self.target.compute_values(data, z)[0]
            loss = -self.target.compute_log_density(data, user_priors, values)
            return loss, self.target.compute_point(data, values)

        return jax.value_and_grad(compute_loss, has_aux=True)(z)
