"""Batched PyTorch, with jaxreg's algorithms: counts as weights, and a matrix product per chunk.

Only the final intervals or estimates leave the GPU. There are no input checks or failure statuses.
The fastest of a few chunk sizes and solvers is timed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.tasks.base import Task
from benchmarks.gpu.tasks.bootstraps import PairsBootstrap
from benchmarks.gpu.tasks.data import PEAK_START
from benchmarks.gpu.tasks.fits import Estimates
from benchmarks.timing import Job, add_intercept

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

_CHUNK_ELEMENT_COUNTS = (2**27, 2**24)
_TOLERANCE = 1e-6
_MAX_STEPS = 24


class Settings(NamedTuple):
    chunk_element_count: int
    solve: Callable[[Tensor, Tensor], Tensor]

    def get_chunk_size(self, member_element_count: int) -> int:
        return max(1, self.chunk_element_count // member_element_count)


def initialize_torch() -> str:
    """Initialize the device outside the timed calls, and return its name."""
    torch.set_float32_matmul_precision("highest")
    torch.ones(1, device=DEVICE).item()
    return torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"


def _solve_lu(matrix: Tensor, rhs: Tensor) -> Tensor:
    return torch.linalg.solve_ex(matrix, rhs).result


def _solve_cholesky(matrix: Tensor, rhs: Tensor) -> Tensor:
    factor = torch.linalg.cholesky_ex(matrix).L
    intermediate = torch.linalg.solve_triangular(factor, rhs, upper=False)
    return torch.linalg.solve_triangular(factor.mT, intermediate, upper=True)


def _upload_arrays(*arrays: object, precision: str = "float64") -> list[Tensor]:
    dtype = getattr(torch, precision)
    return [torch.as_tensor(array, dtype=dtype, device=DEVICE) for array in arrays]


def _run_bootstrap(
    refit: Callable[[Tensor], Tensor], y: Tensor, count: int, chunk_size: int
) -> np.ndarray:
    """Apply `refit` to `count` resamples' row counts, and return the 95% percentile intervals."""
    generator = torch.Generator(DEVICE).manual_seed(1)
    one = y.new_ones(())
    chunks = []
    for start in range(0, count, chunk_size):
        shape = min(chunk_size, count - start), len(y)
        indices = torch.randint(len(y), shape, generator=generator, device=DEVICE)
        chunks.append(refit(y.new_zeros(shape).scatter_add_(1, indices, one.expand(shape))).T)
    ranks = [round(probability * (count + 1)) - 1 for probability in (0.025, 0.975)]
    return torch.cat(chunks, dim=1).sort(dim=1).values[:, ranks].cpu().numpy()


def _make_gram_function(rows: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function from a batch of row weights to the weighted Gram matrices of `rows`."""
    size = rows.shape[1]
    row_indices, column_indices = torch.triu_indices(size, size, device=DEVICE)
    table = rows[:, row_indices] * rows[:, column_indices]
    product_indices = row_indices.new_empty((size, size))
    positions = torch.arange(len(row_indices), device=DEVICE)
    product_indices[row_indices, column_indices] = positions
    product_indices[column_indices, row_indices] = positions
    return lambda weights: (weights @ table)[:, product_indices]


def bootstrap_linear(
    task: PairsBootstrap, x: np.ndarray, y: np.ndarray, settings: Settings
) -> np.ndarray:
    [rows] = _upload_arrays(np.column_stack([add_intercept(x), y]), precision=task.precision)
    compute_gram = _make_gram_function(rows)

    def refit_batch(counts: Tensor) -> Tensor:
        gram = compute_gram(counts)
        return settings.solve(gram[:, :-1, :-1], gram[:, :-1, -1:])[..., 0]

    chunk_size = settings.get_chunk_size(max(len(y), rows.shape[1] ** 2))
    return _run_bootstrap(refit_batch, rows[:, -1], task.count, chunk_size)


def bootstrap_logistic(
    task: PairsBootstrap, x: np.ndarray, y: np.ndarray, settings: Settings
) -> np.ndarray:
    design, y = _upload_arrays(add_intercept(x), y, precision=task.precision)
    compute_gram = _make_gram_function(design)

    def run_newton(params: Tensor, counts: Tensor) -> Tensor:
        for _ in range(_MAX_STEPS):
            mean = torch.sigmoid(params @ design.T)
            gradient = (counts * (y - mean)) @ design
            hessian = compute_gram(counts * (mean * (1 - mean)))
            step = settings.solve(hessian, gradient[..., None])[..., 0]
            params = params + step
            if ((step * gradient).sum(dim=1) <= _TOLERANCE**2 * len(y)).all():
                break
        return params

    params = run_newton(torch.zeros_like(design[:1]), torch.ones_like(y)[None])
    chunk_size = settings.get_chunk_size(len(y))
    return _run_bootstrap(partial(run_newton, params), y, task.count, chunk_size)


def _compute_peak_gram(x: Tensor, y: Tensor, sqrt_weights: Tensor | None, params: Tensor) -> Tensor:
    """Return the Gram matrix of the peak's analytic Jacobian, augmented with its residuals."""
    height, center, width, offset = params.T[..., None]
    z = (x - center) / width
    gaussian = torch.exp(-0.5 * z * z)
    deviations = y - offset
    if sqrt_weights is None:
        sqrt_weights = z.new_ones(()).expand_as(z)
    else:
        gaussian *= sqrt_weights
        deviations *= sqrt_weights
    center_derivative = height / width * gaussian * z
    residuals = deviations - height * gaussian
    columns = torch.stack(
        [gaussian, center_derivative, center_derivative * z, sqrt_weights, residuals], dim=1
    )
    return columns @ columns.mT


def _fit_peaks(
    compute_gram: Callable[[Tensor], Tensor], params: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Run Levenberg-Marquardt to jaxreg's tolerance. Return the parameters and Gram matrices."""
    gram = compute_gram(params)
    damping = torch.full_like(params[:, 0], 1e-7)
    for _ in range(_MAX_STEPS):
        matrix = gram[:, :-1, :-1]
        rhs = gram[:, :-1, -1:]
        loss = gram[:, -1, -1]
        damped = matrix + torch.diag_embed(matrix.diagonal(0, 1, 2) * damping[:, None])
        step = settings.solve(damped, rhs)[..., 0]
        if ((step * rhs[..., 0]).sum(dim=1) <= _TOLERANCE**2 * loss).all():
            return params + step, gram
        trial_gram = compute_gram(params + step)
        is_accepted = trial_gram[:, -1, -1] <= loss * (1 + 1e-14)
        params = torch.where(is_accepted[:, None], params + step, params)
        gram = torch.where(is_accepted[:, None, None], trial_gram, gram)
        damping = torch.where(is_accepted, damping / 10, (damping * 10).clamp(min=1e-3))
    return params, gram


def bootstrap_peak(
    task: PairsBootstrap, x: np.ndarray, y: np.ndarray, settings: Settings
) -> np.ndarray:
    x, y, start = _upload_arrays(x, y, [PEAK_START], precision=task.precision)
    params, _ = _fit_peaks(partial(_compute_peak_gram, x, y, None), start, settings)

    def refit_batch(counts: Tensor) -> Tensor:
        compute_gram = partial(_compute_peak_gram, x, y, counts.sqrt())
        return _fit_peaks(compute_gram, params.expand(len(counts), -1), settings)[0]

    return _run_bootstrap(refit_batch, y, task.count, settings.get_chunk_size(5 * len(y)))


def _invert_matrices(matrix: Tensor, settings: Settings) -> Tensor:
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=DEVICE)
    return settings.solve(matrix, identity.expand_as(matrix))


def _stack_estimates(params: Tensor, inverse: Tensor, loss: Tensor, row_count: int) -> Tensor:
    """Return `params` and their standard errors, from the `inverse` Gram matrices."""
    noise_variance = loss[:, None] / (row_count - params.shape[1])
    return torch.stack([params, (inverse.diagonal(0, 1, 2) * noise_variance).sqrt()])


def fit_peak_stack(task: Task, x: np.ndarray, y: np.ndarray, settings: Settings) -> Estimates:
    x, y, start = _upload_arrays(x, y, PEAK_START)
    chunks = []
    for responses in y.split(settings.get_chunk_size(5 * len(x))):
        compute_gram = partial(_compute_peak_gram, x, responses, None)
        params, gram = _fit_peaks(compute_gram, start.expand(len(responses), -1), settings)
        inverse = _invert_matrices(gram[:, :-1, :-1], settings)
        chunks.append(_stack_estimates(params, inverse, gram[:, -1, -1], len(x)))
    return tuple(torch.cat(chunks, dim=1).cpu().numpy())


def fit_linear_stack(task: Task, x: np.ndarray, y: np.ndarray, settings: Settings) -> Estimates:
    x, y = _upload_arrays(x, y[..., None])
    chunk_size = settings.get_chunk_size(task.row_count * (task.param_count + 1))
    chunks = []
    for predictors, responses in zip(x.split(chunk_size), y.split(chunk_size), strict=True):
        rows = torch.cat([torch.ones_like(responses), predictors, responses], dim=2)
        gram = rows.mT @ rows
        inverse = _invert_matrices(gram[:, :-1, :-1], settings)
        params = (inverse * gram[:, -1:, :-1]).sum(dim=2)
        loss = gram[:, -1, -1] - (params * gram[:, -1, :-1]).sum(dim=1)
        chunks.append(_stack_estimates(params, inverse, loss, task.row_count))
    return tuple(torch.cat(chunks, dim=1).cpu().numpy())


def _make_variants(run_job: Callable[..., object], task: Task, *data: np.ndarray) -> list[Job]:
    """Return `run_job` with each chunk size and solver."""
    return [
        partial(run_job, task, *data, Settings(chunk_element_count, solve))
        for chunk_element_count in _CHUNK_ELEMENT_COUNTS
        for solve in (_solve_lu, _solve_cholesky)
    ]


make_linear_bootstrap_variants = partial(_make_variants, bootstrap_linear)
make_logistic_bootstrap_variants = partial(_make_variants, bootstrap_logistic)
make_peak_bootstrap_variants = partial(_make_variants, bootstrap_peak)
make_peak_stack_variants = partial(_make_variants, fit_peak_stack)
make_linear_stack_variants = partial(_make_variants, fit_linear_stack)
