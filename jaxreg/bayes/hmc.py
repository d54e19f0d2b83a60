"""HMC with one trajectory length for all chains, for posteriors that are nearly Gaussian.

Whitening makes such a posterior nearly standard normal, so the step size and the step count follow
from its dimension, and nothing is adapted. No chain waits for another, so they are vectorized.
"""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt64

from jaxreg.bayes.segments import (
    STATISTICS,
    UNEVALUATED_POTENTIAL,
    ChainDraws,
    ChainSettings,
    SamplingProblem,
    SegmentRunner,
    TargetOperand,
    derive_seed,
    draw_initial_positions,
    unbatch_control,
)
from jaxreg.bayes.target import TargetDensity
from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.random import compute_splitmix, convert_to_normal, convert_to_uniform
from jaxreg.numerics.stacks import make_slices

# A standard normal has a period of 2π. At π/2 successive draws are independent. A longer trajectory
# anticorrelates them, which improves means, until at π their squares no longer mix.
_TRAJECTORY_LENGTH = 2.0
_STEP_JITTER = 0.2
_MAX_STEP_SIZE = 0.67
# The energy error has a variance of `size * step_size**4 / 16`. This accepts about 88%.
_MAX_ENERGY_VARIANCE = 0.1
# Far below NUTS's 1,000, since a short trajectory ends before an instability has grown that large.
_MAX_ENERGY_ERROR = 25.0
_INITIAL_RADIUS = 1.5
_MIN_WARMUP = 100
_WARMUP_DIVISOR = 10
# A CPU vectorizes over a few chains if a gradient has few values, and over more in a stack.
_GROUP_SIZE = 4
_MAX_GROUP_VALUES = 2**11
_STACK_GROUP_SIZE = 32
_MAX_STACK_GROUP_VALUES = 2**7


class _Chain(NamedTuple):
    z: Float[Any, "*chains size"]
    potential: Float[Any, "*chains"]
    gradient: Float[Any, "*chains size"]
    seed: UInt64[Any, "*chains"]


class _Control(NamedTuple):
    length: Any
    first_iteration: Any


def choose_subchain_length(problem: SamplingProblem, settings: ChainSettings) -> int:
    """Return the draws in each of the subchains that make up a chain, or else `draw_count`."""
    length = DeviceGroup.get_local().tuning.subchain_length
    subchain_count = settings.draw_count // length
    # Nested R-hat compares at least two chains, of at least two subchains.
    if min(settings.chain_count, subchain_count) < 2:
        return settings.draw_count
    element_count = len(problem.datasets) * settings.chain_count * subchain_count
    tuning = DeviceGroup.for_job(element_count * problem.chain_bytes).tuning
    return min(tuning.subchain_length, settings.draw_count)


def run_hmc(
    problem: SamplingProblem, settings: ChainSettings, subchain_length: int, output: ChainDraws
) -> None:
    """Run the chains of ``problem.datasets``, and store their draws in the stack `output`.

    A chain is a concatenation of subchains, which share a start and each have their own warm-up.
    """
    chain_count, draw_count, warmup, progress = settings
    # Warm-up only has to forget the start, which takes a few iterations.
    warmup = min(warmup, max(_MIN_WARMUP, warmup // _WARMUP_DIVISOR))
    subchain_count = -(-draw_count // subchain_length)
    seeds = problem.derive_seeds(chain_count)
    z = draw_initial_positions(seeds, problem.size, _INITIAL_RADIUS).repeat(subchain_count, axis=0)
    chains = _Chain(
        z=z,
        potential=np.full(len(z), UNEVALUATED_POTENTIAL),
        gradient=np.zeros_like(z),
        seed=derive_seed(seeds[:, None], np.arange(subchain_count)).ravel(),
    )
    segment_length = problem.segment_length
    if subchain_count > 1:
        segment_length = min(segment_length, subchain_length)
    group_size = _choose_group_size(problem)
    kernel = _HMCKernel(problem.target, segment_length)
    runner = SegmentRunner(problem, kernel, chains, warmup + subchain_length, progress, group_size)
    with closing(runner):
        for segment in make_slices(warmup, 1, segment_length):
            runner.run_segment(_Control(segment.stop - segment.start, segment.start))
        for segment in make_slices(subchain_length, 1, segment_length):
            control = _Control(segment.stop - segment.start, warmup + segment.start)
            output.store_segment(
                problem.datasets, segment, runner.run_segment(control), subchain_length
            )


def _choose_group_size(problem: SamplingProblem) -> int:
    if problem.is_stacked and problem.value_count <= _MAX_STACK_GROUP_VALUES:
        return _STACK_GROUP_SIZE
    return _GROUP_SIZE if problem.value_count <= _MAX_GROUP_VALUES else 1


def _choose_step_count(size: int) -> int:
    """Return the number of leapfrog steps in a trajectory, for a position of this `size`."""
    step_size = min(_MAX_STEP_SIZE, (16 * _MAX_ENERGY_VARIANCE / size) ** 0.25)
    return math.ceil(_TRAJECTORY_LENGTH / step_size)


@dataclass(frozen=True)
class _HMCKernel:
    """Runs one segment of a chain."""

    target: TargetDensity
    segment_length: int

    def __call__(
        self, operand: TargetOperand, element: tuple[_Chain, _Control]
    ) -> tuple[_Chain, ChainDraws]:
        data, user_priors = operand
        chain, control = element
        length, first_iteration = unbatch_control(control)
        size = len(chain.z)
        step_count = _choose_step_count(size)
        potential_fn = partial(self.target.compute_potential, data, user_priors)
        momenta, uniforms = self._draw_noise(chain.seed, first_iteration, size)

        def run_transition(row: Array, carry: tuple[_Chain, Array]) -> tuple[_Chain, Array]:
            chain, records = carry
            momentum, (jitter_uniform, acceptance_uniform) = (
                lax.dynamic_index_in_dim(table, row, keepdims=False, allow_negative_indices=False)
                for table in (momenta, uniforms)
            )
            jitter = 1 + _STEP_JITTER * (2 * jitter_uniform - 1)
            step_size = _TRAJECTORY_LENGTH / step_count * jitter

            # NumPyro has this step too, but takes a third as long to import as HMC does to compile.
            def take_leapfrog_step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
                z, momentum, _, gradient = state
                momentum -= step_size / 2 * gradient
                z += step_size * momentum
                potential, gradient = jax.value_and_grad(potential_fn)(z)
                return z, momentum - step_size / 2 * gradient, potential, gradient

            z, final_momentum, potential, gradient = lax.fori_loop(
                0,
                step_count,
                take_leapfrog_step,
                (chain.z, momentum, chain.potential, chain.gradient),
            )
            initial_energy = chain.potential + (momentum**2).sum() / 2
            final_energy = potential + (final_momentum**2).sum() / 2
            energy_error = jnp.where(
                jnp.isnan(final_energy), jnp.inf, final_energy - initial_energy
            )
            acceptance_rate = jnp.exp(-jnp.maximum(energy_error, 0))
            select = partial(jnp.where, acceptance_uniform < acceptance_rate)
            chain = chain._replace(
                z=select(z, chain.z),
                potential=select(potential, chain.potential),
                gradient=select(gradient, chain.gradient),
            )
            statistics = [
                energy_error > _MAX_ENERGY_ERROR,
                select(final_energy, initial_energy),
                -chain.potential,
                step_count,
                acceptance_rate,
                step_size,
            ]
            values = self.target.compute_draw(data, chain.z)
            record = jnp.append(values, jnp.array(statistics, float))
            return chain, lax.dynamic_update_index_in_dim(
                records, record, row, 0, allow_negative_indices=False
            )

        records = jnp.zeros((self.segment_length, size + len(STATISTICS)))
        chain, records = lax.fori_loop(0, length, run_transition, (chain, records))
        return chain, ChainDraws(records[:, :size], records[:, size:])

    def _draw_noise(self, seed: Array, first_iteration: Array, size: int) -> tuple[Array, Array]:
        """Return a momentum and two uniforms for each iteration, whatever segment it falls in.

        Drawing them outside the loop lets a CPU vectorize the normal quantile function.
        """

        def draw_uniforms(width: int, offset: int) -> Array:
            counters = first_iteration * width + jnp.arange(self.segment_length * width) + offset
            return convert_to_uniform(compute_splitmix(seed, counters.astype(jnp.uint64)))

        momenta = convert_to_normal(draw_uniforms(size, 1))
        return momenta.reshape(-1, size), draw_uniforms(2, 2**60).reshape(-1, 2)
