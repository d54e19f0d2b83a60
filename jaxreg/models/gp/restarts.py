"""The device loop of the hyperparameter search: a few BFGS steps from each of a batch of starts."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxreg.engine.elements import ElementBatch
from jaxreg.engine.resident import ResidentStacks
from jaxreg.engine.run import iterate_batched
from jaxreg.models.gp.batched_call import BatchedCall
from jaxreg.models.gp.coordinates import UnboundedCoordinates
from jaxreg.models.gp.packing import Packing
from jaxreg.models.gp.rows import GPRows, LossEvaluation
from jaxreg.numerics.stacks import get_namespace, make_slices
from jaxreg.solvers.bfgs import BFGSState, initialize_bfgs, update_bfgs
from jaxreg.status import Status

# Stop a restart when its predicted decrease in loss is below _PRUNE_TOLERANCE, clipped to
# _PRUNE_GAP_FRACTIONS times its loss gap to the best restart of the same data set. The upper
# fraction keeps it running when the best restart has stalled on a plateau.
_PRUNE_TOLERANCE = 1e-4
_PRUNE_GAP_FRACTIONS = (1e-3, 0.25)
# A call whose evaluations use less memory than this in total is too short to start threads for.
_MIN_THREADED_BYTES = 2**26
# The limit on the states of a CPU's chunk, whose padding is copied too.
_MAX_CHUNK_STATE_BYTES = 2**21
# The limit on the inverse Hessians in the states of a block of plain evaluations.
_MAX_HESSIAN_VALUES = 2**23

type _Element = tuple[Float[Array, " settings"], Float[Array, " state"]]


class Incumbent[A: (np.ndarray, Array)](NamedTuple):
    """The best point so far of a restart's data set."""

    theta: Float[A, "*batch theta"]
    loss: Float[A, " *batch"]
    duplicate_rtol: Float[A, "*batch theta"]
    """A worse restart is a duplicate if all of its θ agrees to these relative tolerances."""

    def classify_restart(self, theta: A, search: BFGSState[A]) -> tuple[A, A]:
        """Return whether `search`, now at `theta`, should be pruned, and whether as a duplicate."""
        xp = get_namespace(theta)
        gap = search.value - self.loss
        is_duplicate = (abs(theta - self.theta) <= self.duplicate_rtol * abs(theta)).all(axis=-1)
        min_fraction, max_fraction = _PRUNE_GAP_FRACTIONS
        threshold = xp.clip(_PRUNE_TOLERANCE, min_fraction * gap, max_fraction * gap)
        is_pruned = (gap > 0) & (is_duplicate | (search.predicted_decrease < threshold))
        return is_pruned, is_pruned & is_duplicate


class RestartSettings[A: (np.ndarray, Array)](NamedTuple):
    """What is constant during one call of the device loop."""

    coordinates: UnboundedCoordinates[A]
    tolerance: Float[A, " *batch"]
    rescale: Bool[A, " *batch"]
    """Whether the loss is minimized over a common scale of the entries in `rescale_mask`."""
    rescale_mask: Bool[A, "*batch theta"]
    incumbent: Incumbent[A]

    def rescale_theta(self, theta: A, scale: A) -> A:
        """Apply the `scale` of a `LossEvaluation` to `theta`."""
        return get_namespace(theta).where(self.rescale_mask, theta * scale[..., None], theta)


class RestartState[A: (np.ndarray, Array)](NamedTuple):
    """The progress of a restart, or of a stack of them."""

    search: BFGSState[A]
    scale: Float[A, " *batch"]
    """That of the evaluation at ``search.position``."""
    last_evaluation: LossEvaluation[A]
    remaining_evaluations: Int[A, " *batch"]
    """At 0, the restart returns to the host."""


def initialize_restarts(
    t: np.ndarray, inverse_hessian: np.ndarray, basis_size: int
) -> RestartState[np.ndarray]:
    """Return states at `t` that make one evaluation. `inverse_hessian` is in standard errors."""
    count = len(t)
    zeros = np.zeros(count)
    evaluation = LossEvaluation(
        loss=zeros,
        scale=zeros,
        coefficients=np.zeros((count, basis_size)),
        information=np.zeros((count, basis_size, basis_size)),
        gradient=np.zeros_like(t),
        df=zeros,
        roundoff=zeros,
    )
    search = initialize_bfgs(t, inverse_hessian)
    return RestartState(search, np.ones(count), evaluation, np.ones(count, np.int32))


@dataclass(frozen=True)
class RestartSolver:
    """A `Solver` whose element is the packed `RestartSettings` and the packed `RestartState`."""

    likelihood: BatchedCall
    settings_packing: Packing
    state_packing: Packing

    def initialize(self, rows: GPRows[Array], element: _Element) -> Array:
        """Return the packed state that the host gave."""
        return element[1]

    def advance(self, rows: GPRows[Array], element: _Element, packed_state: Array) -> Array:
        """Evaluate the likelihood once, and update the search."""
        # Otherwise XLA moves an n by n matrix for each column of x out of the loop, and stores it.
        rows, packed_state = lax.optimization_barrier((rows, packed_state))
        settings: RestartSettings[Array] = self.settings_packing.unpack_vectors(element[0])
        state: RestartState[Array] = self.state_packing.unpack_vectors(packed_state)
        coordinates = settings.coordinates
        search = state.search
        theta, derivatives = coordinates.compute_theta(search.trial_position)
        evaluation = self.likelihood(rows, (theta, settings.rescale))
        # The first evaluation gives the units of the initial inverse Hessian.
        units = jnp.where(search.value == np.inf, coordinates.estimate_stderr(evaluation.df), 1)
        search, is_accepted = update_bfgs(
            search._replace(inverse_hessian=search.inverse_hessian * units[:, None] * units[None]),
            value=evaluation.loss,
            gradient=coordinates.convert_gradient(evaluation.gradient, derivatives),
            tolerance=jnp.fmax(settings.tolerance, evaluation.roundoff),
            max_step=coordinates.max_step,
        )
        theta = settings.rescale_theta(theta, evaluation.scale)
        is_pruned = is_accepted & settings.incumbent.classify_restart(theta, search)[0]
        is_done = is_pruned | (search.status != int(Status.NOT_CONVERGED))
        new_state = RestartState(
            search=search,
            scale=jnp.where(is_accepted, evaluation.scale, state.scale),
            last_evaluation=evaluation._replace(alpha=None),
            remaining_evaluations=jnp.where(is_done, 0, state.remaining_evaluations - 1),
        )
        return self.state_packing.pack_element(new_state)

    def is_done(self, packed_state: Array) -> Array:
        """Return whether the restart has ended, or must return to the host."""
        return self.state_packing.unpack_vectors(packed_state).remaining_evaluations <= 0

    def finalize(self, rows: GPRows[Array], element: _Element, packed_state: Array) -> Array:
        """Return the packed state, from which a later call can resume."""
        return packed_state


class BatchedLikelihood(NamedTuple):
    """The likelihood of a stack of data sets. Searches and evaluations share its compiled code."""

    call: BatchedCall
    rows: ResidentStacks
    evaluation_bytes: int

    def advance_restarts(
        self,
        datasets: np.ndarray,
        settings: RestartSettings[np.ndarray],
        states: RestartState[np.ndarray],
    ) -> RestartState[np.ndarray]:
        """Run each restart on its entry of `datasets`, for up to its `remaining_evaluations`."""
        settings_packing = Packing.from_stacks(settings)
        state_packing = Packing.from_stacks(states)
        elements = settings_packing.pack_stacks(settings), state_packing.pack_stacks(states)
        count = len(datasets)
        total_bytes = count * int(states.remaining_evaluations[0]) * self.evaluation_bytes
        state_bytes = 8 * state_packing.size
        # The engine holds an initial, a current and a final state.
        cost = self.call.estimate_cost(self.evaluation_bytes + 3 * state_bytes)
        max_group_count = max(1, _MAX_CHUNK_STATE_BYTES // (cost.group_size * state_bytes))
        cost = cost._replace(
            group_count=min(cost.group_count, max_group_count),
            is_slow=total_bytes >= _MIN_THREADED_BYTES,
        )
        packed_states = iterate_batched(
            RestartSolver(self.call, settings_packing, state_packing),
            ElementBatch(self.rows, elements, cost, datasets, count),
        )
        return state_packing.unpack_vectors(np.asarray(packed_states))

    def evaluate_loss(
        self, datasets: np.ndarray, theta: np.ndarray, rescale: np.ndarray
    ) -> LossEvaluation[np.ndarray]:
        """Return the loss and gradient at each `theta`, as a restart with no free entry."""
        size = theta.shape[1]
        zeros = np.zeros((1, size))
        basis_size = self.rows.stacks.basis.shape[1]
        states = initialize_restarts(zeros, np.zeros((1, size, size)), basis_size)
        evaluations = []
        for block in make_slices(len(theta), size**2, _MAX_HESSIAN_VALUES):
            settings = RestartSettings(
                coordinates=UnboundedCoordinates.from_fixed_theta(theta[block]),
                tolerance=np.ones(1),
                rescale=rescale,
                rescale_mask=np.zeros((1, size), bool),
                incumbent=Incumbent(zeros, np.full(1, np.inf), zeros),
            )
            final_states = self.advance_restarts(datasets[block], settings, states)
            evaluations.append(final_states.last_evaluation)
        return jax.tree.map(lambda *blocks: np.concatenate(blocks), *evaluations)
