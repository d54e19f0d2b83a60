"""Each row's score as a quadratic function of its predictors, with a bound on the remainder.

A row has m *predictors*: its linear predictor, then any nuisance parameters that affect the fit.
Its score is the gradient of its log likelihood in those. Derivatives are finite differences, so
one small kernel serves every order, and the remainder is measured against the same polynomial.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.engine.elements import ElementBatch
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.run import map_batched
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.solvers.iterative.fits import estimate_element_cost
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem

type RowValues = Float[np.ndarray, "datasets m n"]

# In standard errors of each predictor.
_DIFFERENCE_STEP = 1e-3


def _make_stencil(predictor_count: int) -> Float[np.ndarray, "points m"]:
    """Return the grid ``{0, -1, 1}**predictor_count``, with its center first."""
    return np.array(list(itertools.product((0.0, -1.0, 1.0), repeat=predictor_count)))


@dataclass(frozen=True)
class _ScoreKernel:
    """Evaluates the scores at the stencil, scaled by `half_widths`, around the full fit."""

    kernel: IterativeKernel

    def __call__(
        self, problem: IterativeProblem, half_widths: Float[Array, "m n"]
    ) -> Float[Array, "points m n"]:
        replicate = self.kernel.build_full_replicate(problem)
        family = replicate.family
        center = replicate.build_rows(replicate.compute_predictor(problem.start), problem.scale)

        def compute_scores(point: Array) -> Array:
            rows = center._replace(predictor=center.predictor + point[0] * half_widths[0])
            nuisance_scores = []
            if family.nuisance_affects_fit:
                assert problem.nuisance is not None
                rows = rows._replace(nuisance=problem.nuisance + point[1:] * half_widths[1:, 0])
                nuisance_scores = list(family.compute_nuisance_scores(rows, replicate.counts))
            score = family.compute_loss_terms(rows).score
            is_feasible = rows.predictor <= jnp.maximum(family.max_predictor, center.predictor)
            score = jnp.where(is_feasible, score, jnp.nan)
            return replicate.mask_unused(jnp.stack([score, *nuisance_scores]))

        return jax.vmap(compute_scores)(jnp.asarray(_make_stencil(len(half_widths))))


class ScorePolynomial(NamedTuple):
    """The scores at changes t in the predictors are ``scores - curvature·t + quadratic·t·t``."""

    scores: RowValues
    curvature: Float[np.ndarray, "datasets m m n"]
    quadratic: Float[np.ndarray, "datasets m m m n"]

    def compute_linear_terms(self, changes: RowValues) -> RowValues:
        """Return the terms of first order in `changes`."""
        return -np.einsum("dlan,dan->dln", self.curvature, changes)

    def compute_quadratic_terms(self, changes: RowValues) -> RowValues:
        """Return the terms of second order in `changes`."""
        return np.einsum("dlabn,dan,dbn->dln", self.quadratic, changes, changes)


class ScoreExpansion:
    """The scores of a stack of fits whose predictor is linear in the parameters."""

    def __init__(
        self,
        solution: IterativeSolution,
        noise_sd: Float[np.ndarray, " datasets"],
        predictor_errors: RowValues,
    ) -> None:
        """Divide the scores by ``noise_sd**2``, which makes them those of a log likelihood.

        `predictor_errors` are standard errors. A predictor that has none is taken as constant.
        """
        kernel, self._problem = solution.kernel.prepare_for_device(solution.problem)
        self._kernel = _ScoreKernel(kernel)
        self._variance = noise_sd[:, None, None, None] ** 2
        self.polynomial = self._fit_polynomial(_DIFFERENCE_STEP * predictor_errors)

    def measure_remainders(self, half_widths: RowValues) -> RowValues:
        """Return the polynomial's largest error at the stencil; NaN if a point is infeasible."""
        polynomial = self.polynomial
        scores = self._evaluate_scores(half_widths)
        remainders = np.zeros(half_widths.shape)
        for index, point in enumerate(_make_stencil(half_widths.shape[1])[1:], 1):
            changes = point[:, None] * half_widths
            errors = scores[:, index] - polynomial.scores
            errors -= polynomial.compute_linear_terms(changes)
            errors -= polynomial.compute_quadratic_terms(changes)
            remainders = np.maximum(remainders, np.abs(errors))
        return remainders

    def _fit_polynomial(self, steps: RowValues) -> ScorePolynomial:
        dataset_count, m, n = steps.shape
        scores = self._evaluate_scores(steps)
        stencil = _make_stencil(m)
        products = (stencil[:, None] * stencil[..., None]).reshape(len(stencil), -1)
        differences = (scores - scores[:, :1]).swapaxes(1, 2)
        coefficients = np.linalg.pinv(np.hstack([stencil, products])) @ differences
        steps = np.where(steps > 0, steps, np.inf)
        curvature = -coefficients[:, :, :m] / steps[:, None]
        quadratic = coefficients[:, :, m:].reshape(dataset_count, m, m, m, n)
        quadratic = quadratic / (steps[:, None, None] * steps[:, None, :, None])
        return ScorePolynomial(scores[:, 0], curvature, quadratic)

    def _evaluate_scores(self, half_widths: RowValues) -> Float[np.ndarray, "datasets points m n"]:
        cost = estimate_element_cost(self._problem, len(half_widths))
        batch = ElementBatch(self._problem, pad_rows(half_widths), cost)
        scores = np.asarray(map_batched(self._kernel, batch))
        return scores[..., : half_widths.shape[-1]] / self._variance
