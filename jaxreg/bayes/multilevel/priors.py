"""The priors of a multilevel model, and the map from its scales to those that users see.

By default the effects of the orthogonalized terms have half-normal sds and an LKJ correlation
matrix. A term whose sd or correlation has a prior of the user's keeps its own coefficient.
"""

__lazy_modules__ = ["jaxreg.bayes.multilevel.lkj", "numpyro"]

from collections.abc import Mapping
from functools import cached_property

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jaxtyping import Bool
from numpyro import distributions

from jaxreg.bayes.multilevel.covariance import build_covariance_root, compute_sds_and_correlations
from jaxreg.bayes.multilevel.lkj import PartialCorrelationPrior
from jaxreg.bayes.multilevel.model import MultilevelModel
from jaxreg.bayes.multilevel.terms import GROUP_CORRELATION, GroupTerms
from jaxreg.bayes.priors import Priors, PriorsArgument
from jaxreg.draws.names import make_distinct
from jaxreg.estimates.draw_blocks import copy_first_dataset

_DEFAULT_CONCENTRATION = 1.0


def find_retained_terms(
    terms: GroupTerms, user_priors: PriorsArgument, parameter_names: tuple[str, ...]
) -> set[int]:
    """Return the indices of the terms to whose sds or correlations `user_priors` refers."""
    indices = range(len(terms.names))
    if not isinstance(user_priors, Mapping):
        return set() if user_priors is None else set(indices)
    if make_distinct(GROUP_CORRELATION, parameter_names) in user_priors:
        return set(indices)
    scale_terms = [*((index,) for index in indices), *terms.pairs]
    return {
        index
        for name, members in zip(terms.scale_names, scale_terms, strict=True)
        if make_distinct(name, parameter_names) in user_priors
        for index in members
    }


class MultilevelPriors(Priors):
    """The last arguments of the priors are the model's sds and partial correlations."""

    model: MultilevelModel

    def __init__(self, model: MultilevelModel, user_priors: PriorsArgument) -> None:
        self._concentration = _DEFAULT_CONCENTRATION
        self._lkj_names: list[str] = []
        self._first_index = -len(model.terms.scale_names)
        super().__init__(model, user_priors)

    @cached_property
    def argument_names(self) -> tuple[str, ...]:
        return (
            *self.names[: self._first_index],
            *(
                make_distinct(f"{name}_working", self.names) if is_transformed else name
                for name, is_transformed in zip(
                    self.names[self._first_index :], self._is_transformed, strict=True
                )
            ),
        )

    def describe_priors(self) -> dict[str, str]:
        texts = super().describe_priors() | dict.fromkeys(
            self._lkj_names, f"LKJ({self._concentration:g})"
        )
        for name in np.array(self.names[self._first_index :])[self._is_orthogonalized]:
            texts[name] += " for the orthogonalized terms"
        return texts

    def map_draws_to_named(
        self, points: np.ndarray, datasets: np.ndarray | slice = np.s_[:]
    ) -> np.ndarray:
        values = np.array(self.map_draws_to_arguments(points, datasets))
        to_effects = self.model.basis.to_effects
        to_effects = to_effects if len(to_effects) == 1 else to_effects[datasets]
        scales = values[:, self._first_index :].mT
        with np.errstate(invalid="ignore", over="ignore"):
            root = to_effects[:, None] @ build_covariance_root(scales)
            np.copyto(scales, compute_sds_and_correlations(root), where=self._is_transformed)
        return values

    def report_sites(self, sites: dict[str, Array]) -> dict[str, Array]:
        names = self.names[self._first_index :]
        root = build_covariance_root(jnp.array([sites[name] for name in names]))
        values = compute_sds_and_correlations(
            copy_first_dataset(self.model.basis.to_effects) @ root
        )
        return sites | {
            names[index]: jnp.asarray(numpyro.deterministic(names[index], values[index]))
            for index in np.flatnonzero(self._is_transformed).tolist()
        }

    def parse_priors(self, user_priors: PriorsArgument) -> Mapping[str, object]:
        """Add the LKJ prior of each correlation that has no other. A flat one is LKJ(1)."""
        terms = self.model.terms
        matrix_name = make_distinct(GROUP_CORRELATION, self.model.estimate.names)
        if isinstance(user_priors, Mapping) and matrix_name in user_priors and terms.pairs:
            user_priors = dict(user_priors)
            self._concentration = _read_concentration(user_priors.pop(matrix_name), terms)
        priors = dict(super().parse_priors(user_priors))
        names = self.names[len(self.names) - len(terms.pairs) :]
        for name, (first, _) in zip(names, terms.pairs, strict=True):
            prior = priors.get(name, "flat")
            if isinstance(prior, str) and prior == "flat":
                self._lkj_names.append(name)
                offset = (len(terms.names) - 2 - first) / 2
                priors[name] = PartialCorrelationPrior(self._concentration + offset)
            elif first > 0:
                raise ValueError(
                    f"`priors` cannot set {name!r} alone, since the other correlations limit its "
                    f"range. Set those with the first term, {terms.names[0]!r}, or give "
                    f'"{matrix_name}" a `numpyro.distributions.LKJ`.'
                )
        return priors

    @cached_property
    def _is_orthogonalized(self) -> Bool[np.ndarray, " m"]:
        """Flags the scales of any term that was subtracted from another."""
        model = self.model
        is_changed = [index not in model.retained_terms for index in range(len(model.terms.names))]
        if all(is_changed):
            is_changed[-1] = False
        pair_flags = [is_changed[i] or is_changed[j] for i, j in model.terms.pairs]
        return np.array(is_changed + pair_flags)

    @cached_property
    def _is_transformed(self) -> Bool[np.ndarray, " m"]:
        """Flags the scales that differ from the named values."""
        terms = self.model.terms
        is_partial = [False] * len(terms.names) + [first > 0 for first, _ in terms.pairs]
        return self._is_orthogonalized | is_partial


def _read_concentration(prior: object, terms: GroupTerms) -> float:
    if isinstance(prior, str) and prior == "flat":
        return 1.0
    term_count = len(terms.names)
    example = f"`numpyro.distributions.LKJ({term_count}, 2.0)`"
    if not isinstance(prior, distributions.LKJ | distributions.LKJCholesky):
        raise TypeError(
            f'The prior for {GROUP_CORRELATION!r} must be "flat" or an LKJ distribution, such as '
            f"{example}; got {type(prior).__name__}."
        )
    concentration = np.asarray(getattr(prior, "base_dist", prior).concentration, float)
    if prior.shape() != (term_count, term_count) or not 0.5 < concentration.item() < np.inf:
        raise ValueError(
            f"The prior for {GROUP_CORRELATION!r} needs a dimension of {term_count} and one "
            f"concentration above 0.5, as in {example}; got the shape {prior.shape()} and the "
            f"concentration {concentration}."
        )
    return concentration.item()
