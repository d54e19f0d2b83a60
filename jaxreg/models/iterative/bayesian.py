"""Bayesian models whose rows are those of an `IterativeProblem`."""

__lazy_modules__ = ["numpyro"]

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import distributions

from jaxreg.engine.arrays import AnyArray
from jaxreg.engine.padding import pad_rows
from jaxreg.estimates.bayesian import BayesianModel, Scales
from jaxreg.estimates.draw_blocks import copy_first_dataset, map_draws
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.families.base import DeviceRows, LikelihoodFamily
from jaxreg.models.iterative.likelihoods import PointwiseLikelihood
from jaxreg.models.iterative.solution import IterativeSolution
from jaxreg.models.iterative.true_x import ErrorsInVariablesLikelihood
from jaxreg.numerics.stacks import compute_norm, divide
from jaxreg.solvers.iterative.kernel import IterativeKernel
from jaxreg.solvers.iterative.problem import IterativeProblem


class RowwiseBayesianModel(BayesianModel):
    """Group effects and the NumPyro program come from a mean function and a family."""

    @abstractmethod
    def get_row_problem(self) -> tuple[IterativeKernel, IterativeProblem]:
        """Return the mean function and family, and the fit's rows as those take them, unpadded."""

    def make_pointwise_likelihood(self) -> tuple[PointwiseLikelihood, IterativeProblem]:
        """Return the likelihood that takes the rows one by one, and its data."""
        groups = self.data.groups if self.group_count else None
        return PointwiseLikelihood.from_problem(*self.get_row_problem(), groups)

    def make_conditional_likelihood(self) -> tuple[PointwiseLikelihood, IterativeProblem, int]:
        likelihood, problem = self.make_pointwise_likelihood()
        return likelihood, problem, problem.y.shape[-1]

    def draw_group_effects(
        self, states: np.ndarray, scales: Scales, rng: np.random.Generator
    ) -> np.ndarray:
        likelihood, problem = self.make_pointwise_likelihood()
        levels = rng.random((*states.shape[:2], self.group_count))
        levels = pad_rows(levels, size=likelihood.padded_group_count)
        effects = map_draws(
            type(likelihood).compute_group_effects, likelihood, problem, states, scales, levels
        )
        return effects[..., : self.group_count, None]

    def observe_in_numpyro(
        self, state: Array, scales: Scales, make_site_name: Callable[[str], str]
    ) -> dict[str, Array]:
        if not self.group_count:
            return self.observe_given_effects(state, scales, make_site_name, 0.0)
        standard_normal = distributions.Normal().expand([self.group_count]).to_event(1)
        effects = scales.group_sd * numpyro.sample(make_site_name("group_z"), standard_normal)
        name = make_site_name("group_effect")
        sites = {name: jnp.asarray(numpyro.deterministic(name, effects))}
        row_effects = effects[self.data.groups]
        return sites | self.observe_given_effects(state, scales, make_site_name, row_effects)

    def observe_given_effects(
        self,
        state: Array,
        scales: Scales,
        make_site_name: Callable[[str], str],
        effects: Array | float,
    ) -> dict[str, Array]:
        data = self.data
        family = self.family
        kernel, stack = self.get_row_problem()
        problem = copy_first_dataset(stack)
        x, sites = self.sample_true_x(problem.x, make_site_name)
        predictor = kernel.mean_function.compute_predictor(x, state, problem.fixed)
        if not family.has_link_scale:
            # The mean function omits what was subtracted from y before the search.
            predictor += np.nan_to_num(data.y[0] - stack.y[0])
        used = np.flatnonzero(data.used[0])
        distribution = self.build_row_distribution(problem, predictor, effects, scales)
        observed = jnp.asarray(data.y[0, used], int if family.is_discrete else float)
        with (
            numpyro.plate(make_site_name("rows"), len(used))
            if distribution.batch_shape
            else nullcontext()
        ):
            numpyro.sample(make_site_name("y"), distribution, obs=observed)
        return sites | {make_site_name("predictor"): predictor + effects}

    def build_row_distribution(
        self, problem: IterativeProblem, predictor: Array, effects: Array | float, scales: Scales
    ) -> "distributions.Distribution":
        """Return the distribution of the used rows, whose groups add `effects` to `predictor`."""
        data = self.data
        assert isinstance(self.family, LikelihoodFamily)
        used = np.flatnonzero(data.used[0])
        rows = DeviceRows(
            problem.y[used],
            (predictor + effects)[used],
            problem.sqrt_weights[used],
            scales.noise_sd,
            scales.nuisance,
        )
        distribution = self.family.to_numpyro(rows)
        if data.errors.is_independent:
            return distribution
        root = data.errors.unwhiten(np.eye(len(used))[None])[0].T * self.noise_sd[0]
        return distributions.MultivariateNormal(distribution.mean, scale_tril=np.tril(root))

    def sample_true_x(
        self, x: Array, make_site_name: Callable[[str], str]
    ) -> tuple[Array, dict[str, Array]]:
        """Return the true values of the measured `x`, with any sites that report them."""
        return x, {}


class IterativeBayesianModel(RowwiseBayesianModel):
    """A fit that needed a search, whose likelihood is the loss that it minimised."""

    def __init__(self, estimate: FittedData, solution: IterativeSolution) -> None:
        super().__init__(estimate)
        self.solution = solution
        problem = solution.problem
        self.state = problem.start
        self.information_root = divide(solution.linearized.r, self.noise_sd[:, None, None])
        self.bounds = np.stack([problem.lower[0], problem.upper[0]], axis=-1)
        if self.data.errors.has_exact_x:
            self.likelihood, self.likelihood_data = self.make_pointwise_likelihood()
        else:
            self.likelihood, self.likelihood_data = ErrorsInVariablesLikelihood.from_solution(
                solution, self.data
            )

    @property
    def to_params(self) -> tuple[np.ndarray, np.ndarray]:
        return self.solution.parameterization.to_params

    @property
    def row_weights(self) -> np.ndarray | None:
        nearest = self.solution.nearest
        return super().row_weights if nearest is None else np.asarray(nearest.sqrt_weights) ** 2

    def get_row_problem(self) -> tuple[IterativeKernel, IterativeProblem]:
        return self.solution.kernel, self.solution.problem

    def compute_predictor(
        self, x: np.ndarray, states: np.ndarray, noise_sd: np.ndarray
    ) -> tuple[AnyArray, None]:
        return self.solution.parameterization.compute_predictor(x, states), None

    def estimate_scale(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        if name not in self.family.nuisance_names:
            return super().estimate_scale(name)
        stderr = compute_norm(
            self.solution.nuisance_influence[:, self.family.nuisance_names.index(name)]
        )
        # An estimate of 0 is on the boundary, where a sampler cannot start.
        value = np.maximum(self.estimate.nuisance[name], stderr / 2)
        value = np.where(value == 0, divide(1, self.data.n_used), value)
        return value, divide(1, np.maximum(stderr, value / np.sqrt(self.data.n_used)))

    def compute_integrated_log_densities(
        self, states: np.ndarray, scales: Scales
    ) -> np.ndarray | None:
        if self.data.errors.has_exact_x:
            return None
        function = ErrorsInVariablesLikelihood.compute_log_densities
        densities = map_draws(
            function, self.likelihood, self.likelihood_data, states, scales.noise_sd
        )
        return densities[..., : self.data.y.shape[-1]]

    def sample_true_x(
        self, x: Array, make_site_name: Callable[[str], str]
    ) -> tuple[Array, dict[str, Array]]:
        if self.data.errors.has_exact_x:
            return x, {}
        true_x = self.likelihood_data
        n = x.shape[1]
        values, vectors = np.linalg.eigh(np.moveaxis(true_x.covariance[0, ..., :n], -1, 0))
        covariance_factors = vectors * np.sqrt(np.maximum(values, 0))[:, None]
        standard_normal = distributions.Normal().expand(x.shape).to_event(2)
        shifts = numpyro.sample(make_site_name("x_shift"), standard_normal)
        x = copy_first_dataset(true_x.mean[..., :n]) + jnp.einsum(
            "nij,jn->in", covariance_factors, shifts
        )
        name = make_site_name("true_x")
        return x, {name: jnp.asarray(numpyro.deterministic(name, x.T))}
