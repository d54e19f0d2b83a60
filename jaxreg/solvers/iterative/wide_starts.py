"""Starts for a wider search of a curve about which nothing is known.

Each *scan* varies one nonlinear parameter over the values that it would have in one role: a factor
of its current value, a location, a length, a rate, a frequency, a period or a pure number. More
scans vary all of them at random. Linear parameters are solved exactly for each candidate.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.padding import compute_padded_size
from jaxreg.engine.run import map_batched
from jaxreg.families.links import Link
from jaxreg.means.traced import TracedCurve
from jaxreg.numerics.gram import compute_gram
from jaxreg.numerics.small_systems import combine_rows, solve_positive_definite
from jaxreg.numerics.stacks import make_slices, select_datasets
from jaxreg.solvers.iterative.problem import IterativeProblem

MAX_STARTS = 36
_ROLE_COUNT = 11
_MIN_SCAN_LENGTH = 32
# Evaluations of one row, over one scan of each parameter. A long data set gets coarser scans.
_MAX_SCAN_VALUES = 2**24
_GROUP_VALUES = 2**15
_LINEARITY_PROBES = 8


@np.errstate(all="ignore")
def find_linear_params(curve: TracedCurve, problem: IterativeProblem) -> Bool[np.ndarray, " p"]:
    """Flag parameters in which the curve is jointly linear, at points around the first start."""
    problem = select_datasets(problem, [0])
    start = np.nan_to_num(problem.start)
    rng = np.random.default_rng(0)
    shape = (_LINEARITY_PROBES, start.shape[-1])
    # The start itself may put a peak where no row sees it.
    points = _draw_candidates(_list_role_values(problem, start, 64), 3 * _LINEARITY_PROBES)[0]
    points = np.concatenate([start * rng.lognormal(0, 0.1, shape), start, points])
    steps = np.where(points == 0, 1, points) * rng.uniform(0.1, 0.3, points.shape)
    is_linear = np.zeros(start.shape[-1], bool)
    for index in range(len(is_linear)):
        is_single = np.arange(len(is_linear)) == index
        step = steps * (is_linear | is_single)
        params = np.concatenate([points - step, points, points + step, points + steps * is_single])
        values = curve.evaluate_stack(problem.x, params[None], problem.fixed[0])
        below, center, above, moved = values.reshape(4, len(points), -1)
        roundoff = 1e-11 * (np.abs(below) + np.abs(center) + np.abs(above))
        is_curved = np.abs(below - 2 * center + above) > roundoff + 1e-290
        is_linear[index] = (np.abs(moved - center) > 1e3 * roundoff).any() and not is_curved.any()
    return is_linear


def propose_starts(
    curve: TracedCurve,
    link: Link,
    problem: IterativeProblem,
    centers: Float[np.ndarray, "datasets p"],
    is_linear: Bool[np.ndarray, " p"],
    has_random_scans: bool,
) -> Float[np.ndarray, "datasets starts p"]:
    """Return the best candidate of each of the best scans through `centers`, by least squares."""
    n = problem.y.shape[1]
    p = len(is_linear)
    nonlinear = np.flatnonzero(~is_linear)
    candidate_values = n * (int(is_linear.sum()) + 2)
    length = min(2 * n, _MAX_SCAN_VALUES // (candidate_values * len(nonlinear)))
    length = compute_padded_size(max(length, _MIN_SCAN_LENGTH))
    group_size = 2 ** (min(max(_GROUP_VALUES // candidate_values, 1), 8).bit_length() - 1)
    scan_count = _ROLE_COUNT * (len(nonlinear) + has_random_scans)
    kernel = _ScanKernel(curve, link, tuple(is_linear.tolist()), group_size)
    cost = ElementCost(
        8 * (group_size * candidate_values + length * p), group_count=_ROLE_COUNT, is_slow=True
    )
    blocks = []
    for block in make_slices(len(centers), scan_count * length * p):
        subset = select_datasets(problem, block)
        values = _list_role_values(subset, centers[block], length)
        scans = np.empty((len(values), scan_count // _ROLE_COUNT, _ROLE_COUNT, length, p))
        scans[:] = centers[block, None, None, None]
        for position, index in enumerate(nonlinear):
            scans[:, position, ..., index] = values[:, index]
        if has_random_scans:
            drawn = _draw_candidates(values, _ROLE_COUNT * length).reshape(scans[:, -1].shape)
            scans[:, -1] = np.where(is_linear, scans[:, -1], drawn)
        datasets = np.arange(len(values)).repeat(scan_count)
        padded = subset.pad_rows() if curve.allows_padding else subset
        batch = ElementBatch(padded, scans.reshape(-1, length, p), cost, datasets)
        rss, params = fetch_arrays(map_batched(kernel, batch, None))
        # By rank within each parameter's scans, so that no parameter takes all the starts.
        ranks = rss.reshape(-1, _ROLE_COUNT).argsort(kind="stable").argsort()
        keys = rss.reshape(-1, scan_count), ranks.reshape(-1, scan_count)
        best = np.lexsort(keys)[:, :MAX_STARTS]
        blocks.append(np.take_along_axis(params.reshape(-1, scan_count, p), best[..., None], 1))
    return np.concatenate(blocks)


@np.errstate(all="ignore")
def _list_role_values(
    problem: IterativeProblem, centers: np.ndarray, length: int
) -> Float[np.ndarray, "datasets p roles length"]:
    """Return `length` values within the bounds, for each parameter in each role."""
    fractions = (np.arange(length) + 0.5) / length
    signed = 2 * fractions - 1
    row_counts = np.count_nonzero(problem.sqrt_weights, axis=-1)[:, None, None]
    span = np.ptp(problem.x, axis=-1).max(axis=-1)[:, None, None]
    sorted_x = np.sort(problem.x.reshape(len(problem.x), 1, -1))
    centers = centers[..., None]
    magnitude = np.where(centers == 0, 1, centers)
    sign = np.where(problem.start < 0, -1, 1)[..., None]
    lengths = sign * span * 10 * (20 * row_counts) ** -fractions
    # Up to the Nyquist frequency of evenly spaced rows.
    frequencies = sign * fractions * row_counts / (2 * span)
    roles = (
        magnitude * 3**signed,
        magnitude * 1e4**signed,
        -magnitude * 1e2**signed,
        centers + span * signed,
        sorted_x[..., (fractions * sorted_x.shape[-1]).astype(int)],
        lengths,
        1 / lengths,
        frequencies,
        2 * np.pi * frequencies,
        1 / frequencies,
        2 * np.pi * signed,
    )
    values = np.stack(np.broadcast_arrays(*roles), axis=2)
    lower = problem.lower[..., None, None]
    upper = problem.upper[..., None, None]
    is_inside = (lower <= values) & (values <= upper) & np.isfinite(values)
    uniform = lower + fractions * (upper - lower)
    return np.where(is_inside, values, np.where(np.isfinite(uniform), uniform, centers[..., None]))


def _draw_candidates(values: np.ndarray, count: int) -> Float[np.ndarray, "datasets count p"]:
    """Give each parameter a value of its own random role; half of the time, that of the first."""
    # A fixed seed, so that a fit is repeatable.
    rng = np.random.default_rng(0)
    _, p, role_count, length = values.shape
    roles = np.maximum(rng.integers(1 - role_count, role_count, (count, p)), 0)
    return values[:, np.arange(p), roles, rng.integers(length, size=(count, p))]


@dataclass(frozen=True)
class _ScanKernel:
    """Returns the least sum of squares of one scan, and its parameters."""

    curve: TracedCurve
    link: Link
    is_linear: tuple[bool, ...]
    group_size: int

    def __call__(
        self, problem: IterativeProblem, candidates: Float[Array, "length p"]
    ) -> tuple[Array, Array]:
        rss, params = lax.map(
            lambda candidate: self._evaluate_candidate(problem, candidate),
            candidates,
            batch_size=self.group_size,
        )
        best = rss.argmin()
        return rss[best], params[best]

    def _evaluate_candidate(self, problem: IterativeProblem, params: Array) -> tuple[Array, Array]:
        linear = np.flatnonzero(self.is_linear)

        def compute_weighted_mean(linear_values: Array) -> Array:
            values = iter(linear_values)
            arguments = [
                next(values) if flag else value
                for flag, value in zip(self.is_linear, params, strict=True)
            ]
            predictor = self.curve.compute_predictor(problem.x, arguments, problem.fixed)
            mean = self.link.compute_device_mean(predictor)
            return jnp.where(problem.sqrt_weights > 0, mean * problem.sqrt_weights, 0)

        units = jnp.where(params[linear] == 0, 1, jnp.abs(params[linear]))
        # One batch evaluates the nonlinear parts once.
        unit_vectors = jnp.eye(len(linear) + 1, len(linear), -1) * units[None]
        means = lax.optimization_barrier(jax.vmap(compute_weighted_mean)(unit_vectors))
        residuals = problem.y * problem.sqrt_weights - means[0]
        if len(linear):
            columns = (means[1:] - means[:1]) / units[:, None]
            gram = compute_gram(jnp.concatenate([columns, residuals[None]]))
            values = _solve_within_bounds(gram, problem.lower[linear], problem.upper[linear])
            residuals -= combine_rows(values[None], columns)[0]
            params = params.at[linear].set(values)
        rss = (residuals**2).sum()
        return jnp.where(jnp.isfinite(rss), rss, jnp.inf), params


def _solve_within_bounds(gram: Float[Array, "k+1 k+1"], lower: Array, upper: Array) -> Array:
    """Solve normal equations, and then again with the values that left their bounds held there."""
    matrix = gram[:-1, :-1]
    scale = jnp.where(jnp.diagonal(matrix) > 1e-290, lax.rsqrt(jnp.diagonal(matrix)), 0)

    def solve_free(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        values, is_held = state
        factor = jnp.where(is_held, 0, scale)
        system = matrix * jnp.outer(factor, factor) + 1e-10 * jnp.eye(len(scale))
        rhs = factor * (gram[:-1, -1] - (matrix * values[None]).sum(axis=1))
        unbounded = values + factor * solve_positive_definite(system, rhs[:, None])[:, 0]
        return jnp.clip(unbounded, lower, upper), (unbounded < lower) | (unbounded > upper)

    initial = jnp.zeros(len(scale)), jnp.zeros(len(scale), bool)
    return lax.fori_loop(0, 2, solve_free, initial)[0]
