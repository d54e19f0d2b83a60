"""Base classes that add an estimated `dispersion` to a generalised linear model."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.families.base import DeviceRows, WorkingProblem
from jaxreg.families.glm import DistributionFamily, GLMFamily

# The largest Newton step in the log of a dispersion.
_MAX_LOG_STEP = 1.0
_DIFFERENCE_STEP = 1e-5


@dataclass(frozen=True, repr=False)
class DispersionFamily(GLMFamily):
    """A family whose one nuisance parameter is ``"dispersion"``."""

    nuisance_names: ClassVar[tuple[str, ...]] = ("dispersion",)

    @staticmethod
    def get_dispersion(rows: DeviceRows) -> Array:
        """Return the dispersion in `rows.nuisance`."""
        assert rows.nuisance is not None
        return rows.nuisance[0]


@dataclass(frozen=True, repr=False)
class PearsonDispersion(DispersionFamily):
    """The variance is proportional to the dispersion, which is Pearson's χ² over its df."""

    def linearize_loss(self, rows: DeviceRows, counts: Array, param_count: int) -> WorkingProblem:
        problem = super().linearize_loss(rows, counts, param_count)
        return problem._replace(sd=jnp.sqrt(self.get_dispersion(rows)))

    def update_nuisance(self, rows: DeviceRows, counts: Array, df: Array) -> Array:
        chi2 = counts @ self._compute_squares(rows, counts)
        return jnp.where(df > 0, chi2 / df, jnp.nan)[None]

    def compute_nuisance_influence(self, rows: DeviceRows, counts: Array) -> Array:
        squares = self._compute_squares(rows, counts)
        total = counts @ squares
        fractions = jnp.where(total > 0, squares / total - 1 / counts.sum(), 0)
        return jnp.where(counts > 0, self.get_dispersion(rows) * fractions, 0)[None]

    def _compute_squares(self, rows: DeviceRows, counts: Array) -> Array:
        return jnp.where(counts > 0, self.compute_pearson_residuals(rows) ** 2, 0)


@dataclass(frozen=True, repr=False)
class LikelihoodDispersion(DispersionFamily, DistributionFamily):
    """The dispersion maximises the likelihood, jointly with the coefficients. It may be 0."""

    nuisance_affects_fit: ClassVar[bool] = True

    @abstractmethod
    def get_dispersion_offset(self, rows: DeviceRows, counts: Array) -> Array:
        """Return a dispersion below which no row's likelihood changes much."""

    def update_nuisance(self, rows: DeviceRows, counts: Array, df: Array) -> Array:
        """Take one safeguarded Newton step in ``log(dispersion + offset)``."""
        dispersion = self.get_dispersion(rows)
        shifted = dispersion + self.get_dispersion_offset(rows, counts)

        def compute_score(value: Array) -> Array:
            return counts @ self._compute_dispersion_scores(rows, counts, value)

        # A finite difference compiles much faster than a second derivative.
        points = dispersion + shifted * jnp.array([0, _DIFFERENCE_STEP])
        score, next_score = jax.vmap(compute_score)(points)
        curvature = (score - next_score) / _DIFFERENCE_STEP - score
        step = jnp.where(curvature > 0, score / curvature, jnp.sign(score) * _MAX_LOG_STEP)
        step = jnp.clip(step, -_MAX_LOG_STEP, _MAX_LOG_STEP)
        return jnp.maximum(dispersion + shifted * jnp.expm1(step), 0)[None]

    def compute_nuisance_scores(self, rows: DeviceRows, counts: Array) -> Array:
        return self._compute_dispersion_scores(rows, counts, self.get_dispersion(rows))[None]

    def compute_nuisance_influence(self, rows: DeviceRows, counts: Array) -> Array:
        scores = self.compute_nuisance_scores(rows, counts)[0]
        # On the boundary the scores do not sum to 0, and the Hessian may have either sign.
        scores = jnp.where(counts > 0, scores - counts @ scores / counts.sum(), 0)
        information = counts @ scores**2
        return jnp.where(information > 0, scores / information, 0)[None]

    def _compute_dispersion_scores(self, rows: DeviceRows, counts: Array, value: Array) -> Array:
        """Return the derivative of each row's log likelihood in the dispersion, at `value`."""
        mean = self.compute_device_mean(rows)

        def compute_log_probs(dispersion: Array) -> Array:
            varied = rows._replace(nuisance=dispersion[None])
            loss = self.compute_device_deviance(varied, mean) * self.compute_loss_precision(varied)
            return self.compute_saturated_log_prob(varied) - loss / 2

        scores = jax.jvp(compute_log_probs, (value,), (jnp.ones(()),))[1]
        return jnp.where(counts > 0, scores, 0)
