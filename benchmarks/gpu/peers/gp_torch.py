"""GPyTorch's exact fit of jaxreg's default model, from standardised data and one good start."""

from functools import partial

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor

from benchmarks.gpu.peers.batched_torch import DEVICE
from benchmarks.gpu.tasks.base import Task
from benchmarks.timing import Job


class _ExactGP(gpytorch.models.ExactGP):
    """A constant mean, an RBF kernel with a length scale for each input, and noise."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        batch_options = {"batch_shape": y.shape[:-1]}
        # Optimisation takes fewer steps with a log transform than with the default softplus.
        make_log_constraint = partial(GreaterThan, 1e-6, torch.exp, torch.log)
        super().__init__(
            x,
            y,
            gpytorch.likelihoods.GaussianLikelihood(
                noise_constraint=make_log_constraint(), **batch_options
            ),
        )
        base_kernel = gpytorch.kernels.RBFKernel(
            ard_num_dims=x.shape[-1], lengthscale_constraint=make_log_constraint(), **batch_options
        )
        self.kernel = gpytorch.kernels.ScaleKernel(
            base_kernel, outputscale_constraint=make_log_constraint(), **batch_options
        )
        self.mean = gpytorch.means.ConstantMean(**batch_options)
        self.likelihood.noise = 0.1

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def fit_processes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the log marginal likelihood of one data set or of a stack, in the units of y."""
    n = y.shape[-1]
    log_jacobian = n * np.log(y.std(axis=-1))
    x, y = (
        torch.as_tensor((a - a.mean(axis, keepdims=True)) / a.std(axis, keepdims=True)).to(DEVICE)
        for a, axis in ((x, -2), (y, -1))
    )
    model = _ExactGP(x, y).to(y)
    marginal_likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        max_iter=200,
        history_size=20,
        tolerance_change=1e-4,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = -n * marginal_likelihood(model(x), y).mean()
        loss.backward()
        return loss

    # Above 800 rows the default is a stochastic estimate, which a line search cannot use.
    with gpytorch.settings.max_cholesky_size(n):
        optimizer.step(compute_loss)
        with torch.no_grad():
            return n * marginal_likelihood(model(x), y).cpu().numpy() - log_jacobian


def make_variants(task: Task, x: np.ndarray, y: np.ndarray) -> list[Job]:
    """Return the task's only variant."""
    return [partial(fit_processes, x, y)]
