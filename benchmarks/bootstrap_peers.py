"""The linear bootstrap in SciPy, and in optimised NumPy with no input checks.

`design` always includes its column of ones. A group is `GROUP_SIZE` consecutive rows.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.stats

from benchmarks.timing import limit_blas_threads

GROUP_SIZE = 3
BLOCK_LENGTH = 4
REWEIGHTING_SCHEMES = ("pairs", "bayesian", "cluster", "block")


def compute_percentile_limits(draws: np.ndarray) -> np.ndarray:
    return np.quantile(np.ascontiguousarray(draws.T), [0.025, 0.975], axis=1).T


def compute_scipy_limits(
    design: np.ndarray,
    y: np.ndarray,
    resample_count: int,
    batch_size: int,
    method: str = "percentile",
) -> np.ndarray:
    """Return the limits from `scipy.stats.bootstrap`, given vectorised normal equations."""
    table = np.column_stack([design, y])

    def solve_resamples(rows: np.ndarray, axis: int) -> np.ndarray:
        resampled = np.take(table, rows, axis=0)
        gram = resampled.mT @ resampled
        return np.linalg.solve(gram[..., :-1, :-1], gram[..., :-1, -1:])[..., 0].T

    result = scipy.stats.bootstrap(
        (np.arange(len(y)),),
        solve_resamples,
        n_resamples=resample_count,
        batch=batch_size,
        vectorized=True,
        method=method,
        rng=1,
    )
    return np.transpose(result.confidence_interval)


def draw_weights(scheme: str, rng: np.random.Generator, count: int, unit_count: int) -> np.ndarray:
    """Draw the weight of each row or group in `count` resamples, in chunks that fit the cache."""
    if scheme == "bayesian":
        return rng.standard_exponential((count, unit_count))
    counts = np.empty((count, unit_count))
    chunk_size = max(1, 2**15 // unit_count)
    positions = np.arange(unit_count)
    for offset in range(0, count, chunk_size):
        chunk = counts[offset : offset + chunk_size]
        indices = rng.integers(
            unit_count, size=chunk.shape, dtype=np.uint16 if unit_count < 2**12 else np.int64
        )
        if scheme == "block":
            # This code is timed, and multiplying by the mask is faster than `np.where`.
            block_starts = np.maximum.accumulate(
                positions * (rng.random(chunk.shape) < 1 / BLOCK_LENGTH), axis=1
            )
            indices = (
                np.take_along_axis(indices, block_starts, axis=1) + positions - block_starts
            ) % unit_count
        indices = (
            indices if chunk_size == 1 else indices + unit_count * np.arange(len(chunk))[:, None]
        )
        chunk[:] = np.bincount(indices.ravel(), None, chunk.size).reshape(chunk.shape)
    return counts


def draw_noise(scheme: str, rng: np.random.Generator, count: int, pool: np.ndarray) -> np.ndarray:
    """Draw a multiplier for each row or group; for the residual scheme, centred `pool` values."""
    n = len(pool)
    if scheme == "parametric":
        return rng.standard_normal((count, n))
    if scheme == "residual":
        return np.take(pool - pool.mean(), rng.integers(n, size=(count, n)))
    bits = np.unpackbits(np.frombuffer(rng.bytes(count * n // 8 + 1), np.uint8), count=count * n)
    return (2 * bits.view(np.int8) - 1).reshape(count, n).astype(float)


def _compute_column_products(design: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct products of two columns, and the index of each pair's product."""
    k = design.shape[1] + 1
    columns = np.empty((k, len(y)))
    table = np.empty((k * (k + 1) // 2, len(y)))
    columns[:-1] = design.T
    columns[-1] = y
    for j, product_rows in enumerate(np.split(table, np.cumsum(np.arange(k, 1, -1)))):
        np.multiply(columns[j], columns[j:], out=product_rows)
    product_indices = np.empty((k, k), int)
    product_indices[np.triu_indices(k)] = np.arange(len(table))
    product_indices.T[np.triu_indices(k)] = np.arange(len(table))
    return table, product_indices


def _solve_normal_equations(system: np.ndarray) -> np.ndarray:
    """Solve the augmented normal equations `system`, whose last axis indexes the resamples."""
    if len(system) > 5:
        system = np.moveaxis(system, -1, 0)
        return np.linalg.solve(system[..., :-1], system[..., -1:])[..., 0]
    for j in range(len(system)):
        row = system[j] / system[j, j]
        system -= system[:, j, None] * row
        system[j] = row
    return system[:, -1].T


def _map_batches(
    compute_batch: Callable[[np.random.Generator, int], np.ndarray],
    total_count: int,
    batch_size: int,
    thread_count: int,
) -> np.ndarray:
    def run_batch(start: int) -> np.ndarray:
        return compute_batch(np.random.default_rng(start), min(batch_size, total_count - start))

    if thread_count == 1:
        return np.concatenate(list(map(run_batch, range(0, total_count, batch_size))))
    with limit_blas_threads(), ThreadPoolExecutor(thread_count) as executor:
        return np.concatenate(list(executor.map(run_batch, range(0, total_count, batch_size))))


def _sum_by_group(table: np.ndarray) -> np.ndarray:
    return np.add.reduceat(table, np.arange(0, table.shape[1], GROUP_SIZE), axis=1)


def compute_numpy_draws(
    design: np.ndarray,
    y: np.ndarray,
    resample_count: int,
    scheme: str,
    batch_size: int,
    thread_count: int = 1,
) -> np.ndarray:
    """Return bootstrap draws of the parameters, with one matrix product for each batch.

    The product is of weights and column products, or of noise and the pseudo-inverse.
    """
    if scheme in REWEIGHTING_SCHEMES:
        table, product_indices = _compute_column_products(design, y)
        table = _sum_by_group(table) if scheme == "cluster" else table

        def refit_batch(rng: np.random.Generator, count: int) -> np.ndarray:
            return _solve_normal_equations(
                (table @ draw_weights(scheme, rng, count, table.shape[1]).T)[product_indices[:-1]]
            )

        return _map_batches(refit_batch, resample_count, batch_size, thread_count)

    n, p = design.shape
    pseudo_inverse = np.linalg.solve(design.T @ design, design.T)
    params = pseudo_inverse @ y
    residuals = y - design @ params
    pool = residuals / np.sqrt(1 - np.einsum("ij,ji->i", design, pseudo_inverse))
    scales = {"parametric": np.sqrt(residuals @ residuals / (n - p)), "residual": 1}
    loadings = pseudo_inverse * scales.get(scheme, pool)
    if scheme == "wild_cluster":
        loadings = _sum_by_group(loadings)
        pool = pool[::GROUP_SIZE]
    return params + _map_batches(
        lambda rng, count: draw_noise(scheme, rng, count, pool) @ loadings.T,
        resample_count,
        batch_size,
        thread_count,
    )


def compute_studentized_limits(
    design: np.ndarray, y: np.ndarray, resample_count: int, batch_size: int, thread_count: int = 1
) -> np.ndarray:
    """Return the limits from the pairs bootstrap of t statistics with HC3 errors."""

    def fit_weighted(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weighted = design.T * counts[:, None]
        influence_matrix = np.linalg.inv(weighted @ design) @ design.T
        params = (influence_matrix @ (counts * y)[..., None])[..., 0]
        leverage = np.where(counts > 0, np.einsum("bpn,np->bn", influence_matrix, design), 0)
        scores = counts * ((y - params @ design.T) / (1 - leverage)) ** 2
        return params, np.sqrt((influence_matrix**2 @ scores[..., None])[..., 0])

    def compute_t_statistics(rng: np.random.Generator, count: int) -> np.ndarray:
        params, standard_errors = fit_weighted(draw_weights("pairs", rng, count, len(y)))
        return (params - estimate) / standard_errors

    estimate, stderr = fit_weighted(np.ones((1, len(y))))
    t_statistics = _map_batches(compute_t_statistics, resample_count, batch_size, thread_count)
    return estimate.T - stderr.T * compute_percentile_limits(t_statistics)[:, ::-1]


def compute_calibrated_tails(
    design: np.ndarray, y: np.ndarray, thread_count: int = 1
) -> np.ndarray:
    """Return calibrated tail probabilities from a double bootstrap of 500 by 250 resamples.

    All outer resamples use the same inner counts.
    """
    n = len(y)
    table, product_indices = _compute_column_products(design, y)
    inner_counts = draw_weights("pairs", np.random.default_rng(1), 250, n).T
    estimate = _solve_normal_equations(table.sum(axis=1, keepdims=True)[product_indices[:-1]])

    def compute_fraction_below(rng: np.random.Generator, count: int) -> np.ndarray:
        sums = table[:, rng.integers(n, size=(count, n))].reshape(-1, n) @ inner_counts
        draws = _solve_normal_equations(sums.reshape(len(table), -1)[product_indices[:-1]])
        return (draws.reshape(count, 250, -1) < estimate).mean(axis=1)

    fractions = _map_batches(compute_fraction_below, 500, max(1, 400 // len(table)), thread_count)
    return np.maximum(np.quantile(np.minimum(fractions, 1 - fractions), 0.05, axis=0), 0.002)
