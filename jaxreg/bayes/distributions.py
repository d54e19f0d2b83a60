"""Host-side operations on a user's NumPyro distribution.

Its parameters are traced and values are processed in blocks, so each class compiles only once.
"""

__lazy_modules__ = ["jaxreg.bayes.splitmix", "numpyro.distributions"]

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from jaxreg.bayes.splitmix import wrap_key
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.padding import pad_rows
from jaxreg.engine.program import Kernel
from jaxreg.engine.run import map_batched

_BLOCK_SIZE = 1024
_BLOCK_BYTES = 128 * _BLOCK_SIZE


def get_support(prior: "Distribution") -> tuple[float, float]:
    """Return the bounds of the support that the scalar `prior` declares."""
    lower, upper = get_bounds(prior.support)
    return float(lower), float(upper)


def get_bounds(constraint: object) -> tuple[Array | float, Array | float]:
    """Return a NumPyro constraint's lower and upper bounds, which are infinite if it has none."""
    if hasattr(constraint, "base_constraint"):
        return get_bounds(constraint.base_constraint)
    return getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)


def sample_prior(prior: "Distribution", count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` draws from `prior`."""
    keys = rng.integers(2**32, size=(-(-count // _BLOCK_SIZE), 2), dtype=np.uint32)
    return _map_blocks(_sample_block, prior, keys)[:count]


def estimate_center_and_sd(prior: "Distribution") -> tuple[float, float]:
    """Estimate both from the quartiles of `prior`, since many distributions define no variance."""
    draws = sample_prior(prior, _BLOCK_SIZE, np.random.default_rng(0))
    low, median, high = np.quantile(draws, [0.25, 0.5, 0.75])
    return median, (high - low) / 1.35


def compute_log_prior(prior: "Distribution", values: np.ndarray) -> np.ndarray:
    """Return the log density of `prior` at each of `values`."""
    padded = pad_rows(values.ravel(), None, size=-(-values.size // _BLOCK_SIZE) * _BLOCK_SIZE)
    log_densities = _map_blocks(_compute_block_log_prob, prior, padded.reshape(-1, _BLOCK_SIZE))
    return log_densities[: values.size].reshape(values.shape)


def describe_prior(prior: "Distribution") -> str:
    """Return `prior` as text. A truncated distribution is described without its bounds."""
    name = type(prior).__name__
    if name.endswith(("TruncatedDistribution", "CompositePrior")):
        return describe_prior(prior.base_dist)  # type: ignore[attr-defined]
    values = [float(getattr(prior, argument)) for argument in prior.arg_constraints]
    # A location or limit needs enough digits to show its distance from the others.
    gaps = [abs(a - b) for a, b in itertools.combinations([0, *values], 2) if a != b]
    arguments = [format_parameter(value, min(gaps, default=0)) for value in values]
    if not values and hasattr(prior, "base_dist"):
        transforms = getattr(prior, "transforms", ())
        arguments = [
            describe_prior(prior.base_dist),
            *(type(transform).__name__ for transform in transforms),
        ]
    if hasattr(prior, "component_distributions"):
        arguments = [describe_prior(component) for component in prior.component_distributions]
    return f"{name}({', '.join(arguments)})"


def format_parameter(value: float, scale: float) -> str:
    """Format a prior's parameter with 4 significant digits, or more if `scale` is much smaller."""
    ratio = abs(value) / scale if 0 < scale < math.inf else 0
    digits = 4 + int(math.log10(ratio / 10)) if 100 < ratio < math.inf else 4
    return f"{value:z.{min(digits, 15)}g}"


def _map_blocks(kernel: Kernel, prior: "Distribution", blocks: np.ndarray) -> np.ndarray:
    """Concatenate ``kernel(prior, block)`` over the rows of `blocks`."""
    operand = jax.tree.map(lambda leaf: np.asarray(leaf)[None], prior)
    batch = ElementBatch(operand, blocks, ElementCost(_BLOCK_BYTES))
    return np.asarray(map_batched(kernel, batch)).ravel()


def _sample_block(prior: "Distribution", key_words: Array) -> Array:
    return jnp.asarray(prior.sample(wrap_key(key_words), (_BLOCK_SIZE,)))


def _compute_block_log_prob(prior: "Distribution", values: Array) -> Array:
    return jnp.asarray(jax.vmap(prior.log_prob)(values))
