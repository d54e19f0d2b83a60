"""Long series, and their likelihood in tinygp's quasiseparable solver."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tinygp import GaussianProcess
from tinygp.kernels import quasisep

# The kernel's values, and then the noise sd.
_TRUE_VALUES = {"Matern": (20, 1, 0.3), "SHO": (30, 5, 1, 0.3)}
_TRUE_MEAN = 2


def get_initial_params(kind: str) -> np.ndarray:
    """Return the logarithms of the true values, followed by the true mean."""
    return np.append(np.log(_TRUE_VALUES[kind]), _TRUE_MEAN)


def _build_process(kind: str, params: Array | np.ndarray, x: Array) -> GaussianProcess:
    values = jnp.exp(params[:-1])
    if kind == "Matern":
        kernel = quasisep.Matern32(values[0], values[1])
    else:
        kernel = quasisep.SHO(2 * np.pi / values[0], values[1], values[2])
    return GaussianProcess(kernel, x, diag=values[-1] ** 2, mean=params[-1], assume_sorted=True)


def _compute_loss(kind: str, params: Array, x: Array, y: Array) -> Array:
    return -_build_process(kind, params, x).log_probability(y)


LOSS_FUNCTIONS = {kind: partial(_compute_loss, kind) for kind in _TRUE_VALUES}


@jax.enable_x64(True)
def simulate_series(kind: str, n: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` series of `n` rows, each at its own sorted times with a mean spacing of 1."""
    x = np.sort(np.random.default_rng(0).uniform(0, n, (count, n)))
    draw = jax.jit(lambda x, key: _build_process(kind, get_initial_params(kind), x).sample(key))
    return x, np.array(list(map(draw, x, jax.random.split(jax.random.key(0), count))))
