"""NumPyro's NUTS, for any posterior. It is compiled once for each model and shape."""

__lazy_modules__ = ["jaxreg.bayes.splitmix", "numpyro.infer"]

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import hmc_util

from jaxreg.bayes.chain import (
    ChainState,
    WindowMoments,
    add_to_window,
    build_adaptation_windows,
    initialize_chains,
    whiten_chains,
)
from jaxreg.bayes.segments import (
    STATISTICS,
    ChainDraws,
    ChainSettings,
    SamplingProblem,
    SegmentRunner,
    TargetOperand,
    unbatch_control,
)
from jaxreg.bayes.splitmix import wrap_key
from jaxreg.bayes.target import TargetDensity
from jaxreg.numerics.stacks import make_slices

_JUMPS_PER_STEP = 8
_MAX_JUMP_LENGTH = 8.0
"""In posterior sds."""
# In this many whitened dimensions, three leapfrog steps of the usual size end just before a U-turn,
# and seven far after it. Smaller steps then give more effective draws for less work.
_SMALL_STEP_DIMENSIONS = range(7, 13)
_SMALL_STEP_ACCEPTANCE = 0.89


class NUTSSettings(NamedTuple):
    """The settings of one sampling attempt."""

    target_acceptance: float
    steps_per_draw: int
    initial_radius: float
    """The largest magnitude of a whitened coordinate at the start of a chain."""


class _Control(NamedTuple):
    length: Any
    steps_per_draw: Any
    is_warmup: Any
    target_acceptance: Any


def run_nuts(
    problem: SamplingProblem, settings: ChainSettings, nuts: NUTSSettings, output: ChainDraws
) -> None:
    """Run the chains of ``problem.datasets``, and store their draws in the stack `output`."""
    chain_count, draw_count, warmup, progress = settings
    target_acceptance = nuts.target_acceptance
    if problem.size in _SMALL_STEP_DIMENSIONS:
        target_acceptance = max(target_acceptance, _SMALL_STEP_ACCEPTANCE)
    data = problem.data
    datasets = np.repeat(problem.datasets, chain_count)
    chains = initialize_chains(
        data.center[datasets],
        data.inverse_whitener[datasets],
        problem.size,
        nuts.initial_radius,
        problem.derive_seeds(chain_count),
    )
    # From here each chain holds its own whitening, which the kernel puts back.
    problem = replace(problem, data=data._replace(center=None, inverse_whitener=None))  # type: ignore[arg-type]
    kernel = _NUTSKernel(problem.target, problem.segment_length)
    with closing(SegmentRunner(problem, kernel, chains, warmup + draw_count, progress)) as runner:
        _run_warmup(runner, warmup, problem.segment_length, target_acceptance)
        for segment in make_slices(draw_count, 1, problem.segment_length):
            length = segment.stop - segment.start
            control = _Control(length, nuts.steps_per_draw, False, target_acceptance)
            output.store_segment(problem.datasets, segment, runner.run_segment(control))


def _run_warmup(
    runner: SegmentRunner, warmup: int, segment_length: int, target_acceptance: float
) -> None:
    """Adapt the step sizes for `warmup` iterations, and whiten the chains after each window."""
    iteration = 0
    for window in (*build_adaptation_windows(warmup), range(warmup, warmup)):
        moments = WindowMoments.make_empty(runner.chains.center.shape[1])
        while iteration < window.stop:
            length = min(segment_length, window.stop - iteration)
            draws = runner.run_segment(_Control(length, 1, True, target_acceptance))
            iterations = iteration + np.arange(segment_length)
            is_in_window = (iterations >= window.start) & (iterations < window.stop)
            if is_in_window.any():
                is_in_later_half = is_in_window & (iterations >= window.start + len(window) // 2)
                moments = add_to_window(moments, draws, is_in_window, is_in_later_half)
            iteration += length
        if window:
            runner.chains = whiten_chains(runner.chains, moments)


@dataclass(frozen=True)
class _NUTSKernel:
    """Runs one segment of a chain. In warm-up, it returns positions in place of values."""

    target: TargetDensity
    segment_length: int

    def __call__(
        self, operand: TargetOperand, element: tuple[ChainState, _Control]
    ) -> tuple[ChainState, ChainDraws]:
        target = self.target
        chain, control = element
        length, steps_per_draw, is_warmup, target_acceptance = unbatch_control(control)
        data, user_priors = operand
        data = data._replace(center=chain.center, inverse_whitener=chain.inverse_whitener)
        size = len(chain.z)
        kinetic_fn = hmc_util.euclidean_kinetic_energy
        potential_fn = partial(target.compute_potential, data, user_priors)
        update_verlet = hmc_util.velocity_verlet(potential_fn, kinetic_fn)[1]
        update_dual_averaging = hmc_util.dual_averaging()[1]

        def run_step(index: Array, carry: tuple[ChainState, Array]) -> tuple[ChainState, Array]:
            chain, records = carry
            row = lax.div(index, steps_per_draw)
            key, jump_key, momentum_key, tree_key = jax.random.split(wrap_key(chain.key), 4)
            if target.jump_axes:
                chain = _run_jumps(
                    potential_fn, np.eye(size)[list(target.jump_axes)], chain, jump_key
                )
            momentum = jax.random.normal(momentum_key, (size,))
            verlet_state = chain.z, momentum, chain.potential, chain.gradient
            step_size = jnp.exp(
                jnp.where(is_warmup, chain.dual_averaging[0], chain.dual_averaging[1])
            )
            tree = hmc_util.build_tree(
                update_verlet, kinetic_fn, verlet_state, jnp.ones(size), step_size, tree_key
            )
            z = tree.z_proposal
            acceptance_rate = tree.sum_accept_probs / tree.num_proposals
            dual_averaging = jnp.stack(
                update_dual_averaging(target_acceptance - acceptance_rate, chain.dual_averaging)
            )
            chain = chain._replace(
                z=z,
                potential=tree.z_proposal_pe,
                gradient=tree.z_proposal_grad,
                dual_averaging=jnp.where(is_warmup, dual_averaging, chain.dual_averaging),
                key=jax.random.key_data(key),
            )
            statistics = [
                # A divergence in a step that thinning discards still counts.
                tree.diverging | (records[row, size] > 0),
                tree.z_proposal_energy,
                -chain.potential,
                tree.num_proposals,
                acceptance_rate,
                step_size,
            ]
            values = jnp.where(is_warmup, z, target.compute_draw(data, z))
            record = jnp.append(values, jnp.array(statistics, float))
            return chain, lax.dynamic_update_index_in_dim(records, record, row, 0)

        records = jnp.zeros((self.segment_length, size + len(STATISTICS)))
        chain, records = lax.fori_loop(0, length * steps_per_draw, run_step, (chain, records))
        return chain, ChainDraws(records[:, :size], records[:, size:])


def _run_jumps(
    potential_fn: Callable[[Array], Array], axes: np.ndarray, chain: ChainState, key: Array
) -> ChainState:
    """Run random-walk Metropolis steps along `axes`. Unlike NUTS, they can cross a zero density."""

    def run_jump(chain: ChainState, uniforms: Array) -> tuple[ChainState, None]:
        axis_uniform, length_uniform, acceptance_uniform = uniforms
        # Cubed, to suit a narrow mode as well as a long tail.
        length = (2 * length_uniform - 1) ** 3
        displacement = length * jnp.asarray(axes)[(axis_uniform * len(axes)).astype(int)]
        z = chain.z + _MAX_JUMP_LENGTH * displacement
        potential, gradient = jax.value_and_grad(potential_fn)(z)
        proposal = chain._replace(z=z, potential=potential, gradient=gradient)
        is_accepted = jnp.log(acceptance_uniform) < chain.potential - potential
        return jax.tree.map(partial(jnp.where, is_accepted), proposal, chain), None

    return lax.scan(run_jump, chain, jax.random.uniform(key, (_JUMPS_PER_STEP, 3)))[0]
