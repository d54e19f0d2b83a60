"""The errors of a fit with a noise model, corrected for small samples.

Maximum likelihood ignores the degrees of freedom that the curve uses, and so underestimates
variances and autocorrelations. Errors are therefore evaluated one scoring step towards the
restricted (REML) estimate, with Satterthwaite's degrees of freedom for the error that remains.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.noise.design import NoiseDesign
from jaxreg.numerics.stacks import divide, propagate_errors
from jaxreg.solvers.iterative.noise_expansion import Expansion

# The restricted estimate of a partial autocorrelation r is still biased towards 0, and an interval
# fails where it is most so. The step adds this multiple of r to the score of arctanh(r).
_PERSISTENCE_SCORE = 4


class NoiseErrors(NamedTuple):
    """Arrays with any leading axes. The *nuisance* is the log noise sd, then the coordinates."""

    covariance: Float[Any, "size size"]
    """That of the state under the model, with the skewness and kurtosis that the residuals show."""
    robust_covariance: Float[Any, "size size"]
    """That of the state, from the scores of the rows or of the groups."""
    nuisance: Float[Any, " m"]
    """The corrected estimate, which may lie beyond the bounds of the coordinates."""
    nuisance_covariance: Float[Any, "m m"]
    nuisance_root: Float[Any, "m m"]
    """Uncorrelated parts of its error under Gaussian noise, each at one standard deviation."""
    gls_covariance: Float[Any, "p p"]
    """That of the curve's coordinates by generalised least squares, at `nuisance`."""
    gls_factors: Float[Any, "m p p"]
    """The changes in `gls_covariance` along the rows of `nuisance_root`."""

    def compute_df(self, gradients: Float[np.ndarray, "... k p"]) -> Float[np.ndarray, "... k"]:
        """Return the degrees of freedom of linear functions of the curve's coordinates."""
        variances = propagate_errors(gradients, self.gls_covariance) ** 2
        gradients = gradients[..., None, :, :]
        errors = np.vecdot(gradients @ self.gls_factors, gradients)
        return divide(2, (divide(errors, variances[..., None, :]) ** 2).sum(axis=-2))


def build_points(
    design: NoiseDesign, states: Float[np.ndarray, "datasets draws size"], param_count: int
) -> Float[np.ndarray, "datasets draws size+m"]:
    """Return the points at which `expand_likelihood` describes the estimates `states`."""
    nuisance = design.to_nuisance(states[..., param_count:])
    return np.concatenate([states[..., :param_count], nuisance, nuisance], axis=-1)


@np.errstate(all="ignore")
def compute_errors(
    design: NoiseDesign,
    points: Float[np.ndarray, "datasets draws size+m"],
    fitted: Expansion,
    expand: Callable[[np.ndarray], Expansion],
    has_groups: bool,
) -> tuple[NoiseErrors, Float[np.ndarray, "datasets draws m m"]]:
    """Return the errors of fits, and the slopes of the nuisance's values in the nuisance.

    `fitted` is ``expand(points)``, for the `points` of `build_points`.
    """
    m, p = fitted.gram_derivatives.shape[-3:-1]
    estimate = points[..., -m:]
    row_count = fitted.products[..., -3, -3, None]
    df_factor = row_count / (row_count - p)
    restriction = -np.einsum("...ij,...mij->...m", fitted.gls_covariance, fitted.gram_derivatives)
    partials = slice(m - design.order, m)
    restriction[..., partials] += _PERSISTENCE_SCORE * np.tanh(estimate[..., partials])
    # With this factor, a constant variance becomes exactly the usual unbiased one.
    score = _sum_scores(fitted)[..., p:] + restriction * np.log(df_factor) * row_count / p
    nuisance = estimate + np.matvec(fitted.inverse_information[..., p:, p:], score)
    corrected = expand(np.concatenate([points[..., :-m], design.clip_nuisance(nuisance)], axis=-1))

    scale = np.where(np.arange(p + m) < p, 1, np.sqrt(df_factor))
    covariance = _compute_covariance(corrected) * scale[..., None] * scale[..., None, :]
    nuisance_covariance = covariance[..., p:, p:]
    to_state = np.broadcast_to(np.eye(p + m), covariance.shape).copy()
    to_state[..., p:, p:] = _compute_secants(design, estimate, nuisance_covariance)
    # A sum over whole groups is valid under any whitening, and so needs no correction.
    sandwich = (fitted if has_groups else corrected).sandwich
    gls = corrected.gls_covariance
    root = _factorize_covariance(corrected.inverse_information[..., p:, p:] * df_factor[..., None])
    derivatives = corrected.gram_derivatives + corrected.gram_derivatives.mT
    gram_changes = (root @ derivatives.reshape(*root.shape[:-1], -1)).reshape(derivatives.shape)
    errors = NoiseErrors(
        covariance=to_state @ covariance @ to_state.mT,
        robust_covariance=to_state @ sandwich @ to_state.mT,
        nuisance=nuisance,
        nuisance_covariance=nuisance_covariance,
        nuisance_root=root,
        gls_covariance=np.array(gls),
        gls_factors=gls[..., None, :, :] @ gram_changes @ gls[..., None, :, :],
    )
    return errors, to_state[..., p:, p:]


def _sum_scores(expansion: Expansion) -> Float[np.ndarray, "... size"]:
    """Return the sum over the rows of ``mean_loadings * z + sd_loadings * (z**2 - 1)``."""
    mean_sums, sd_sums = np.split(expansion.products[..., :-3, -3:], 2, axis=-2)
    return mean_sums[..., 1] + sd_sums[..., 2] - sd_sums[..., 0]


def _compute_covariance(expansion: Expansion) -> Float[np.ndarray, "... size size"]:
    """Return the sandwich for innovations that are identically distributed, but not Gaussian."""
    products = expansion.products
    inverse = expansion.inverse_information
    size = inverse.shape[-1]
    # Entry k is the mean of z to the power k + 2.
    moments = products[..., -3:, -1] / products[..., -3, -3, None]
    variance, third, fourth = np.moveaxis(moments[..., None, None], -3, 0)
    cross = third / variance**1.5 * products[..., :size, size:-3]
    excess_kurtosis = np.maximum(fourth / variance**2 - 3, 0)
    excess = cross + cross.mT + excess_kurtosis * products[..., size:-3, size:-3]
    return inverse + inverse @ np.where(variance > 0, excess, 0) @ inverse


def _compute_secants(
    design: NoiseDesign, nuisance: np.ndarray, covariance: np.ndarray
) -> Float[np.ndarray, "datasets draws m m"]:
    """Return the values' slopes over ± one sd. On a bound, a derivative may be infinite."""
    secants = np.zeros(covariance.shape)
    secants[..., 0, 0] = np.exp(nuisance[..., 0])
    for index, axis in list(enumerate(np.eye(nuisance.shape[-1])))[1:]:
        sd = np.sqrt(covariance[..., index, index, None])
        above, below = (design.from_nuisance(nuisance + sign * sd * axis) for sign in (1, -1))
        secants[..., 1:, index] = (above - below)[..., 1:] / (2 * sd)
    return secants


def _factorize_covariance(covariance: np.ndarray) -> np.ndarray:
    """Return R with ``R.T @ R`` equal to `covariance`, in which a variance may be 0."""
    root = np.empty(covariance.shape)
    for index in range(covariance.shape[-1]):
        pivot = covariance[..., index, index, None]
        row = covariance[..., index, :] * np.where(pivot > 0, pivot**-0.5, 0)
        root[..., index, :] = row
        covariance = covariance - row[..., None] * row[..., None, :]
    return root
