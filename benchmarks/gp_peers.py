"""Other libraries' fits of an RBF kernel with a length scale for each input, and noise.

Each uses standardised data, good initial values and no restarts, compiles once where possible, and
returns its log marginal likelihood in the units of y.
"""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tinygp
from jax import Array
from scipy.optimize import minimize


def _standardize_data(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x = (x - x.mean(axis=-2, keepdims=True)) / x.std(axis=-2, keepdims=True)
    sd = y.std(axis=-1, keepdims=True)
    return x, (y - y.mean(axis=-1, keepdims=True)) / sd, y.shape[-1] * np.log(sd[..., 0])


def _get_initial_log_params(d: int) -> np.ndarray:
    return np.log([*np.ones(d), 1, 0.1])


def _compute_tinygp_loss(log_params: Array, x: Array, y: Array) -> Array:
    base_kernel = tinygp.transforms.Linear(jnp.exp(-log_params[:-2]), tinygp.kernels.ExpSquared())
    process = tinygp.GaussianProcess(
        jnp.exp(log_params[-2]) * base_kernel, x, diag=jnp.exp(log_params[-1])
    )
    return -process.log_probability(y)


def _compute_gpjax_loss(
    log_params: Array, x: Array, y: Array, inducing: Array | None = None
) -> Array:
    import gpjax

    kernel = gpjax.kernels.RBF(
        lengthscale=jnp.exp(log_params[:-2]), variance=jnp.exp(log_params[-2])
    )
    prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=kernel)
    model = prior * gpjax.likelihoods.Gaussian(obs_stddev=jnp.exp(log_params[-1] / 2))
    data = gpjax.Dataset(X=x, y=y[:, None])
    if inducing is None:
        return -gpjax.objectives.conjugate_mll(model, data)
    family = gpjax.variational_families.CollapsedVariationalGaussian(model, inducing)
    return -gpjax.objectives.collapsed_elbo(family, data)


LOSS_FUNCTIONS = {"tinygp": _compute_tinygp_loss, "GPJax": _compute_gpjax_loss}


type Loss = Callable[..., Array]
"""Maps parameters, and the arrays of one data set, to the negative log likelihood."""


def _get_shapes(*arrays: np.ndarray) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


# Executables are cached by shape, so that `jax.clear_caches` does not discard them.
@cache
def _compile_gradient(loss: Loss, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> jax.stages.Compiled:
    return jax.jit(jax.value_and_grad(loss)).lower(*shapes).compile()


@jax.enable_x64(True)
def minimize_with_scipy(
    loss: Loss, initial_params: np.ndarray, *stacks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each data set's minimum and parameters, by L-BFGS-B around a compiled gradient."""
    gradient = _compile_gradient(loss, _get_shapes(initial_params, *(stack[0] for stack in stacks)))

    def evaluate_gradient(params: np.ndarray, *data: Array) -> tuple[np.ndarray, ...]:
        return tuple(map(np.asarray, gradient(params, *data)))

    optima = [
        minimize(evaluate_gradient, initial_params, jax.device_put(data), "L-BFGS-B", jac=True)
        for data in zip(*stacks, strict=True)
    ]
    return np.array([item.fun for item in optima]), np.array([item.x for item in optima])


def _run_lbfgs(loss: Loss, initial_params: Array, data: tuple[Array, ...]) -> tuple[Array, Array]:
    solver = optax.lbfgs()

    def compute_loss(params: Array) -> Array:
        return loss(params, *data)

    def take_step(carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        params, state = carry
        value, gradient = optax.value_and_grad_from_state(compute_loss)(params, state=state)
        updates, state = solver.update(
            gradient, state, params, value=value, grad=gradient, value_fn=compute_loss
        )
        return params + updates, state

    def should_continue(carry: tuple[Array, optax.OptState]) -> Array:
        step_count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (step_count == 0) | ((step_count < 100) & (jnp.abs(gradient).max() > 1e-3))

    carry = initial_params, solver.init(initial_params)
    params, state = jax.lax.while_loop(should_continue, take_step, carry)
    return optax.tree.get(state, "value"), params


@cache
def _compile_lbfgs(loss: Loss, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> jax.stages.Compiled:
    # On a CPU a sequential map is faster than `vmap`, which waits for its slowest search.
    def fit_datasets(initial_params: Array, *stacks: Array) -> tuple[Array, Array]:
        return jax.lax.map(partial(_run_lbfgs, loss, initial_params), stacks)

    return jax.jit(fit_datasets).lower(*shapes).compile()


@jax.enable_x64(True)
def minimize_with_optax(
    loss: Loss, initial_params: np.ndarray, *stacks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each data set's minimum and parameters, by optax's L-BFGS inside one `jit`."""
    minima, params = _compile_lbfgs(loss, _get_shapes(initial_params, *stacks))(
        initial_params, *stacks
    )
    return np.asarray(minima), np.asarray(params)


def fit_stack(
    library: str,
    x: np.ndarray,
    y: np.ndarray,
    inducing_count: int | None = None,
    uses_optax: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each data set's log likelihood, length scales, and noise-to-signal variance ratio.

    Inducing points are fixed, which is faster than tuning them.
    """
    scaled_x, scaled_y, log_jacobian = _standardize_data(x, y)
    inducing = () if inducing_count is None else (scaled_x[:, :inducing_count],)
    minimize_loss = minimize_with_optax if uses_optax else minimize_with_scipy
    minima, log_params = minimize_loss(
        LOSS_FUNCTIONS[library], _get_initial_log_params(x.shape[-1]), scaled_x, scaled_y, *inducing
    )
    params = np.exp(log_params)
    return -minima - log_jacobian, params[:, :-2] * x.std(axis=1), params[:, -1] / params[:, -2]
