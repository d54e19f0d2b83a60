"""A Bayesian model with correlated random terms added to its predictor."""

__lazy_modules__ = ["numpyro"]

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jaxtyping import Bool, Float
from numpyro import distributions

from jaxreg.bayes.multilevel.approximation import (
    Approximation,
    ApproximationInputs,
    approximate_least_squares,
    approximate_rows,
)
from jaxreg.bayes.multilevel.covariance import build_covariance_root
from jaxreg.bayes.multilevel.likelihoods import (
    GroupConditionals,
    GroupedRows,
    GroupStatistics,
    IntegratedLikelihood,
    SampledLikelihood,
)
from jaxreg.bayes.multilevel.linearization import LinearizationKernel
from jaxreg.bayes.multilevel.terms import GroupTerms, build_working_basis
from jaxreg.data.columns import format_truncated_list
from jaxreg.data.predictors import Predictors
from jaxreg.data.settings import check_size
from jaxreg.engine.arrays import AnyArray
from jaxreg.engine.padding import compute_padded_size, pad_rows
from jaxreg.estimates.bayesian import (
    DEFAULT_PRIOR_WIDTH,
    GROUP_SCALE,
    BayesianModel,
    DefaultPrior,
    DrawTable,
    Reparameterization,
    Scales,
)
from jaxreg.estimates.draw_blocks import copy_first_dataset, map_draws
from jaxreg.numerics.stacks import PyTree, build_block_diagonal, divide, sum_by_group
from jaxreg.predictions.new_rows import NewRows
from jaxreg.status import Status


class MultilevelModel(BayesianModel):
    """`base` has the state and the noise. Its scales are followed by those of the effects.

    Those are the sds and partial correlations of the coefficients of `basis`.
    """

    def __init__(
        self, base: BayesianModel, terms: GroupTerms, retained_terms: Collection[int]
    ) -> None:
        super().__init__(base.estimate)
        self.base = base
        self.terms = terms
        self.retained_terms = sorted(retained_terms)
        self.basis = build_working_basis(terms, retained_terms)
        if not self.is_usable.any():
            is_dependent = self.basis.dependent[base.is_usable.argmax() % len(self.basis.dependent)]
            names = format_truncated_list(np.array(terms.names)[is_dependent], 10)
            raise ValueError(
                f"In `group_effects={terms.formula!r}`, the terms {names} are constant or "
                "collinear."
            )
        self.group_term_names = terms.names
        self.group_formula = terms.formula
        self.scale_names = (*base.scale_names, *terms.scale_names)
        self.is_linear = base.is_linear
        self.has_data_dependent_basis = base.has_data_dependent_basis
        self.has_extra_noise = base.has_extra_noise
        self.has_noise_model = base.has_noise_model
        self.state = base.state
        self.bounds = base.bounds
        self._conditionals = GroupConditionals(follows_noise_sd=not base.has_noise_model)
        self._padded_group_count = compute_padded_size(self.group_count)
        self._effect_count = self._padded_group_count * len(terms.names)
        check_size(
            len(self.state) * self._effect_count * (self.state.shape[1] + len(terms.names) + 1),
            "The groups' statistics",
            "Use fewer terms or parameters, or fewer data sets at a time.",
        )

    @cached_property
    def group_prior_sds(self) -> Float[np.ndarray, "datasets q"]:
        """The scale of the default half-normal prior of each sd."""
        return (
            DEFAULT_PRIOR_WIDTH * self.base.estimate_group_spread()[:, None] * self.basis.unit_sds
        )

    @property
    def scale_roles(self) -> tuple[str, ...]:
        return (*self.base.scale_roles, *[GROUP_SCALE] * len(self.terms.scale_names))

    @property
    def is_usable(self) -> Bool[np.ndarray, " datasets"]:
        return self.base.is_usable & ~self.basis.dependent.any(axis=-1)

    @property
    def status(self) -> np.ndarray:
        status = self.base.status
        return np.where((status == 0) & ~self.is_usable, np.int8(Status.RANK_DEFICIENT), status)

    @property
    def scale_bounds(self) -> np.ndarray:
        sd_bounds = np.tile([0, np.inf], (len(self.terms.names), 1))
        correlation_bounds = np.tile([-1, 1], (len(self.terms.pairs), 1))
        return np.vstack([self.base.scale_bounds, sd_bounds, correlation_bounds])

    def find_invalid_scales(self, scales: np.ndarray) -> np.ndarray:
        is_invalid = super().find_invalid_scales(scales)
        entries = np.s_[..., : len(self.base.scale_names)]
        is_invalid[entries] = self.base.find_invalid_scales(scales[entries])
        return is_invalid

    def build_default_prior(self) -> DefaultPrior:
        return self._state_prior

    def build_default_scale_prior(self) -> DefaultPrior:
        """Return half-normals for the sds. `MultilevelPriors` replaces the correlations' rows."""
        prior = self.base.build_default_scale_prior()
        padding = ((0, 0), (0, len(self.terms.pairs)))
        sds = np.pad(self.group_prior_sds, padding, constant_values=1)
        count = sds.shape[1]
        return DefaultPrior(
            build_block_diagonal(prior.rows, divide(np.eye(count), sds[..., None]), len(sds)),
            np.pad(prior.anchor, ((0, 0), (0, count))),
            np.pad(prior.is_log, (0, count)),
        )

    def approximate_likelihood(self) -> tuple[np.ndarray, np.ndarray]:
        return self._approximation.point, self._approximation.information_root

    def make_reparameterization(
        self, is_unbounded: np.ndarray, prior_precision: np.ndarray, is_retry: bool
    ) -> tuple[Reparameterization, Any] | None:
        # The reparameterization for a curve's retries would ignore the effects.
        return self.base.make_reparameterization(is_unbounded, prior_precision, False)

    def draw_group_effects(
        self, states: np.ndarray, scales: Scales, rng: np.random.Generator
    ) -> Float[np.ndarray, "datasets draws groups q"]:
        if scales.latent is None:
            scores = rng.standard_normal((*states.shape[:2], self._effect_count))
            scales = scales._replace(latent=scores)
        data = self._approximation.statistics, self.basis.to_effects
        function = GroupConditionals.compute_effects
        effects = map_draws(function, self._conditionals, data, states, scales)
        effects = effects.reshape(*states.shape[:2], self._padded_group_count, -1)
        return effects[:, :, : self.group_count]

    def compute_group_root(self, scales: Scales) -> Float[np.ndarray, "datasets draws q q"]:
        return self.basis.to_effects[:, None] @ build_covariance_root(scales.group_scales)

    @cached_property
    def group_columns(self) -> np.ndarray:
        return self.terms.columns

    def read_group_terms(self, x: object, points: Predictors) -> np.ndarray | None:
        return self.terms.encode_points(x, points, self.data.x)

    def observe_in_numpyro(
        self, state: Array, scales: Scales, make_site_name: Callable[[str], str]
    ) -> dict[str, Array]:
        to_effects, columns = copy_first_dataset((self.basis.to_effects, self.basis.columns))
        standard_normal = distributions.Normal().expand([self.group_count, len(columns)])
        scores = numpyro.sample(make_site_name("group_z"), standard_normal.to_event(2))
        effects = jnp.asarray(scores) @ build_covariance_root(scales.group_scales).T
        name = make_site_name("group_effect")
        sites = {name: jnp.asarray(numpyro.deterministic(name, effects @ to_effects.T))}
        row_effects = (effects[self.data.groups] * columns.T).sum(axis=1)
        return sites | self.base.observe_given_effects(state, scales, make_site_name, row_effects)

    # The remainder is the base model's.

    @property
    def to_params(self) -> tuple[np.ndarray, np.ndarray]:
        return self.base.to_params

    @property
    def row_weights(self) -> np.ndarray | None:
        return self.base.row_weights

    def compute_predictor(
        self, x: np.ndarray, states: np.ndarray, noise_sd: np.ndarray
    ) -> tuple[AnyArray, DrawTable | None]:
        return self.base.compute_predictor(x, states, noise_sd)

    def apply_noise_model(
        self, stated_sd: np.ndarray, mean: DrawTable, scales: Scales, rows: NewRows, points: slice
    ) -> np.ndarray:
        return self.base.apply_noise_model(stated_sd, mean, scales, rows, points)

    def unwhiten_errors(self, states: np.ndarray, scales: Scales, normals: DrawTable) -> DrawTable:
        return self.base.unwhiten_errors(states, scales, normals)

    def condition_errors(
        self, states: np.ndarray, scales: Scales, errors: DrawTable
    ) -> tuple[DrawTable, DrawTable]:
        return self.base.condition_errors(states, scales, errors)

    @cached_property
    def _state_prior(self) -> DefaultPrior:
        return self.base.build_default_prior()

    @cached_property
    def _approximation(self) -> Approximation:
        """The approximation for each data set, which is NaN unless that is usable."""
        datasets = np.flatnonzero(self.is_usable)

        def expand_stack(values: np.ndarray) -> np.ndarray:
            stack = np.full((len(self.state), *values.shape[1:]), np.nan)
            stack[datasets] = values
            return stack

        inputs = ApproximationInputs(self.base, datasets, self._state_prior, self.group_prior_sds)
        return jax.tree.map(expand_stack, self._approximate_posterior(inputs))

    def _approximate_posterior(self, inputs: ApproximationInputs) -> Approximation:
        raise NotImplementedError


class IntegratedMultilevelModel(MultilevelModel):
    """Linear least squares, whose effects are integrated out."""

    def get_sampled_likelihood(self) -> tuple[IntegratedLikelihood, GroupStatistics]:
        return IntegratedLikelihood(self._conditionals), self._approximation.statistics

    def _approximate_posterior(self, inputs: ApproximationInputs) -> Approximation:
        data = self.data
        noise_sd = np.where(self.is_usable, self.noise_sd, 1)[:, None, None]
        columns = self.base.get_least_squares_columns() / noise_sd
        term_columns = self.basis.columns / noise_sd
        if data.weights is not None:
            term_columns *= np.sqrt(data.weights)[:, None]

        def sum_products(left: np.ndarray) -> np.ndarray:
            # One term at a time, so that no temporary array is larger than the design.
            sums = [
                sum_by_group(left * column[:, None], data.groups)
                for column in term_columns.swapaxes(0, 1)
            ]
            return pad_rows(np.stack(sums, axis=2), size=self._padded_group_count)

        statistics = GroupStatistics(
            gram=columns @ columns.mT,
            cross_products=sum_products(columns),
            information=sum_products(term_columns),
            origin=self.state,
            noise_sd=self.noise_sd,
            row_count=data.n_used.astype(float),
        )
        return approximate_least_squares(inputs, statistics)


class SampledMultilevelModel(MultilevelModel):
    """Any other model. The scores of its effects are the sampler's latent values."""

    @property
    def latent_size(self) -> int:
        return self._effect_count

    def get_sampled_likelihood(self) -> tuple[SampledLikelihood, PyTree]:
        kernel, rows = self._rows
        likelihood = SampledLikelihood(self._conditionals, kernel.row_likelihood)
        return likelihood, (self._approximation.statistics, rows)

    @cached_property
    def _rows(self) -> tuple[LinearizationKernel, GroupedRows]:
        likelihood, row_data, row_count = self.base.make_conditional_likelihood()
        assert self.data.groups is not None
        rows = GroupedRows(
            row_data,
            pad_rows(self.basis.columns, size=row_count),
            pad_rows(self.data.groups[None].astype(np.int32), size=row_count),
        )
        return LinearizationKernel(likelihood, self.base.scale_roles), rows

    def _approximate_posterior(self, inputs: ApproximationInputs) -> Approximation:
        return approximate_rows(inputs, *self._rows, self._padded_group_count)


def build_multilevel_model(
    model: BayesianModel, terms: GroupTerms, retained_terms: Collection[int]
) -> MultilevelModel:
    """Replace the random intercepts of `model` by `terms`."""
    model_type = IntegratedMultilevelModel if model.is_least_squares else SampledMultilevelModel
    return model_type(model.without_group_effects(), terms, retained_terms)
