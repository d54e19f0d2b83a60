"""The diagnostic thresholds that chains must meet for their draws to be returned."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

# On a standard normal, fixed-length HMC accepts about 88%, and each ESS exceeds 40% of the draws.
_MIN_HMC_ACCEPTANCE = 0.7
_MIN_HMC_RELATIVE_ESS = 0.12


class ConvergenceCriteria(NamedTuple):
    """Thresholds on R-hat, on the effective sample size and on the fraction of divergent draws."""

    max_r_hat: float
    min_ess: float
    max_divergent_fraction: float

    @classmethod
    def from_settings(
        cls, chain_count: int, draw_count: int, *, is_last_attempt: bool, has_jumps: bool
    ) -> Self:
        """Return the criteria for one attempt, which are looser if `draw_count` is below 1,000.

        Only the last attempt may have divergences. Trajectories diverge at a zero of the density
        for any step size. That indicates a region that they cannot enter, so more are allowed if
        the sampler `has_jumps`, which use no gradient and can enter it.
        """
        max_divergent_fraction = 0.0
        if is_last_attempt:
            max_divergent_fraction = 0.02 if has_jumps else 0.005
        return cls(
            max_r_hat=1 + max(0.01, 10 / draw_count),
            min_ess=min(100, draw_count / 10) * chain_count,
            max_divergent_fraction=max_divergent_fraction,
        )

    def find_violations(
        self, diagnostics: Float[np.ndarray, "datasets named 3"], divergent_fractions: np.ndarray
    ) -> Bool[np.ndarray, "datasets 3"]:
        """Return whether each data set violates each of the three criteria."""
        # A parameter that the model holds fixed has NaN diagnostics, so the others decide.
        r_hat = np.fmax.reduce(diagnostics[..., 0], -1)
        ess = np.fmin.reduce(diagnostics[..., 1:], (1, 2))
        is_met = (
            r_hat <= self.max_r_hat,
            ess >= self.min_ess,
            divergent_fractions <= self.max_divergent_fraction,
        )
        return ~np.stack(is_met, axis=-1)

    def describe_violations(
        self,
        diagnostics: Float[np.ndarray, "named 3"],
        divergent_fraction: float,
        names: tuple[str, ...],
    ) -> str:
        """Return the criteria that one data set violates, with its values, as text."""
        ess = diagnostics[:, 1:].min(axis=1)
        index = np.nan_to_num(ess, nan=np.inf).argmin()
        texts = (
            f"R-hat reaches {np.fmax.reduce(diagnostics[:, 0]):.3f} (limit {self.max_r_hat:.3g})",
            f"the ESS of {names[index]!r} is {ess[index]:.0f} (limit {self.min_ess:.0f})",
            f"{divergent_fraction:.1%} of the draws diverged "
            f"(limit {self.max_divergent_fraction:.1%})",
        )
        is_violated = self.find_violations(diagnostics[None], np.array([divergent_fraction]))[0]
        return "; ".join(np.array(texts)[is_violated])


def find_inefficient_chains(
    relative_ess: Float[np.ndarray, "datasets named kinds"], acceptance_rates: np.ndarray
) -> Bool[np.ndarray, " datasets"]:
    """Return where fixed-length HMC did too poorly for a target that is nearly standard normal.

    `relative_ess` holds effective sample sizes divided by the number of draws.
    """
    min_relative_ess = np.fmin.reduce(relative_ess, (1, 2))
    return ~(
        (min_relative_ess >= _MIN_HMC_RELATIVE_ESS) & (acceptance_rates >= _MIN_HMC_ACCEPTANCE)
    )
