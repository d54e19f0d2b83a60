"""Whether a whitened posterior is nearly standard normal, from its potential along fixed lines.

A heavy tail or a second mode makes the potential rise too slowly along a line, and a funnel or a
curved ridge makes it rise too fast. The probe uses no seed and no other data set.
"""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxreg.bayes.segments import SamplingProblem, TargetOperand, draw_initial_positions
from jaxreg.bayes.target import TargetDensity
from jaxreg.engine.run import map_batched

# A distance in sds, and the least and greatest rise of the potential there. A standard normal's is
# half the square. The lower limits admit a Student's t with 7 or more degrees of freedom.
_RISE_LIMITS = np.array(
    [
        (2, 0, 9),
        (4, 2.5, 36),
        (6, 5, np.inf),
        (8, 7, np.inf),
        (12, 10, np.inf),
        (16, 13, np.inf),
        (32, 17, np.inf),
    ]
)
_OFFSETS = np.concatenate([[0], _RISE_LIMITS[:, 0], -_RISE_LIMITS[:, 0]])
_OBLIQUE_LINE_COUNT = 12


def find_nearly_gaussian(problem: SamplingProblem) -> Bool[np.ndarray, " count"]:
    """Return whether each of ``problem.datasets`` is within the limits along every line."""
    line_count = problem.whitened_size + _OBLIQUE_LINE_COUNT
    lines = np.tile(np.arange(line_count), len(problem.datasets))
    is_within_limits = map_batched(_LineProbe(problem.target), problem.make_batch(lines))
    return np.asarray(is_within_limits).reshape(-1, line_count).all(axis=1)


@dataclass(frozen=True)
class _LineProbe:
    """Tests one line.

    Each of the first lines moves one value, with the others at their conditional means. The rest
    have fixed oblique directions. Every line passes through the typical set, and not the center,
    where a scale parameter would have no effect on the others. Any latent values are held at 0.
    """

    target: TargetDensity

    def __call__(self, operand: TargetOperand, line: Array) -> Bool[Array, ""]:
        data, user_priors = operand
        size = len(data.center)
        oblique_directions = _make_fixed_points(_OBLIQUE_LINE_COUNT, size, 2**32)
        direction = jnp.concatenate([data.inverse_whitener, oblique_directions])[line]
        direction /= jnp.abs(direction).max()
        direction /= jnp.sqrt((direction**2).sum())
        origin = jnp.asarray(_make_fixed_points(size + _OBLIQUE_LINE_COUNT, size, 0))[line]
        origin -= direction * (direction * origin).sum()
        origin, direction = (jnp.pad(z, (0, self.target.latent_size)) for z in (origin, direction))
        potential_fn = partial(self.target.compute_potential, data, user_priors)
        potentials = lax.map(lambda offset: potential_fn(origin + offset * direction), _OFFSETS)
        rises = (potentials[1:] - potentials[0]).reshape(2, -1)
        _, lower, upper = _RISE_LIMITS.T[:, None]
        is_monotonic = (rises[:, 1:] >= rises[:, :-1]).all()
        return is_monotonic & ((rises >= lower) & (rises <= upper)).all()


def _make_fixed_points(count: int, size: int, first_seed: int) -> Float[np.ndarray, "count size"]:
    """Return pseudorandom points whose coordinates have a mean square of 1."""
    points = draw_initial_positions(first_seed + np.arange(count, dtype=np.uint64), size, 1)
    return points / np.sqrt((points**2).mean(axis=1, keepdims=True))
