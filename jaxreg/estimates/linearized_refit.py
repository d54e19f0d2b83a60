"""What the refits of all linearised estimates share: analytic errors, and the jackknife."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.draws.quantities import AffineQuantity, Quantity
from jaxreg.engine.arrays import (
    AnyArray,
    concatenate_last_axis,
    fetch_arrays,
    run_where_stored,
    slice_last_axis,
)
from jaxreg.engine.devices import DeviceGroup
from jaxreg.engine.nested import NestedSampler
from jaxreg.engine.program import Kernel
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.engine.run import map_batched
from jaxreg.estimates.fitted_data import FittedData
from jaxreg.estimates.jackknife import build_jackknife
from jaxreg.estimates.layout import StateLayout
from jaxreg.estimates.linearization import Linearization
from jaxreg.estimates.refit import Refit, RefitSettings, SamplerPlan
from jaxreg.families.glm import DistributionFamily
from jaxreg.numerics.stacks import (
    apply_matrices,
    compute_norm,
    divide,
    get_namespace,
    make_slices,
    propagate_errors,
    select_datasets,
    sum_by_group,
    sum_squares,
)
from jaxreg.solvers.sides import SideCounts, SideTest

_MAX_BLOCK_VALUES = 2**21


class LinearizedRefit(Refit):
    """The refits are exact. Only their standard errors use the fit's `Linearization`."""

    plan: SamplerPlan

    def __init__(
        self,
        estimate: FittedData,
        linearization: Linearization,
        plan: SamplerPlan,
        settings: RefitSettings,
        origin: np.ndarray,
    ) -> None:
        super().__init__(plan, settings, origin)
        self.estimate = estimate
        self.linearization = linearization
        self.layout = estimate.layout
        self.refit_covariances: dict[str, AnyArray] = {}
        """Those of δ, by kind, if the refits' own pass computed them."""

    @abstractmethod
    def make_covariance_job(self, kind: str, states: AnyArray) -> tuple[Kernel, ReplicateBatch]:
        """Return a job that draws the resamples again. Its last output is a covariance of δ."""

    @abstractmethod
    def run_nested_refits(self, sampler: NestedSampler, datasets: np.ndarray) -> AnyArray:
        """Return the states of all that `sampler` draws for `datasets`, with NaN for failures."""

    def count_nested_sides(
        self, sampler: NestedSampler, datasets: np.ndarray, test: SideTest
    ) -> Iterator[tuple[slice, SideCounts]]:
        """Yield blocks of `datasets`, with the counts of `test` among their nested refits."""
        value_count = sampler.outer_count * sampler.inner_count * self.layout.size
        budget = _MAX_BLOCK_VALUES * DeviceGroup.get_local().tuning.relative_speed
        for block in make_slices(len(datasets), value_count, budget):
            states = self.run_nested_refits(select_datasets(sampler, block), datasets[block])
            yield block, select_datasets(test, block).count_sides(states, sampler.inner_count)

    def count_sides(self, test: SideTest) -> tuple[np.ndarray, np.ndarray]:
        """Return the fields ``(datasets, k)`` of `SideCounts` of the refits, with no fallback."""
        states = self.run_refits(np.zeros(len(self.origin), bool), uses_fallback=False).states
        balance, total = fetch_arrays(test.count_sides(states, self.settings.n_resamples))
        return balance[..., 0], total[..., 0]

    @property
    def step_to_state(self) -> Float[np.ndarray, "datasets p p"] | None:
        """The change in a state's coordinates for a step δ; None if they are δ itself."""
        return None

    @property
    def nuisance_influence(self) -> Float[np.ndarray, "datasets k n"]:
        """Each row's effect on the entries of `layout.extra_nuisance`."""
        return np.zeros((len(self.origin), 0, self.linearization.q.shape[-1]))

    @property
    def state_scale(self) -> np.ndarray:
        scale = np.repeat(self.origin[:, self.layout.noise_index, None], self.layout.size, axis=1)
        if self.step_to_state is not None:
            scale[:, self.layout.coordinates] *= compute_norm(self.step_to_state)
        scale[:, self.layout.extra_nuisance] = compute_norm(self.nuisance_influence)
        return scale

    def compute_step_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Turn `gradients` ``(datasets, ..., size)`` in the state into gradients in δ."""
        gradients = gradients[..., self.layout.coordinates]
        if self.step_to_state is None:
            return gradients
        return apply_matrices(self.step_to_state.mT, gradients)

    @cached_property
    def jackknife_states(self) -> Float[np.ndarray, "datasets size units"]:
        """The fits without each unit that the scheme treats as independent.

        For an iterative fit these are one Gauss-Newton step, which suffices for an acceleration.
        """
        data = self.estimate.data
        groups = data.groups
        if self.plan.block_length is not None:
            groups = np.arange(data.y.shape[1]) // int(np.ceil(self.plan.block_length.mean()))
        jackknife = build_jackknife(self.linearization, groups)
        coordinates = jackknife.steps
        if self.step_to_state is not None:
            coordinates = (
                self.origin[:, self.layout.coordinates, None] + self.step_to_state @ coordinates
            )
        blocks = [coordinates, jackknife.noise_sd[:, None]]
        if self.nuisance_influence.size:
            changes = sum_by_group(self.nuisance_influence, groups)
            blocks.append(self.origin[:, self.layout.extra_nuisance, None] - changes)
        return np.concatenate(blocks, axis=1)

    def compute_origin_errors(self, quantity: Quantity, kind: str) -> np.ndarray:
        states = self.origin[..., None]
        covariance = self.linearization.compute_meat(kind, self.origin[:, self.layout.noise_index])
        terms = self._build_error_terms(quantity.compute_gradients(states))
        return _propagate_errors(terms, covariance[..., None], states, layout=self.layout)[..., 0]

    def compute_refit_errors(self, quantity: Quantity, kind: str, states: AnyArray) -> AnyArray:
        origin_gradients = quantity.compute_gradients(self.origin[..., None])
        has_fixed_design = (
            not self.is_iterative and self.plan.covariance_kind == kind == "classical"
        )
        # With x fixed, a refit's classical covariance is the fit's, at its own noise sd.
        is_per_unit_sd = (
            has_fixed_design or not origin_gradients[..., self.layout.coordinates].any()
        )
        stored = None if is_per_unit_sd else self.refit_covariances.get(kind)
        job = (
            None if is_per_unit_sd or stored is not None else self.make_covariance_job(kind, states)
        )
        covariance = self.linearization.compute_meat("classical", np.ones(1))[..., None]
        size = self.layout.size
        values_per_resample = len(states) * size * max(size, origin_gradients.shape[2])
        budget = _MAX_BLOCK_VALUES * DeviceGroup.get_local().tuning.relative_speed
        blocks = []
        for resamples in make_slices(states.shape[-1], values_per_resample, budget):
            block_states = slice_last_axis(states, resamples)
            gradients = origin_gradients
            if not isinstance(quantity, AffineQuantity):
                gradients = quantity.compute_gradients(np.asarray(block_states))
            if stored is not None:
                covariance = slice_last_axis(stored, resamples)
            elif job is not None:
                kernel, batch = job
                *_, covariance = map_batched(
                    kernel, batch.select_replicates(resamples), self.settings.progress
                )
            terms = self._build_error_terms(gradients)
            blocks.append(
                _propagate_errors(
                    terms,
                    covariance,
                    block_states,
                    layout=self.layout,
                    is_per_unit_sd=is_per_unit_sd,
                )
            )
        return concatenate_last_axis(blocks)

    def compute_score_skewness(self, gradients: np.ndarray) -> np.ndarray:
        estimate = self.estimate
        step_gradients = self.compute_step_gradients(gradients)
        if isinstance(estimate.family, DistributionFamily):
            skewness = estimate.family.compute_skewness(estimate.build_response_params())
            loadings = step_gradients @ self.linearization.q
            third_moment = (loadings**3 * np.nan_to_num(skewness, posinf=0, neginf=0)[:, None]).sum(
                -1
            )
            return np.nan_to_num(divide(third_moment, sum_squares(loadings) ** 1.5))
        # Under symmetric noise δ is symmetric, and only the noise sd is skewed.
        if not estimate.is_noise_sd_estimated:
            return np.zeros(gradients.shape[:2])
        df = estimate.df[:, None]
        unit_covariance = self.linearization.compute_meat("classical", np.ones(1))
        symmetric_sd = propagate_errors(step_gradients, unit_covariance)
        skewed_sd = divide(gradients[..., self.layout.noise_index], np.sqrt(2 * df))
        fraction = divide(skewed_sd, np.hypot(symmetric_sd, skewed_sd))
        return np.nan_to_num(fraction**3 * np.sqrt(divide(8, df)))

    @np.errstate(invalid="ignore", over="ignore")
    def _build_error_terms(self, gradients: np.ndarray) -> "_ErrorTerms":
        layout = self.layout
        terms = _ErrorTerms(self.compute_step_gradients(gradients))
        noise_gradients = gradients[..., layout.noise_index]
        if self.estimate.is_noise_sd_estimated and noise_gradients.any():
            terms = terms._replace(
                noise=divide(noise_gradients, np.sqrt(2 * self.estimate.df[:, None, None]))
            )
        if (extra_gradients := gradients[..., layout.extra_nuisance]).any():
            # A dispersion's error is nearly proportional to it, but does not vanish at 0.
            stderr = compute_norm(self.nuisance_influence)
            factors = divide(stderr, self.origin[:, layout.extra_nuisance] + stderr)
            terms = terms._replace(
                extra=extra_gradients * factors[:, None, None], extra_offsets=stderr
            )
        return terms


class _ErrorTerms(NamedTuple):
    """Gradients of some quantities. The axis of draws has length 1 if they are constant."""

    step: Float[np.ndarray, "datasets draws k p"]
    noise: Float[np.ndarray, "datasets draws k"] | None = None
    """The errors that come from the noise sd, per unit of it."""
    extra: Float[np.ndarray, "datasets draws k extra"] | None = None
    """Those from each other nuisance parameter, per unit of its value plus its offset."""
    extra_offsets: Float[np.ndarray, "datasets extra"] | None = None


@run_where_stored
def _propagate_errors(
    terms: _ErrorTerms,
    covariance: Float[np.ndarray, "datasets padded padded draws"],
    states: Float[np.ndarray, "datasets size draws"],
    *,
    layout: StateLayout,
    is_per_unit_sd: bool = False,
) -> Float[np.ndarray, "datasets k draws"]:
    """Combine the errors of δ and of the nuisance parameters, which are independent."""
    xp = get_namespace(states)
    p = layout.coordinate_count
    covariance = covariance[:, :p, :p]
    if terms.step.shape[1] == 1 and covariance.shape[-1] > p:
        # One product serves all the draws.
        products = terms.step[:, 0, :, :, None] * terms.step[:, 0, :, None]
        variances = products.reshape(len(products), -1, p * p) @ covariance.reshape(
            len(covariance), p * p, -1
        )
    else:
        variances = ((terms.step @ xp.moveaxis(covariance, -1, 1)) * terms.step).sum(axis=-1).mT
    errors = xp.sqrt(xp.maximum(variances, 0))
    noise_sd = states[:, None, layout.noise_index]
    if is_per_unit_sd:
        errors = errors * noise_sd
    if terms.noise is not None:
        errors = xp.hypot(errors, terms.noise.mT * noise_sd)
    if terms.extra is not None and terms.extra_offsets is not None:
        values = states[:, layout.extra_nuisance].mT + terms.extra_offsets[:, None]
        errors = xp.hypot(errors, xp.linalg.norm(terms.extra * values[:, :, None], axis=-1).mT)
    return errors
