"""Varied regression problems, each with equivalent jaxreg and scikit-learn kernels."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from jaxreg import kernels

MeanFunction = Callable[[np.ndarray], np.ndarray]

CURVES: dict[str, tuple[int, MeanFunction]] = {
    "sine": (1, lambda x: np.sin(6 * x[0])),
    "fast sine": (1, lambda x: np.sin(60 * x[0])),
    "two scales": (1, lambda x: np.sin(4 * x[0]) + 0.25 * np.sin(70 * x[0])),
    "chirp": (1, lambda x: np.sin(40 * x[0] ** 2)),
    "step": (1, lambda x: np.where(x[0] > 0.4, 1.0, 0.0)),
    "spike": (1, lambda x: np.exp(-(((x[0] - 0.6) / 0.02) ** 2))),
    "line": (1, lambda x: x[0]),
    "cusp": (1, lambda x: np.abs(x[0] - 0.5) ** 0.5),
    "growth": (1, lambda x: np.exp(5 * x[0])),
    "nothing": (1, lambda x: np.zeros_like(x[0])),
    "saddle": (2, lambda x: np.sin(5 * x[0]) * np.cos(3 * x[1])),
    "ridges": (2, lambda x: np.sin(25 * x[0]) + x[1]),
    "diagonal": (3, lambda x: np.sin(4 * (x[0] + x[1] - x[2]))),
    "one of four": (4, lambda x: np.sin(14 * x[2])),
    "Friedman": (
        6,
        lambda x: 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4],
    ),
}


class Problem(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    nu: float
    """The Matérn kernel's smoothness; infinite for the RBF."""

    @property
    def kernel(self) -> kernels.Kernel:
        return kernels.RBF() if np.isinf(self.nu) else kernels.Matern(self.nu)


def generate_problems(
    seed: int = 0, sizes: tuple[int, ...] = (15, 40, 100, 200)
) -> Iterator[Problem]:
    """Yield each curve at each of `sizes`, with a random noise level, spacing and kernel."""
    rng = np.random.default_rng(seed)
    for name, (d, mean_function) in CURVES.items():
        for n in sizes:
            x = rng.random((d, n)) ** rng.choice([1, 1, 2.5])
            signal = mean_function(x)
            noise_level = rng.choice([0.01, 0.1, 0.3, 1])
            y = signal + noise_level * (signal.std() or 1) * rng.standard_t(rng.choice([4, 100]), n)
            nu = rng.choice([np.inf, np.inf, np.inf, 0.5, 1.5, 2.5])
            yield Problem(f"{name}, n={n}, noise {noise_level:g}, nu={nu:g}", x.T, y, float(nu))


def compute_sklearn_log_likelihood(
    x: np.ndarray, y: np.ndarray, nu: float = np.inf, restarts: int = 0
) -> float:
    """Return scikit-learn's log marginal likelihood on standardised data, in the units of y."""
    length_scales = np.ones(x.shape[1])
    base_kernel = sk.RBF(length_scales) if np.isinf(nu) else sk.Matern(length_scales, nu=nu)
    model = GaussianProcessRegressor(
        sk.ConstantKernel() * base_kernel + sk.WhiteKernel(0.1),
        normalize_y=True,
        n_restarts_optimizer=restarts,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit((x - x.mean(axis=0)) / x.std(axis=0), y)
    return model.log_marginal_likelihood_value_ - len(y) * np.log(y.std())


def simulate_surface(n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Simulate a smooth surface of `d` inputs, with noise. Only the first four have an effect."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, (n, d))
    a, b, c, e = np.column_stack([x, np.full((n, 3), 5)]).T[:4]
    return x, np.sin(a) + 0.1 * np.cos(b / 2) * c + 0.1 * e + 0.2 * rng.normal(size=n)
