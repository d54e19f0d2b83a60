"""Leaving out one unit at a time, in closed form. A unit is a row, or a group of rows."""

from functools import cached_property, singledispatch
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxreg.estimates.linearization import Linearization, estimate_sd
from jaxreg.numerics.stacks import (
    apply_matrices,
    batch_groups_by_size,
    divide,
    get_dataset,
    make_slices,
    select_datasets,
    sum_by_group,
    sum_squares,
)
from jaxreg.solvers.least_squares import refit_by_qr
from jaxreg.solvers.sandwich import FULL_LEVERAGE

# Beyond this leverage the closed form loses more than 5 digits, so the unit is refitted by QR.
_MAX_CLOSED_FORM_LEVERAGE = 1 - 1e-5


class UnitLeverages(NamedTuple):
    """The largest eigenvalue of each unit's block of the hat matrix, and the largest below 1."""

    maximum: Float[np.ndarray, "datasets units"]
    max_below_one: Float[np.ndarray, "datasets units"]


def inflate_residuals(
    linearization: Linearization, groups: Int[np.ndarray, " n"] | None, power: float
) -> tuple[Float[np.ndarray, "datasets n"], Float[np.ndarray, "datasets units"]]:
    """Return each unit's residuals times ``(I - H)**-power``, and its largest leverage.

    H is the unit's block of the hat matrix. A `power` of 1 gives held-out residuals, and ½
    gives residuals with the variance of the noise (Bell and McCaffrey 2002).
    """
    residuals, leverages = inflate_rows(
        linearization, linearization.residuals[:, None], groups, power
    )
    return residuals[:, 0], leverages.maximum


def inflate_rows(
    linearization: Linearization,
    values: Float[np.ndarray, "datasets m n"],
    groups: Int[np.ndarray, " n"] | None,
    power: float,
) -> tuple[Float[np.ndarray, "datasets m n"], UnitLeverages]:
    """As `inflate_residuals`, for any `values`. Directions of leverage 1 are given 0."""
    if groups is not None:
        return inflate_groups(linearization, values, groups, power)
    leverage = linearization.leverage
    leverages = UnitLeverages(leverage, np.where(leverage < FULL_LEVERAGE, leverage, 0))
    return values * _compute_factor(leverage, power)[:, None], leverages


def _compute_factor(leverage: np.ndarray, power: float) -> np.ndarray:
    return np.where(leverage < FULL_LEVERAGE, 1 - leverage, np.inf) ** -power


@singledispatch
def inflate_groups(
    linearization: Linearization, values: np.ndarray, groups: np.ndarray, power: float
) -> tuple[np.ndarray, UnitLeverages]:
    """As `inflate_rows`. A problem whose hat matrix is not ``qᵀq`` registers its own."""
    q = linearization.q
    inflated = np.empty_like(values)
    leverages = UnitLeverages(*np.empty((2, len(q), groups.max() + 1)))
    for units, rows in batch_groups_by_size(groups):
        block = q[..., rows].swapaxes(1, 2)
        block_values = values[..., rows].swapaxes(1, 2)
        if block.shape[-1] <= block.shape[-2]:
            eigenvalues, vectors = np.linalg.eigh(block.mT @ block)
            factors = _compute_factor(eigenvalues, power) - 1
        else:
            # The smaller Gram matrix has the same eigenvalues. These vectors have their roots as
            # norms, and the quotient tends to `power`.
            eigenvalues, vectors = np.linalg.eigh(block @ block.mT)
            vectors = block.mT @ vectors
            is_nonzero = eigenvalues > 1e-8
            quotients = (_compute_factor(eigenvalues, power) - 1) / np.where(
                is_nonzero, eigenvalues, 1
            )
            factors = np.where(is_nonzero, quotients, power)
        correction = (block_values @ vectors * factors[..., None, :]) @ vectors.mT
        inflated[..., rows] = (block_values + correction).swapaxes(1, 2)
        leverages.maximum[:, units] = np.minimum(eigenvalues[..., -1], 1)
        leverages.max_below_one[:, units] = eigenvalues.max(
            axis=-1, where=eigenvalues < FULL_LEVERAGE, initial=0
        )
    return inflated, leverages


def compute_cooks_distance(
    linearization: Linearization, displacement: Float[np.ndarray, "datasets units"]
) -> np.ndarray:
    """Scale `displacement`, the weighted sums of squared changes in the fitted values."""
    scale = linearization.effective_param_count * linearization.noise_sd**2
    return np.where(displacement == 0, 0, divide(displacement, scale[:, None]))


class Jackknife:
    """The fits without each unit. Where the other units do not determine the fit, all is NaN."""

    def __init__(self, linearization: Linearization, groups: Int[np.ndarray, " n"] | None) -> None:
        self._linearization = linearization
        self._groups = groups
        solution = linearization.solution
        self.residuals, self.leverage = inflate_residuals(linearization, groups, 1)
        """Held-out residuals, times the square roots of the weights."""
        self.residuals[solution.failed] = np.nan

        needs_fallback = (self.leverage > _MAX_CLOSED_FORM_LEVERAGE) & ~solution.failed[:, None]
        self._fallback_indices = np.nonzero(needs_fallback)
        datasets, units = self._fallback_indices
        self._fallback_steps = np.empty((len(units), solution.q.shape[1]))
        for chunk in make_slices(len(units), solution.q[0].size):
            self._fallback_steps[chunk] = self._refit_units(datasets[chunk], units[chunk])

    @cached_property
    def steps(self) -> Float[np.ndarray, "datasets p units"]:
        """Each fit's δ."""
        steps = sum_by_group(self._linearization.q * -self.residuals[:, None], self._groups)
        datasets, units = self._fallback_indices
        steps[datasets, :, units] = self._fallback_steps
        return steps

    @cached_property
    def displacement(self) -> Float[np.ndarray, "datasets units"]:
        """The squared distance that each fit moves the fitted values."""
        steps = self.steps
        if (penalty := self._linearization.penalty) is None:
            return sum_squares(steps.mT)
        return np.einsum("dpu,dpu->du", steps, steps - penalty @ steps)

    @property
    def cooks_distance(self) -> Float[np.ndarray, "datasets units"]:
        """That displacement, relative to the size of the fit's confidence region."""
        return compute_cooks_distance(self._linearization, self.displacement)

    @cached_property
    def noise_sd(self) -> Float[np.ndarray, "datasets units"]:
        """Each fit's noise sd."""
        linearization = self._linearization
        if not linearization.is_sd_estimated:
            return np.broadcast_to(linearization.noise_sd[:, None], self.displacement.shape)
        rss = linearization.rss[:, None] + self.displacement
        rss -= sum_by_group(self.residuals**2, self._groups)
        gradient = apply_matrices(linearization.q, linearization.residuals)
        rss -= 2 * apply_matrices(self.steps.mT, gradient)
        df = linearization.df[:, None] - sum_by_group(linearization.data.used, self._groups)
        return estimate_sd(np.maximum(rss, 0), df)

    def _refit_units(self, datasets: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Return δ without each of `units` by QR, and store their held-out residuals."""
        solution = self._linearization.solution
        labels = np.arange(self.residuals.shape[1]) if self._groups is None else self._groups
        is_held_out: np.ndarray = labels == units[:, None]
        steps = np.full((len(units), solution.q.shape[1]), np.nan)
        pairs = zip(datasets, is_held_out, strict=True)
        preserves_rank = np.array(
            [_preserves_rank(get_dataset(solution.q, d), mask) for d, mask in pairs]
        )
        if preserves_rank.any():
            counts = np.where(is_held_out[preserves_rank], 0.0, 1.0)
            steps[preserves_rank] = refit_by_qr(solution, datasets[preserves_rank], counts)[0]
        q, residuals = select_datasets((solution.q, solution.residuals), datasets)
        indices, rows = np.nonzero(is_held_out)
        self.residuals[datasets[indices], rows] = (residuals - apply_matrices(q.mT, steps))[
            is_held_out
        ]
        return steps


def build_jackknife(
    linearization: Linearization, groups: Int[np.ndarray, " n"] | None
) -> Jackknife:
    """Return the `Jackknife` that suits `linearization`."""
    return linearization.get_variant(Jackknife)(linearization, groups)


def _preserves_rank(q: Float[np.ndarray, "p n"], is_held_out: np.ndarray) -> bool:
    """Return whether the other rows have any component along the held-out rows' main direction."""
    direction = np.linalg.svd(q[:, is_held_out], full_matrices=False)[0][:, 0]
    return not np.linalg.norm((direction @ q)[~is_held_out]) < 1e-13
