"""Detection of float32 variables read by a curve whose rounding error could change the fit."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.data.columns import Column
from jaxreg.data.functions import find_variables, replace_variable
from jaxreg.data.observations import Observations
from jaxreg.models.iterative.estimate import IterativeEstimate
from jaxreg.numerics.stacks import compute_norm, divide, get_dataset

MAX_SHIFT_IN_STDERRS = 0.1
# Data without noise have standard errors of 0. A shift below this fraction of the curve's range is
# within the normal precision of float32.
MIN_RELATIVE_SHIFT = 1e-6
MAX_DATASETS = 4


def check_rounding(
    f: Callable[..., Any],
    arguments: tuple[str, ...],
    fixed: Mapping[str, object],
    data: Observations,
    estimate: IterativeEstimate,
) -> None:
    """Perturb each low-precision variable by its rounding error; raise if the curve shifts.

    `arguments` names the parameters of `f`, which are either in `fixed` or in the `estimate`.
    """
    evaluate_curve = partial(_evaluate_curve, f=f, arguments=arguments, fixed=dict(fixed))
    variables = find_variables(evaluate_curve, is_rounded)
    if not variables or estimate.failed.all():
        return
    problem = estimate.solution.problem
    noise_sd = divide(compute_norm(estimate.linearization.residuals), np.sqrt(data.n_used))
    if data.unit_sigma is not None:
        noise_sd = np.minimum(noise_sd, data.unit_sigma)
    # `q` is the curve's gradient times the root of each row's weight, for any family.
    sqrt_weights = divide(
        compute_norm(estimate.linearization.q.mT),
        compute_norm(estimate.linearize_predictor(problem.x)[1]),
    )
    sqrt_weights = np.nan_to_num(sqrt_weights, posinf=0)
    most_precise = np.argsort(np.where(estimate.failed, np.inf, noise_sd))[:MAX_DATASETS]
    with jax.enable_x64(True):
        for dataset in most_precise[~estimate.failed[most_precise]]:
            point = get_dataset((problem.x, estimate.params), dataset)
            used = sqrt_weights[dataset] > 0
            fitted = np.broadcast_to(evaluate_curve(*point), used.shape)[used]
            for name, value in variables:
                for perturbed in perturb_value(value):
                    perturbed_curve = replace_variable(evaluate_curve, value, perturbed)(*point)
                    shift = np.broadcast_to(perturbed_curve, used.shape)[used] - fitted
                    size = compute_norm(shift * sqrt_weights[dataset, used])
                    if size > MAX_SHIFT_IN_STDERRS * noise_sd[dataset] and (
                        np.abs(shift).max() > MIN_RELATIVE_SHIFT * np.ptp(fitted)
                    ):
                        effect = f"the curve by {np.abs(shift).max():.2g}"
                        raise ValueError(describe_rounding(name, value, effect))


def _evaluate_curve(
    x: np.ndarray,
    params: np.ndarray,
    f: Callable[..., Any],
    arguments: tuple[str, ...],
    fixed: Mapping[str, Column],
) -> jax.Array:
    free = iter(params)
    values = [
        jnp.asarray(fixed[name] if name in fixed else next(free), float) for name in arguments
    ]
    return f(jnp.asarray(x[0] if len(x) == 1 else x.T), *values)


def describe_rounding(name: str, value: Column, effect: str) -> str:
    """Return the message for a variable whose rounding error can move `effect`."""
    return (
        f"`f` reads `{name}`, which is {value.dtype}. Its rounding error, up to "
        f"{_compute_rounding_error(value).max():.2g}, can move {effect}, which is "
        "not small beside the standard errors. Make it from the original numbers with "
        "`numpy.array` or as a Python float: `jax.numpy.array` rounds to float32 by default."
    )


def is_rounded(value: Column) -> bool:
    """Return whether `value` is an array of less than float64's precision that may be inexact."""
    dtype = getattr(value, "dtype", None) if hasattr(type(value), "__array__") else None
    is_narrow = isinstance(dtype, np.dtype) and dtype.itemsize < 8
    if not is_narrow or isinstance(value, type) or not jnp.issubdtype(value.dtype, jnp.floating):
        return False
    return bool(_compute_rounding_error(value).any())


def _compute_rounding_error(value: Column) -> np.ndarray:
    """Return half the spacing of each entry, or 0 for a short one, such as 2.0, that is exact."""
    bit_count = jnp.finfo(value.dtype).nmant + 1
    entries = np.nan_to_num(np.asarray(value).astype(float), posinf=0, neginf=0)
    mantissa, exponent = np.frexp(entries)
    is_exact = np.ldexp(mantissa, bit_count // 2) % 1 == 0
    return np.where(is_exact, 0, np.ldexp(0.5, exponent - bit_count))


def perturb_value(value: Column) -> Iterator[Column]:
    """Yield float64 copies that are off by the rounding error, in several patterns of signs."""
    error = _compute_rounding_error(value)
    patterns = [np.ones(error.shape), -np.ones(error.shape)]
    if error.size > 1:
        # Equal errors cancel in a difference of two entries.
        patterns.append(np.resize([1.0, -1.0], error.shape))
        patterns.append(np.random.default_rng(0).uniform(-1, 1, error.shape))
    for signs in patterns:
        yield value.astype(float) + signs * error
