"""Priors: the defaults, and the user's overrides of them."""

__lazy_modules__ = ["jaxreg.bayes.composite", "numpyro"]

from collections.abc import Mapping
from functools import cached_property

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from numpyro import distributions

from jaxreg.bayes.composite import CompositePrior, correct_support
from jaxreg.bayes.distributions import (
    compute_log_prior,
    describe_prior,
    estimate_center_and_sd,
    format_parameter,
    get_support,
    sample_prior,
)
from jaxreg.data.columns import format_truncated_list
from jaxreg.draws.names import make_distinct
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.numerics.stacks import apply_matrices, build_block_diagonal, compute_norm

_MAX_REJECTION_ATTEMPTS = 2000

type PriorsArgument = str | Mapping[str, distributions.Distribution | str] | None
"""What the public functions take as `priors`."""
type ProperPriors = tuple[distributions.Distribution, ...]
"""The values of `Priors.proper_priors`."""


class Priors:
    """The prior on a *point*, which is a state followed by the scales.

    The *named* values are the parameters followed by the scales, and are ``base + matrix @ point``.
    Under the default prior, ``whitener @ (point - location)`` is standard normal, with logarithms
    at `is_log`. `whitener` has a row of zeros for each value whose prior the user overrides.
    """

    def __init__(self, model: BayesianModel, user_priors: PriorsArgument) -> None:
        self.model = model
        self.names = (
            *model.estimate.names,
            *(make_distinct(name, model.estimate.names) for name in model.scale_names),
        )
        """A scale gets a suffix if a parameter has its name."""
        count = len(model.state)
        base, matrix = model.to_params
        scale_count = len(model.scale_names)
        self.base = np.pad(
            np.broadcast_to(base, (count, base.shape[1])), ((0, 0), (0, scale_count))
        )
        self.matrix = build_block_diagonal(matrix, np.eye(scale_count)[None], count)
        state_prior = model.build_default_prior()
        scale_prior = model.build_default_scale_prior()
        self.whitener = build_block_diagonal(state_prior.rows, scale_prior.rows, count)
        self.whitener[~model.is_usable] = np.eye(self.whitener.shape[-1])
        self.location = np.concatenate([state_prior.anchor, scale_prior.anchor], axis=-1)
        self.is_log = np.append(state_prior.is_log, scale_prior.is_log)
        self.covariance_root = np.linalg.inv(self.whitener)
        """A square root of the covariance of the whole default prior."""
        center = self.base + apply_matrices(self.matrix, self.location)
        self.default_moments = center, compute_norm(self.matrix @ self.covariance_root)

        unbounded = np.tile([-np.inf, np.inf], (len(model.estimate.names), 1))
        self.bounds = np.vstack(
            [unbounded if model.is_linear else model.bounds, model.scale_bounds]
        )
        self.user_priors: dict[int, distributions.Distribution | None] = {}
        """NumPyro distributions, or None for flat ones, by index among the named values."""
        for name, prior in self.parse_priors(user_priors).items():
            self._override_prior(self.names.index(name), prior)
        self.user_priors = dict(sorted(self.user_priors.items()))
        default_indices = [j for j in range(len(model.estimate.names)) if j not in self.user_priors]
        if model.is_linear and len(default_indices) < len(model.estimate.names):
            self._marginalize_default(default_indices)

    @property
    def proper_priors(self) -> "dict[int, distributions.Distribution]":
        """The user's priors that are not flat."""
        return {index: prior for index, prior in self.user_priors.items() if prior is not None}

    @property
    def flat_indices(self) -> list[int]:
        """The named values whose priors are flat."""
        return [index for index, prior in self.user_priors.items() if prior is None]

    @cached_property
    def argument_names(self) -> tuple[str, ...]:
        """`names`, but for any scale that users see only after a change of variables."""
        return self.names

    @property
    def has_log_default(self) -> Bool[np.ndarray, " size"]:
        """The entries of a point that still have a default prior on their logarithm."""
        return self.is_log & self.whitener.any(axis=(0, 1))

    def is_log_normal(self, index: int) -> bool:
        """Return whether the default prior of a named value is normal in its logarithm."""
        is_scale = index >= len(self.model.estimate.names)
        return (is_scale or not self.model.is_linear) and self.is_log[self.get_point_index(index)]

    def get_point_index(self, index: int) -> int:
        """Return the entry of a point that corresponds to a named value."""
        return index - len(self.names) + self.whitener.shape[-1]

    @cached_property
    def moments(
        self,
    ) -> tuple[Float[np.ndarray, "datasets named"], Float[np.ndarray, "datasets named"]]:
        """Each prior's approximate center and sd. The sd is inf for a flat prior."""
        mean, sd = (np.array(moment) for moment in self.default_moments)
        for index in filter(self.is_log_normal, range(len(self.names))):
            mean[:, index] = np.exp(mean[:, index])
            sd[:, index] *= mean[:, index]
        for index, prior in self.user_priors.items():
            mean[:, index], sd[:, index] = (
                (0, np.inf) if prior is None else estimate_center_and_sd(prior)
            )
        return mean, sd

    def describe_priors(self) -> dict[str, str]:
        """Return each prior as text, for the first data set that could be fitted."""
        dataset = int(np.argmax(self.model.is_usable))
        texts = {}
        for index, name in enumerate(self.names):
            mean, sd = (moment[dataset, index] for moment in self.default_moments)
            if abs(mean) <= 1e-12 * sd:
                mean = 0.0
            lower, upper = self.bounds[index]
            is_scale = index >= len(self.model.estimate.names)
            is_half_normal = is_scale and lower >= 0 and not self.is_log_normal(index)
            is_positive = is_half_normal or self.is_log_normal(index)
            if index in self.proper_priors:
                text = describe_prior(self.proper_priors[index])
                is_positive |= lower == get_support(self.proper_priors[index])[0]
            elif index in self.user_priors:
                text = "flat"
            elif is_half_normal:
                text = f"HalfNormal({sd:.3g})"
            else:
                family = "LogNormal" if is_positive else "Normal"
                text = f"{family}({format_parameter(mean, sd)}, {sd:.3g})"
            shows_bounds = np.isfinite(upper) or (
                np.isfinite(lower) and not (is_positive and lower == 0)
            )
            if shows_bounds:
                scale = min(upper - lower, self.moments[1][dataset, index])
                text += f" on [{format_parameter(lower, scale)}, {format_parameter(upper, scale)}]"
            texts[name] = text
        return texts

    def sample_points(
        self, count: int, key: np.ndarray
    ) -> Float[np.ndarray, "datasets count size"]:
        """Draw `count` points for each data set, by rejection sampling within `bounds`."""
        if flat_names := [self.names[index] for index in self.flat_indices]:
            raise ValueError(
                f"A flat prior has no draws. Give {format_truncated_list(flat_names)} a proper "
                "prior in `priors`."
            )
        points, is_pending = self.sample_candidates(count, key, _MAX_REJECTION_ATTEMPTS)
        if not is_pending.any():
            return points
        # `is_pending` and `names` are aligned at their last entries.
        index = np.flatnonzero(is_pending.any(axis=(0, 1)))[0] - points.shape[2]
        lower, upper = self.bounds[index]
        raise ValueError(
            f"Rejection sampling of the prior for {self.names[index]!r} left draws outside "
            f"[{lower:g}, {upper:g}] after {_MAX_REJECTION_ATTEMPTS:,} attempts. Pass a prior with "
            "more mass in that interval in `priors`."
        )

    def sample_candidates(
        self, count: int, key: np.ndarray, max_attempts: int
    ) -> tuple[Float[np.ndarray, "datasets count size"], Bool[np.ndarray, "datasets count size"]]:
        """Return points, and flag their entries that are still invalid after `max_attempts`.

        A value with a flat prior is held at the center of its default prior.
        """
        rng = np.random.default_rng(key)
        flat_entries = [self.get_point_index(index) for index in self.flat_indices]
        is_usable = self.model.is_usable[:, None, None]
        system = self.whitener.copy()
        shape = (len(system), count, system.shape[-1])
        offsets = apply_matrices(self.whitener, np.nan_to_num(self.location))
        for index in self.user_priors:
            system[:, self.get_point_index(index)] = self.matrix[:, index]
            offsets[:, self.get_point_index(index)] = -self.base[:, index]
        inverse = np.linalg.inv(np.where(is_usable, system, np.eye(shape[2])))
        right_sides = np.empty(shape)
        points = np.empty(shape)
        is_pending = np.ones(shape, bool)
        for _ in range(max_attempts):
            candidates = rng.standard_normal(shape)
            candidates[..., flat_entries] = self.default_moments[0][:, None, self.flat_indices]
            for index, prior in self.proper_priors.items():
                draws = sample_prior(prior, len(system) * count, rng)
                candidates[..., self.get_point_index(index)] = draws.reshape(shape[:2])
            right_sides = np.where(is_pending, candidates, right_sides)
            points = apply_matrices(inverse, right_sides + offsets[:, None])
            points[..., self.has_log_default] = np.exp(points[..., self.has_log_default])
            # A bounded value is independent of the others, so only it needs to be drawn again.
            named_values = self.map_to_named(points)[..., -min(shape[2], len(self.names)) :]
            lower, upper = self.bounds[-named_values.shape[-1] :].T
            is_outside = (named_values < lower) | (named_values > upper)
            is_pending[:] = False
            is_pending[..., -named_values.shape[-1] :] = is_outside
            scales = np.s_[..., self.model.state.shape[-1] :]
            is_pending[scales] |= self.model.find_invalid_scales(points[scales])
            is_pending[..., flat_entries] = False
            is_pending &= is_usable
            if not is_pending.any():
                break
        return np.where(is_usable, points, np.nan), is_pending

    def compute_sensitivity(self, points: Float[np.ndarray, "datasets draws size"]) -> np.ndarray:
        """Return roughly by how many posterior sds each prior shifts or narrows its parameter.

        That is the sd of its log density over the draws `points`. For a positive parameter it
        is the lesser of those on the linear and log scales.
        """
        thinned = self.map_draws_to_arguments(points[:, :: 1 + points.shape[1] // 500])
        sensitivity = np.zeros(thinned.shape[:2])
        with np.errstate(all="ignore"):
            for index, values in enumerate(thinned.swapaxes(0, 1)):
                mean, sd = (moment[:, index, None] for moment in self.default_moments)
                if index in self.proper_priors:
                    log_density = compute_log_prior(self.proper_priors[index], values)
                elif index not in self.user_priors:
                    is_log = self.is_log_normal(index)
                    log_density = -((((np.log(values) if is_log else values) - mean) / sd) ** 2) / 2
                else:
                    continue
                log_scale_sensitivity = (
                    (log_density + np.log(values)).std(axis=-1)
                    if self.bounds[index, 0] == 0
                    else np.inf
                )
                sensitivity[:, index] = np.minimum(log_density.std(axis=-1), log_scale_sensitivity)
        return np.where(np.isnan(sensitivity), 0, sensitivity)

    def map_draws_to_named(
        self, points: Float[np.ndarray, "count draws size"], datasets: np.ndarray | slice = np.s_[:]
    ) -> Float[np.ndarray, "count named draws"]:
        """Map the draws of `datasets` to the values that users see."""
        return self.map_draws_to_arguments(points, datasets)

    def map_draws_to_arguments(
        self, points: Float[np.ndarray, "count draws size"], datasets: np.ndarray | slice = np.s_[:]
    ) -> Float[np.ndarray, "count named draws"]:
        """Map them to the named values that the priors take, which lie within `bounds`."""
        if not self.model.is_linear:
            return np.ascontiguousarray(points.mT)
        values = self.matrix[datasets] @ points.mT
        values += self.base[datasets, :, None]
        # Rounding in the map can move a draw that is next to a bound across it.
        limits = np.nextafter(self.bounds, self.bounds[:, ::-1])
        for index in np.flatnonzero(np.isfinite(self.bounds).any(axis=1)):
            np.clip(values[:, index], *limits[index], out=values[:, index])
        return values

    def map_to_named(self, points: np.ndarray) -> np.ndarray:
        """Map any points ``(datasets, count, size)`` to named values, ignoring `bounds`."""
        return (
            self.base[:, None] + apply_matrices(self.matrix, points)
            if self.model.is_linear
            else points
        )

    def report_sites(self, sites: dict[str, Array]) -> dict[str, Array]:
        """Replace the arguments in a NumPyro program's `sites` by the values that users see."""
        return sites

    def parse_priors(self, user_priors: PriorsArgument) -> Mapping[str, object]:
        """Return the priors that replace the default, by name."""
        if isinstance(user_priors, str) and user_priors == "flat":
            return dict.fromkeys(self.names, "flat")
        if not isinstance(user_priors, Mapping | None):
            raise TypeError(
                f'`priors` must be "flat", or a dict of NumPyro distributions; got {user_priors!r}.'
            )
        if unknown_names := [repr(name) for name in user_priors or {} if name not in self.names]:
            raise ValueError(
                f"`priors` names {format_truncated_list(unknown_names)}, but the parameters are "
                f"{format_truncated_list(self.names, 20)}."
            )
        return user_priors or {}

    def _override_prior(self, index: int, prior: object) -> None:
        name = self.names[index]
        is_scale = index >= len(self.model.estimate.names)
        if self.model.has_data_dependent_basis and self.model.is_linear and not is_scale:
            raise ValueError(
                f"`priors` cannot set {name!r}: the heights of a `RadialBasis` take their prior "
                "from `ridge` alone."
            )
        self.user_priors[index] = None
        self.whitener[:, self.get_point_index(index)] = 0
        if not is_scale:
            # Remove any bound that only the default prior imposed.
            self.bounds[index] = np.broadcast_to(
                self.model.estimate.uncertainty.bounds[0], (len(self.model.estimate.names), 2)
            )[index]
        if isinstance(prior, str) and prior == "flat":
            return
        if not isinstance(prior, distributions.Distribution):
            raise TypeError(
                f'The prior for {name!r} must be "flat" or a NumPyro distribution, such as '
                f"`numpyro.distributions.Normal(0, 1)`; got {prior!r}."
            )
        if prior.shape() or prior.is_discrete:
            raise ValueError(
                f"The prior for {name!r} must be for one continuous number; got "
                f"{type(prior).__name__} with shape {prior.shape()}."
            )
        with jax.enable_x64(True):
            prior = correct_support(prior)
        lower, upper = get_support(prior)
        if isinstance(prior, CompositePrior):
            _check_draws_in_support(name, prior)
        self.bounds[index] = max(lower, self.bounds[index, 0]), min(upper, self.bounds[index, 1])
        if not self.bounds[index, 0] < self.bounds[index, 1]:
            raise ValueError(
                f"The prior for {name!r} has the support [{lower:g}, {upper:g}], which lies "
                "wholly outside the parameter's bounds."
            )
        if not isinstance(prior, distributions.ImproperUniform):
            self.user_priors[index] = jax.tree.map(lambda leaf: np.array(leaf, float), prior)

    def _marginalize_default(self, default_indices: list[int]) -> None:
        """Reduce the default prior to its joint marginal on the parameters at `default_indices`."""
        k = self.model.state.shape[-1]
        covariance_root = self.covariance_root[:, :k, :k]
        basis = np.linalg.qr(
            np.nan_to_num(self.matrix[:, default_indices, :k] @ covariance_root).mT
        )[0].mT
        self.whitener[:, default_indices, :k] = basis @ np.linalg.inv(covariance_root)


def _check_draws_in_support(name: str, prior: "CompositePrior") -> None:
    lower, upper = get_support(prior)
    draws = sample_prior(prior, 1000, np.random.default_rng(0))
    # A draw may differ from a bound by rounding, when both went through the same transforms.
    is_in_support = np.isclose(draws, np.clip(draws, lower, upper), rtol=1e-6, atol=0)
    if not (lower < upper and is_in_support.all()):
        raise ValueError(
            f"The transforms in the prior for {name!r} are not one-to-one on the support of their "
            "base distribution, so it has no density. Truncate the base distribution, or use "
            "`FoldedDistribution` for an absolute value."
        )
