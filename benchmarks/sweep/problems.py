"""For each model: simulated data, the jaxreg model, and other libraries' fitting functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.optimize import curve_fit
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LinearRegression

import jaxreg
from benchmarks.curve_problems import NumericArray, make_peaks_function
from benchmarks.sweep.case import Peer
from benchmarks.timing import add_intercept
from jaxreg.estimates.estimate import Model

NOISE_SD = 0.1


class PeerFit(NamedTuple):
    params: np.ndarray
    predict: Callable[[np.ndarray], np.ndarray]
    log_likelihood: float = np.nan


Fitter = Callable[[np.ndarray, np.ndarray], PeerFit]


@dataclass(frozen=True)
class Problem:
    """A model with `p` parameters, or for a GP with `p` inputs, and `n` rows of data for it."""

    n: int
    p: int
    setting: int = 0
    name: ClassVar[str]
    tolerance: ClassVar[float] = 1e-6
    """The maximum difference between a peer's and jaxreg's results, over their largest value."""
    timed_iterations: ClassVar[int] = 30
    """The maximum number of iterations of a peer's loop that are timed."""

    @property
    def model(self) -> Model:
        raise NotImplementedError

    @property
    def first_param_name(self) -> str:
        """jaxreg's name for the first parameter of the peers' fits."""
        return "intercept"

    def sample_x(self, count: int, seed: int = 0) -> np.ndarray:
        """Draw `count` values of x."""
        raise NotImplementedError

    def compute_true_mean(self, x: NumericArray, xp: ModuleType = np) -> Any:
        raise NotImplementedError

    def get_fitters(self) -> dict[str, Fitter]:
        raise NotImplementedError

    def get_candidates(self) -> list["Problem"]:
        """Return the candidate problems for model selection."""
        return [replace(self, setting=step) for step in (0, 10, 20)]

    def simulate_data(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        x = self.sample_x(self.n, seed)
        noise = np.random.default_rng([1, seed]).normal(0, NOISE_SD, self.n)
        return x, self.compute_true_mean(x) + noise

    def simulate_stack(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = zip(*map(self.simulate_data, range(count)), strict=True)
        return np.array(x), np.array(y)

    @cached_property
    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return self.simulate_data(0)

    def fit_model(self, groups: np.ndarray | None = None) -> jaxreg.Fit:
        return jaxreg.fit(self.model, *self.data, groups=groups)

    def make_loop_peers(
        self, total_count: int, run_iteration: Callable[[Fitter, int], object]
    ) -> Iterator[Peer]:
        """Yield a peer for each fitter, which runs the first few of `total_count` iterations."""
        count = min(
            total_count, max(2, self.timed_iterations * 500 // max(500, self.n * self.p // 10))
        )
        for label, fitter in self.get_fitters().items():
            yield Peer(
                f"{label} loop",
                lambda fitter=fitter: [run_iteration(fitter, k) for k in range(count)],
                total_count / count,
            )


def _sample_stratified(count: int, seed: int) -> np.ndarray:
    """Return one uniform point from each of `count` equal strata of [0, 1], in random order."""
    rng = np.random.default_rng(seed)
    return ((rng.permutation(count) + rng.random(count)) / count)[:, None]


class Linear(Problem):
    name = "Linear"

    @property
    def model(self) -> Model:
        return jaxreg.Linear(intercept=self.p > 1, ridge=self.setting / 10)

    @property
    def first_param_name(self) -> str:
        return "intercept" if self.p > 1 else "x"

    def sample_x(self, count: int, seed: int = 0) -> np.ndarray:
        return np.random.default_rng(seed).normal(size=(count, max(self.p - 1, 1)))

    def compute_true_mean(self, x: NumericArray, xp: ModuleType = np) -> Any:
        intercept = 1 if self.p > 1 else 0
        return intercept + x.mean(axis=-1)

    def compute_basis(self, x: np.ndarray) -> np.ndarray:
        return add_intercept(x) if self.p > 1 else x

    def get_full_rank_basis(self) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray | None]:
        """Return a full-rank basis, and any linear map from its coefficients to the parameters."""
        return self.compute_basis, None

    def get_fitters(self) -> dict[str, Fitter]:
        def fit_data(solve: Callable[..., np.ndarray], x: np.ndarray, y: np.ndarray) -> PeerFit:
            params = solve(self.compute_basis(x), y)
            return PeerFit(params, lambda x_new: self.compute_basis(x_new) @ params)

        return {
            "`lstsq`": partial(fit_data, lambda design, y: np.linalg.lstsq(design, y)[0]),
            "scikit-learn": partial(
                fit_data,
                lambda design, y: LinearRegression(fit_intercept=False).fit(design, y).coef_,
            ),
        }


class Polynomial(Linear):
    name = "Polynomial"

    @property
    def model(self) -> Model:
        return jaxreg.Polynomial(self.p - 1, ridge=self.setting / 1000)

    def sample_x(self, count: int, seed: int = 0) -> np.ndarray:
        return np.cos(np.pi * _sample_stratified(count, seed))

    def compute_true_mean(self, x: NumericArray, xp: ModuleType = np) -> Any:
        return 1 + x[..., 0]

    def compute_basis(self, x: np.ndarray) -> np.ndarray:
        # The monomial basis is too ill-conditioned at a high degree.
        series = np.polynomial
        vander = series.polynomial.polyvander if self.p < 10 else series.chebyshev.chebvander
        return vander(x[:, 0], self.p - 1)

    def get_candidates(self) -> list[Problem]:
        return [replace(self, p=p) for p in range(1, self.p + 4)]


class RadialBasis(Linear):
    name = "RadialBasis"
    first_param_name = "intercept"
    tolerance = 1e-5
    timed_iterations = 10

    @property
    def width(self) -> float:
        return 2 + self.setting / 20

    @property
    def model(self) -> Model:
        return jaxreg.RadialBasis(self.width)

    def sample_x(self, count: int, seed: int = 0) -> np.ndarray:
        return 10 * _sample_stratified(count, seed)

    def compute_true_mean(self, x: NumericArray, xp: ModuleType = np) -> Any:
        return xp.sin(x[..., 0])

    def evaluate_rbf(self, x: np.ndarray, centers: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * ((x - centers.T) / self.width) ** 2)

    def get_full_rank_basis(self) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
        x = self.data[0]
        means = (basis_values := self.evaluate_rbf(x, x)).mean(axis=0)
        _, singular_values, directions = np.linalg.svd(basis_values - means)
        is_retained = singular_values > 1e-6 * singular_values[0]
        projection = (directions.T / singular_values)[:, is_retained]
        to_params = scipy.linalg.block_diag(1, projection)
        to_params[0, 1:] = -means @ projection

        def compute_basis(x_new: np.ndarray) -> np.ndarray:
            return add_intercept((self.evaluate_rbf(x_new, x) - means) @ projection)

        return compute_basis, to_params

    def get_fitters(self) -> dict[str, Fitter]:
        def fit_data(x: np.ndarray, y: np.ndarray) -> PeerFit:
            means = (basis_values := self.evaluate_rbf(x, x)).mean(axis=0)
            coefficients = np.linalg.lstsq(basis_values - means, y - y.mean(), 1e-6)[0]
            params = np.append(y.mean() - means @ coefficients, coefficients)
            return PeerFit(
                params, lambda x_new: params[0] + self.evaluate_rbf(x_new, x) @ coefficients
            )

        return {"`lstsq`": fit_data}


class Curve(Problem):
    name = "Curve"
    tolerance = 1e-4
    timed_iterations = 200
    first_param_name = "p0"

    @property
    def params(self) -> np.ndarray:
        peak_count = self.p // 3
        return np.append(
            [(3, 10 * (j + 0.5) / peak_count, 1.5 / peak_count) for j in range(peak_count)], 0.5
        )

    @property
    def initial_params(self) -> np.ndarray:
        return self.params + (0.3 - self.setting / 200) / (self.p // 3)

    @property
    def slope(self) -> float:
        return 0

    @property
    def mean_function(self) -> Callable[..., np.ndarray]:
        return make_peaks_function(np, self.slope)

    @property
    def model(self) -> Model:
        return jaxreg.Curve(make_peaks_function(jnp, self.slope), self.initial_params)

    def sample_x(self, count: int, seed: int = 0) -> np.ndarray:
        return 10 * _sample_stratified(count, seed)[:, 0]

    def compute_true_mean(self, x: NumericArray, xp: ModuleType = np) -> Any:
        return make_peaks_function(xp)(x, *self.params)

    def compute_jacobian(self, x: np.ndarray, params: np.ndarray) -> np.ndarray:
        perturbed = [self.mean_function(x, *row) for row in params + 1e-7 * np.eye(self.p)]
        differences = perturbed - self.mean_function(x, *params)
        return differences.T / 1e-7

    def get_fitters(self) -> dict[str, Fitter]:
        mean_function = self.mean_function
        initial_params = self.initial_params

        def fit_data(x: np.ndarray, y: np.ndarray) -> PeerFit:
            params = curve_fit(mean_function, x, y, initial_params)[0]
            return PeerFit(params, lambda x_new: mean_function(x_new, *params))

        return {"`curve_fit`": fit_data}

    def get_candidates(self) -> list[Problem]:
        return [SlopingCurve(self.n, self.p, step) for step in (0, 10)]


class SlopingCurve(Curve):
    """A curve whose `setting` is a constant in its mean function, so each value recompiles."""

    name = "Curve with a changing constant"

    @property
    def slope(self) -> float:
        return self.setting / 1000


def compute_rbf_kernel(
    x1: np.ndarray, x2: np.ndarray, length_scales: np.ndarray | float
) -> np.ndarray:
    return np.exp(-0.5 * cdist(x1 / length_scales, x2 / length_scales, "sqeuclidean"))


class GP(Problem):
    """The peers standardise the data, optimise from one good start, and use the mean of y."""

    name = "GP"
    first_param_name = "length_scale"
    tolerance = 0.05
    timed_iterations = 10

    @property
    def model(self) -> Model:
        initial_params = {"length_scale": 1 + self.setting / 20} if self.setting else {}
        return jaxreg.GP(jaxreg.kernels.RBF(**initial_params))

    def sample_x(self, count: int, seed: int = 0) -> np.ndarray:
        other_inputs = np.random.default_rng([2, seed]).random((count, self.p - 1))
        return 10 * np.hstack([_sample_stratified(count, seed), other_inputs])

    def compute_true_mean(self, x: NumericArray, xp: ModuleType = np) -> Any:
        return xp.sin(x[..., 0])

    def get_fitters(self) -> dict[str, Fitter]:
        return {
            "tinygp": partial(_fit_tinygp, False),
            "tinygp in one `jit`": partial(_fit_tinygp, True),
            "scikit-learn": _run_sklearn_gp,
        }


def _fit_tinygp(uses_optax: bool, x: np.ndarray, y: np.ndarray) -> PeerFit:
    from benchmarks.gp_peers import fit_stack

    results = fit_stack("tinygp", x[None], y[None], uses_optax=uses_optax)
    log_likelihood, length_scales, noise_ratio = (values[0] for values in results)

    def predict_mean(x_new: np.ndarray) -> np.ndarray:
        return y.mean() + compute_rbf_kernel(x_new, x, length_scales) @ compute_weights()

    @cache
    def compute_weights() -> np.ndarray:
        covariance = compute_rbf_kernel(x, x, length_scales) + noise_ratio * np.eye(len(y))
        return np.linalg.solve(covariance, y - y.mean())

    return PeerFit(length_scales, predict_mean, log_likelihood)


def fit_sklearn_gp(x: np.ndarray, y: np.ndarray, nu: float = np.inf) -> GaussianProcessRegressor:
    sd = x.std(axis=0)
    base_kernel = kernels.RBF(sd) if np.isinf(nu) else kernels.Matern(sd, nu=nu)
    kernel = kernels.ConstantKernel() * base_kernel + kernels.WhiteKernel(0.1)
    return GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)


def _run_sklearn_gp(x: np.ndarray, y: np.ndarray) -> PeerFit:
    model = fit_sklearn_gp(x, y)
    log_likelihood = model.log_marginal_likelihood_value_ - len(y) * np.log(y.std())
    return PeerFit(np.atleast_1d(model.kernel_.k1.k2.length_scale), model.predict, log_likelihood)
