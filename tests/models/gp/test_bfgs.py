"""The optimizer of the hyperparameters, on a function whose minimum is known."""

from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der

from jaxreg import Status
from jaxreg.solvers.bfgs import initialize_bfgs, update_bfgs


def test_bfgs_minimizes_the_rosenbrock_function_and_reports_a_nan_start():
    """The second search has a fixed y. The third steps beyond x = 2, where the loss is NaN."""
    starts = np.array([[-1.2, 1], [1.1, 1], [1.1, 1.3], [5, 5]])
    inverse_hessians = np.array([np.eye(2), np.diag([1.0, 0]), np.eye(2), np.eye(2)])
    update = jax.jit(jax.vmap(lambda *args: update_bfgs(*args, 1e-14, jnp.ones(2))[0]))
    state = initialize_bfgs(starts, inverse_hessians)
    final_states = {}
    with jax.enable_x64(True):
        for _ in range(80):
            points = state.trial_position
            values = np.where(points[:, 0] > 2, np.nan, rosen(points.T))
            state = jax.tree.map(np.asarray, update(state, values, rosen_der(points.T).T))
            for index in np.flatnonzero(state.status != Status.NOT_CONVERGED):
                final_states.setdefault(index, jax.tree.map(itemgetter(index), state))
    assert [final_states[index].status for index in range(4)] == [0, 0, 0, Status.NOT_FINITE]
    assert_allclose([final_states[index].position for index in range(3)], 1, 0, 1e-6)
    assert final_states[1].position[1] == 1
