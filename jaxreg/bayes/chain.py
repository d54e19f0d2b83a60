"""The state of a NUTS chain, and the part of the warm-up that runs between segments.

Warm-up follows Stan's schedule. But where Stan would estimate a mass matrix from a window of draws,
a chain changes its coordinates. So the compiled code is the same for any length of warm-up, and
contains no call to LAPACK, which would stop XLA from compiling it as one loop on a CPU.
"""

__lazy_modules__ = ["numpyro.infer.hmc_util"]

from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, UInt32
from numpyro.infer.hmc_util import build_adaptation_schedule

from jaxreg.bayes.segments import UNEVALUATED_POTENTIAL, ChainDraws, draw_initial_positions
from jaxreg.engine.arrays import run_where_stored
from jaxreg.numerics.stacks import get_namespace

_INITIAL_STEP_SIZE = 0.1


class ChainState(NamedTuple):
    """One chain or a stack of them, in NumPy or on the device.

    The whitened position `z` represents the unconstrained values ``center + inverse_whitener @ z``.
    Any further entries of `z` are latent values, which are never whitened.
    """

    center: Float[np.ndarray, "*chains size"]
    inverse_whitener: Float[np.ndarray, "*chains size size"]
    z: Float[np.ndarray, "*chains size"]
    potential: Float[np.ndarray, "*chains"]
    gradient: Float[np.ndarray, "*chains size"]
    dual_averaging: Float[np.ndarray | Array, "*chains 5"]
    """NumPyro's step size adaptation state, which begins with the log step size and its average."""
    key: UInt32[np.ndarray | Array, "*chains 2"]


class WindowMoments(NamedTuple):
    """The moments of each chain's positions in a window of the warm-up."""

    draw_count: Any
    mean: Float[np.ndarray, "chains size"]
    scatter: Float[np.ndarray, "chains size size"]
    """The sum of the outer products of the deviations from `mean`."""
    has_diverged: Bool[np.ndarray, " chains"]

    @classmethod
    def make_empty(cls, size: int) -> Self:
        """Return the moments of no positions, as a stack that broadcasts to any chains."""
        return cls(np.zeros(()), np.zeros((1, size)), np.zeros((1, size, size)), np.zeros(1, bool))


def initialize_chains(
    center: np.ndarray,
    inverse_whitener: np.ndarray,
    size: int,
    initial_radius: float,
    seeds: np.ndarray,
) -> ChainState:
    """Start one chain for each of `seeds`, within `initial_radius` of `center` once whitened."""
    z = draw_initial_positions(seeds, size, initial_radius)
    return ChainState(
        center=center,
        inverse_whitener=inverse_whitener,
        z=z,
        potential=np.full(len(z), UNEVALUATED_POTENTIAL),
        gradient=np.zeros_like(z),
        dual_averaging=_initialize_dual_averaging(np.full(len(z), np.log(_INITIAL_STEP_SIZE))),
        key=np.stack([seeds, seeds >> 32], axis=-1).astype(np.uint32),
    )


def build_adaptation_windows(warmup: int) -> list[range]:
    """Return the ranges of the `warmup` iterations from which chains estimate their whitening."""
    windows = [range(first, last + 1) for first, last in build_adaptation_schedule(warmup)[1:-1]]
    # The first is too short to improve on the whitening from the fit.
    return windows[1:] if len(windows) > 2 else windows


@run_where_stored
def add_to_window(
    moments: WindowMoments, segment: ChainDraws, is_included: np.ndarray, is_monitored: np.ndarray
) -> WindowMoments:
    """Add the positions at which `is_included`, and note divergences at which `is_monitored`."""
    weights = is_included.astype(float)[None, None]
    added_count = weights.sum()
    draw_count = moments.draw_count + added_count
    z = clip_positions(segment.values[..., : moments.mean.shape[1]])
    mean = weights @ z / added_count
    centered = (z - mean) * weights.mT
    shift = mean - moments.mean[:, None]
    between_scatter = shift.mT * shift * moments.draw_count * added_count / draw_count
    is_diverging = (segment.statistics[..., 0] > 0) & is_monitored[None]
    return WindowMoments(
        draw_count=draw_count,
        mean=moments.mean + shift[:, 0] * added_count / draw_count,
        scatter=moments.scatter + centered.mT @ centered + between_scatter,
        has_diverged=moments.has_diverged | is_diverging.any(axis=1),
    )


@run_where_stored
def whiten_chains(chains: ChainState, window: WindowMoments) -> ChainState:
    """Whiten `chains` by the covariance of the positions in `window`, and restart dual averaging.

    A restart ends with too small a step size, at half the efficiency. So a chain is unchanged if
    its covariance is already near the identity, and `window` has no divergence.
    """
    xp = get_namespace(chains.z)
    factor = _factor_shrunk_covariance(window.scatter, window.draw_count)
    log_variances = xp.log(xp.linalg.eigvalsh(factor @ factor.mT))
    max_log_scale = xp.abs(log_variances).max(axis=1) / 2
    is_adapted = (max_log_scale < 0.15 + 2 / xp.sqrt(window.draw_count)) & ~window.has_diverged
    z, latent = xp.split(chains.z, [factor.shape[1]], axis=1)
    gradient, latent_gradient = xp.split(chains.gradient, [factor.shape[1]], axis=1)
    whitened = chains._replace(
        center=chains.center + (chains.inverse_whitener @ z[..., None])[..., 0],
        inverse_whitener=chains.inverse_whitener @ factor,
        z=xp.concatenate([xp.zeros_like(z), latent], axis=1),
        gradient=xp.concatenate([(gradient[:, None] @ factor)[:, 0], latent_gradient], axis=1),
        dual_averaging=_initialize_dual_averaging(chains.dual_averaging[:, 1]),
    )

    def select_state(old: np.ndarray | Array, new: np.ndarray | Array) -> np.ndarray:
        return xp.where(is_adapted.reshape(-1, *[1] * (old.ndim - 1)), old, new)

    return ChainState(*map(select_state, chains, whitened))


def estimate_covariance_factor(
    z: Float[np.ndarray, "stack count size"],
) -> Float[np.ndarray, "stack size size"]:
    """Return the Cholesky factor of a shrunk covariance of approximately whitened positions `z`."""
    centered = clip_positions(z)
    centered -= centered.mean(axis=1, keepdims=True)
    return _factor_shrunk_covariance(centered.mT @ centered, z.shape[1])


def clip_positions(z: np.ndarray) -> np.ndarray:
    """Clip `z` to ±1e6, with NaN at the upper limit, so that a whitening from it is finite."""
    xp = get_namespace(z)
    return xp.fmax(xp.fmin(z, 1e6), -1e6)


def _factor_shrunk_covariance(scatter: np.ndarray, count: int | np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of a covariance, from the `scatter` of `count` positions.

    Correlations shrink by the ratio of their sampling variance to their sum of squares (Schäfer
    and Strimmer 2005).
    """
    xp = get_namespace(scatter)
    identity = np.eye(scatter.shape[-1])[None]
    covariance = (scatter + 0.1 * identity) / count
    sd = xp.sqrt(xp.diagonal(covariance, 0, 1, 2))[..., None]
    correlation = covariance / sd / sd.mT
    # Products of NUTS draws have an effective sample size of about `count / 2`.
    sampling_variance = 2 / count * ((1 - correlation**2) ** 2).sum(axis=(1, 2), keepdims=True)
    sum_of_squares = ((correlation - identity) ** 2).sum(axis=(1, 2), keepdims=True)
    shrinkage = xp.clip(sampling_variance / xp.maximum(sum_of_squares, 1e-300), 1e-6, 1)
    return sd * xp.linalg.cholesky((1 - shrinkage) * correlation + shrinkage * identity)


def _initialize_dual_averaging(log_step_size: np.ndarray | Array) -> np.ndarray:
    xp = get_namespace(log_step_size)
    zeros = xp.zeros_like(log_step_size)
    return xp.stack(
        [log_step_size, log_step_size, zeros, zeros, log_step_size + np.log(10)], axis=-1
    )
