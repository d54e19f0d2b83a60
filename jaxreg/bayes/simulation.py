"""Curves, new data and each row's likelihood, at given draws of a model's parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxreg.data.settings import check_size
from jaxreg.engine.arrays import AnyArray
from jaxreg.estimates.bayesian import BayesianModel, DrawTable, Scales, split_scales
from jaxreg.families.base import LikelihoodFamily, ResponseParams
from jaxreg.families.generative import AdditiveFamily, GenerativeFamily
from jaxreg.numerics.stacks import compute_norm, make_slices

_MIN_BLOCK_VALUES = 2**19
_BLOCK_COUNT = 128
# The first entry of each random stream.
_CURVE_STREAM = 0
_NOISE_STREAM = 1
_NEW_GROUP_STREAM = 2
_GROUP_EFFECT_STREAM = 3
_BLOCK_STREAM = 4


@dataclass(frozen=True, eq=False)
class Simulation:
    """The random numbers that it adds are fixed by its key, and by a stream for each purpose."""

    model: BayesianModel
    points: Float[np.ndarray, "datasets draws size"]
    key: np.ndarray
    is_prior: bool = False
    """Whether the draws are from the prior, so that nothing may be learned from `y`."""
    shares_noise: bool = False
    """Whether a draw uses the same random numbers at every point, so that a band is smooth."""
    known_group_effects: Float[np.ndarray, "datasets draws groups q"] | None = None
    latent: Float[np.ndarray, "datasets draws latent"] | None = None
    """The draws of any latent values that were sampled."""

    @property
    def states(self) -> np.ndarray:
        """The draws of the state."""
        return self.points[..., : self.model.state.shape[-1]]

    @cached_property
    def scales(self) -> Scales:
        """The draws of the scales, with the noise sd at its known value if it has one."""
        known_sd = np.broadcast_to(self.model.noise_sd[:, None], self.points.shape[:2])
        return split_scales(
            self.model.scale_roles, self.points[..., self.model.state.shape[-1] :], known_sd
        )

    @property
    def nuisance(self) -> tuple[np.ndarray, ...]:
        """The draws of each of the family's nuisance parameters, with an axis for the points."""
        values = self.scales.nuisance
        return () if values is None else tuple(np.moveaxis(values[..., None], -2, 0))

    def compute_predictor(self, x: np.ndarray, stream: int) -> tuple[AnyArray, DrawTable | None]:
        """Return the predictor for a group whose effect is 0, and any remaining variance."""
        arguments = x, self.states, self.scales.noise_sd
        if self.is_prior:
            return self.model.sample_prior_predictor(
                *arguments, self._make_rng(_CURVE_STREAM, stream)
            ), None
        return self.model.compute_predictor(*arguments)

    def draw_predictor(
        self, mean: AnyArray, variance: DrawTable | None, stream: int = 0
    ) -> AnyArray:
        """Draw the predictor, given what `compute_predictor` returned."""
        if variance is None:
            return mean
        normals = self._draw_normals(mean.shape, _CURVE_STREAM, stream)
        return np.asarray(mean) + np.sqrt(variance) * normals

    def draw_responses(self, params: ResponseParams, stream: int = 0) -> DrawTable:
        """Draw responses from the family, with any noise that the model adds to `params`."""
        family = self.model.family
        assert isinstance(family, GenerativeFamily)
        rng, noise_shape = self._get_stream(params.mean.shape, _NOISE_STREAM, stream)
        if not isinstance(family, AdditiveFamily):
            # These samplers use a varying number of uniforms, which points therefore cannot share.
            return family.sample_responses(
                params, self._make_rng(_NOISE_STREAM, stream), params.mean.shape
            )
        noise_sd = self.model.add_extra_noise(family.compute_row_scale(params), self.states)
        return family.sample_responses(
            params._replace(weights=1.0, noise_sd=noise_sd), rng, noise_shape
        )

    def draw_point_effects(
        self, columns: Float[np.ndarray, "datasets q points"], stream: int
    ) -> DrawTable:
        """Draw what a new group adds to the predictor, with another group at each point."""
        sds = compute_norm(columns.mT[:, None] @ self.group_root)
        return sds * self._draw_normals(sds.shape, _NEW_GROUP_STREAM, stream)

    def draw_new_group_effects(self, count: int) -> Float[np.ndarray, "datasets draws count q"]:
        """Draw the effects of `count` groups that are not in the data."""
        shape = self._get_effects_shape(count)
        normals = self._make_rng(_NEW_GROUP_STREAM, 0).standard_normal(shape)
        return normals @ self.group_root.mT

    @cached_property
    def group_effects(self) -> Float[np.ndarray, "datasets draws groups q"]:
        """The effects of the fit's own groups."""
        if self.known_group_effects is not None:
            return self.known_group_effects
        if self.is_prior:
            return self.draw_new_group_effects(self.model.group_count)
        self._get_effects_shape(self.model.group_count)
        scales = self.scales._replace(latent=self.latent)
        rng = self._make_rng(_GROUP_EFFECT_STREAM)
        return self.model.draw_group_effects(self.states, scales, rng)

    def select_draws(self, draws: slice | np.ndarray) -> Self:
        """Return the simulation of a subset of the `draws`, with their group effects."""
        effects = self.group_effects[:, draws] if self.model.group_count else None
        return replace(self, points=self.points[:, draws], known_group_effects=effects, latent=None)

    def replicate_responses(self) -> DrawTable:
        """Draw new responses for the fit's own rows, with their own noise, sizes and groups."""
        data = self.model.data
        params = self._build_row_params()
        if self.model.has_noise_model:
            normals = self._draw_normals(params.mean.shape, _NOISE_STREAM, 0)
            responses = params.mean + self.model.unwhiten_errors(self.states, self.scales, normals)
        elif data.errors.is_independent:
            responses = self.draw_responses(params)
        else:
            unit_noise = self.draw_responses(ResponseParams(np.zeros(params.mean.shape)))
            responses = params.mean + params.noise_sd * data.errors.unwhiten(unit_noise)
        return np.where(data.used[:, None], responses, np.nan)

    def compute_log_likelihood(self) -> DrawTable:
        """Return each row's log density, given the draw and any rows that it correlates with."""
        check_size(
            math.prod(self.row_table_shape), "The log likelihood", "Pass `log_likelihood=False`."
        )
        return self.compute_in_blocks(Simulation.compute_log_densities, float)

    @property
    def reported_rows(self) -> np.ndarray | slice:
        """The rows of `compute_in_blocks`. A single fit leaves out any of weight 0."""
        data = self.model.data
        return np.s_[:] if data.stacked or data.used.all() else np.flatnonzero(data.used[0])

    @property
    def row_table_shape(self) -> tuple[int, ...]:
        """The shape of a table with a value for each draw of each of `reported_rows`."""
        return *self.points.shape[:2], len(self.model.data.y[0, self.reported_rows])

    def compute_in_blocks(
        self, function: Callable[["Simulation"], DrawTable], dtype: type
    ) -> DrawTable:
        """Join the tables that `function` returns for blocks of draws, each with its own key."""
        table = np.empty(self.row_table_shape, dtype)
        # Temporary arrays are the size of a block, which is a small fraction of a large result.
        block_size = max(_MIN_BLOCK_VALUES, table.size // _BLOCK_COUNT)
        for draws in make_slices(table.shape[1], table[:, 0].size, block_size):
            key = np.array([*self.key, _BLOCK_STREAM, draws.start])
            table[:, draws] = function(replace(self.select_draws(draws), key=key))[
                ..., self.reported_rows
            ]
        return table

    def draw_row_responses(self) -> DrawTable:
        """Draw each row from the distribution whose density is in `compute_log_likelihood`."""
        data = self.model.data
        if (conditionals := self._condition_on_other_rows()) is None:
            return self.replicate_responses()
        errors, sd = conditionals
        noise = sd * self._draw_normals(errors.shape, _NOISE_STREAM, 0)
        return np.where(data.used[:, None], data.y[:, None] - errors + noise, np.nan)

    def compute_log_densities(self) -> DrawTable:
        """Return `compute_log_likelihood` in one block."""
        data = self.model.data
        family = self.model.family
        assert isinstance(family, LikelihoodFamily)
        if (
            densities := self.model.compute_integrated_log_densities(self.states, self.scales)
        ) is not None:
            return densities
        if (conditionals := self._condition_on_other_rows()) is None:
            densities = family.compute_log_prob(data.y[:, None], self._build_row_params())
        else:
            errors, sd = conditionals
            densities = -((errors / sd) ** 2 + math.log(2 * math.pi)) / 2 - np.log(sd)
        return np.where(data.used[:, None], densities, 0)

    def _condition_on_other_rows(self) -> tuple[DrawTable, DrawTable] | None:
        """Return each Gaussian response less its mean given the other rows, and its sd.

        None if the family alone describes each row.
        """
        model = self.model
        data = model.data
        if (held_out := model.compute_held_out_errors(self.states, self.scales)) is not None:
            return held_out
        if data.errors.is_independent and not model.has_noise_model:
            return None
        params = self._build_row_params()
        errors = np.where(data.used[:, None], data.y[:, None] - params.mean, 0)
        if model.has_noise_model:
            return model.condition_errors(self.states, self.scales, errors)
        sqrt_weights = np.sqrt(params.weights)
        errors, sd_ratio = data.errors.condition_on_other_rows(errors * sqrt_weights)
        return errors / sqrt_weights, params.noise_sd * sd_ratio / sqrt_weights

    @cached_property
    def group_root(self) -> Float[np.ndarray, "datasets draws q q"]:
        return self.model.compute_group_root(self.scales)

    def _get_effects_shape(self, group_count: int) -> tuple[int, ...]:
        """Return the shape of the effects of `group_count` groups. Raise if that is too large."""
        shape = (*self.points.shape[:2], group_count, len(self.model.group_term_names))
        check_size(math.prod(shape), "The draws of the groups' effects", "Take fewer draws.")
        return shape

    def _build_row_params(self) -> ResponseParams:
        data = self.model.data
        check_size(
            self.points[..., 0].size * data.y.shape[1], "The draws of y", "Take fewer draws."
        )
        predictor = np.asarray(self.draw_predictor(*self.compute_predictor(data.x.values, 0)))
        if self.model.group_count:
            assert data.groups is not None
            predictor = predictor + sum_effects(
                self.group_effects, data.groups, self.model.group_columns
            )
        weights = self.model.row_weights
        return ResponseParams(
            mean=self.model.family.compute_mean(predictor),
            sizes=data.row_sizes[:, None],
            weights=1.0 if weights is None else np.where(weights > 0, weights, 1)[:, None],
            noise_sd=self.scales.noise_sd[..., None],
            nuisance=self.nuisance,
        )

    def _make_rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([*self.key, *stream])

    def _get_stream(
        self, shape: tuple[int, ...], purpose: int, stream: int
    ) -> tuple[np.random.Generator, tuple[int, ...]]:
        """Return the generator for a table of this `shape`, and the shape to draw from it."""
        if self.shares_noise:
            return self._make_rng(purpose, 0), (*shape[:-1], 1)
        return self._make_rng(purpose, stream), shape

    def _draw_normals(self, shape: tuple[int, ...], purpose: int, stream: int) -> np.ndarray:
        rng, shape = self._get_stream(shape, purpose, stream)
        return rng.standard_normal(shape)


def sum_effects(
    effects: Float[np.ndarray, "datasets draws groups q"],
    groups: np.ndarray,
    columns: Float[np.ndarray, "datasets q points"],
) -> DrawTable:
    """Return what `effects` add to the predictor at points in these `groups`."""
    total = effects[..., groups, 0] * columns[:, None, 0]
    for index in range(1, effects.shape[-1]):
        total += effects[..., groups, index] * columns[:, None, index]
    return total
