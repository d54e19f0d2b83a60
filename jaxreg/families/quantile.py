"""Quantile regression (Koenker and Bassett 1978)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.settings import check_between
from jaxreg.families.base import DeviceRows, Family, LossTerms, ResponseParams, WorkingProblem
from jaxreg.families.perturbation import Perturbation
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.check_loss import compute_check_loss
from jaxreg.numerics.distributions import compute_normal_quantile
from jaxreg.numerics.order_statistics import compute_hall_sheather_bandwidth, measure_tie_gap
from jaxreg.numerics.stacks import compute_weighted_mean, divide


@dataclass(frozen=True)
class Quantile(Family):
    """The curve below which a fraction `q` of the responses fall.

    It assumes no distribution. Default standard errors are of the ``"sparsity"`` kind. The
    ``"classical"`` ones are Powell's kernel sandwich, which is ``se = "ker"`` in R's quantreg.
    """

    q: float = 0.5

    is_differentiable: ClassVar[bool] = False
    perturbations: ClassVar[frozenset[Perturbation]] = frozenset(
        {
            Perturbation.WEIGHTS,
            Perturbation.POOLED_RESIDUALS,
            Perturbation.ROW_MULTIPLIERS,
            Perturbation.MIXED_RESIDUALS,
        }
    )
    score_name: ClassVar[str] = "check_loss"
    constant_names: ClassVar[tuple[str, ...]] = ("q",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", check_between("q", self.q, 0, 1))

    @property
    def quantile_level(self) -> float:
        return self.q

    @property
    def wild_multipliers(self) -> tuple[float, float, float]:
        # These keep the quantile of the noise at 0 (Feng, He and Hu 2011).
        return 2 * (1 - self.q), -2 * self.q, self.q

    def has_standard_errors(self, row_counts: np.ndarray, df: np.ndarray) -> np.ndarray:
        return (row_counts * min(self.q, 1 - self.q) >= 1 - 1e-9) & (df >= 3)

    def get_notes(self, row_counts: np.ndarray, noise_sd: np.ndarray) -> list[Note]:
        tail_count = row_counts.max() * min(self.q, 1 - self.q)
        if tail_count >= 3:
            return []
        code = NoteCode.EMPTY_QUANTILE_TAIL if tail_count < 1 else NoteCode.SPARSE_QUANTILE_TAIL
        return [Note(code, {"tail_count": tail_count})]

    def compute_score_losses(self, y: np.ndarray, params: ResponseParams) -> np.ndarray:
        residuals = y - params.mean
        return residuals * np.where(residuals < 0, self.q - 1, self.q)

    def compute_loss_terms(self, rows: DeviceRows) -> LossTerms:
        residuals = (rows.y - rows.predictor) * rows.sqrt_weights
        score = jnp.where(residuals < 0, self.q - 1, self.q) * rows.sqrt_weights / 2
        return LossTerms(compute_check_loss(residuals, self.q), score, jnp.zeros_like(score))

    def linearize_loss(self, rows: DeviceRows, counts: Array, param_count: int) -> WorkingProblem:
        bandwidth = rows.scale
        residuals = (rows.y - rows.predictor) * rows.sqrt_weights
        z = residuals / jnp.where(bandwidth > 0, bandwidth, jnp.inf)
        kernel_values = jnp.exp(-(z**2) / 2)
        mean_kernel_value = counts @ kernel_values / counts.sum()
        sparsity = bandwidth * math.sqrt(2 * math.pi) / mean_kernel_value
        # The rows that the curve interpolates count as lying on the side that has fewer.
        is_below = z < jnp.where(self.q < 0.5, 1e-6, -1e-6)
        return WorkingProblem(
            sqrt_weights=rows.sqrt_weights,
            residuals=jnp.where(is_below, self.q - 1, self.q) * sparsity,
            sd=jnp.sqrt(self.q * (1 - self.q)) * sparsity,
            relative_curvature=kernel_values / mean_kernel_value,
        )

    def compute_bandwidth(self, residuals: np.ndarray, is_used: np.ndarray) -> np.ndarray:
        """Return each data set's kernel bandwidth. A row on the curve has a residual of 0."""
        row_counts = np.maximum(is_used.sum(axis=-1), 1)
        half_width = compute_hall_sheather_bandwidth(self.q, row_counts)
        half_width /= 2 ** np.maximum(np.ceil(np.log2(half_width / min(self.q, 1 - self.q))), 0)
        upper = compute_normal_quantile(self.q + half_width)
        lower = compute_normal_quantile(self.q - half_width)
        return _estimate_robust_sd(residuals, is_used, row_counts) * (upper - lower)


def _estimate_robust_sd(
    residuals: np.ndarray, is_used: np.ndarray, row_counts: np.ndarray
) -> np.ndarray:
    """Return the lesser of the sd of `residuals` and their interquartile range over 1.34."""
    ordered = np.sort(np.where(is_used, residuals, np.nan))
    positions = np.broadcast_to((row_counts[:, None] - 1) * [0.25, 0.75], (len(ordered), 2))
    lower = np.take_along_axis(ordered, np.floor(positions).astype(int), -1)
    upper = np.take_along_axis(ordered, np.ceil(positions).astype(int), -1)
    quartile_sd = np.diff(lower + positions % 1 * (upper - lower))[:, 0] / 1.34
    deviations = residuals - compute_weighted_mean(residuals, is_used)
    variance = compute_weighted_mean(deviations**2, is_used)[:, 0]
    sd = np.sqrt(divide(variance * row_counts, np.maximum(row_counts - 1, 1)))
    if not (is_tied := quartile_sd == 0).any():
        return np.minimum(quartile_sd, sd)
    return np.where(is_tied, measure_tie_gap(residuals, is_used, 0.25), np.minimum(quartile_sd, sd))
