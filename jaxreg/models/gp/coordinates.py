"""Unbounded coordinates for the hyperparameters, in NumPy or in a compiled function."""

from typing import NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxreg.numerics.stacks import get_namespace


class UnboundedCoordinates[A: (np.ndarray, Array)](NamedTuple):
    """A coordinate t for each entry of θ, with every limit at a finite t.

    An sd, or a reciprocal length, is ``q = hypot(q_min, c sinh(T sin(t / T)))``, where c is
    `linear_scale` and T is `max_argument`. Well above c, t is about log q. On a log scale a
    vanishing term or an irrelevant input is a plateau that takes many steps; here it is an
    ordinary minimum at t = 0, and each bound is an ordinary minimum too.

    Which entries are free is a mask, so that fixing one needs no compilation.
    """

    is_free: Bool[A, "*batch theta"]
    is_reciprocal: Bool[A, "*batch theta"]
    offset: Float[A, "*batch theta"]
    """What to add to q or its reciprocal; or the value of a fixed entry."""
    linear_scale: Float[A, "*batch theta"]
    relative_min: Float[A, "*batch theta"]
    """The ratio of q_min to c."""
    max_argument: Float[A, "*batch theta"]
    max_step: Float[A, "*batch theta"]
    """The largest change in t that one step may make."""
    base_information: Float[A, "*batch theta"]
    information_per_df: Float[A, "*batch theta"]
    max_df: Float[A, " *batch"]

    @classmethod
    def from_fixed_theta(cls, theta: np.ndarray) -> Self:
        """Return the coordinates in which no entry of the stack `theta` is free."""
        ones = np.ones((1, theta.shape[1]))
        no_entries = np.zeros(ones.shape, bool)
        return cls(no_entries, no_entries, theta, ones, ones, ones, ones, ones, ones, np.ones(1))

    def compute_theta(self, t: A) -> tuple[A, A]:
        """Return θ at `t`, and the derivative of each free entry of θ in its entry of `t`."""
        xp = get_namespace(t)
        phase = t / self.max_argument
        exponential = xp.exp(self.max_argument * xp.sin(phase))
        sinh = (exponential - 1 / exponential) / 2
        squared_ratio = self.relative_min**2 + sinh**2
        q = self.linear_scale * xp.sqrt(squared_ratio)
        log_derivatives = sinh / squared_ratio * (exponential - sinh) * xp.cos(phase)
        values = xp.where(self.is_free, xp.where(self.is_reciprocal, 1 / q, q), 0)
        return self.offset + values, xp.where(self.is_reciprocal, -values, values) * log_derivatives

    def convert_gradient(self, gradient: A, derivatives: A) -> A:
        """Turn a `gradient` in θ into one in t, given the `derivatives` from `compute_theta`."""
        return get_namespace(gradient).where(self.is_free, gradient * derivatives, 0)

    def estimate_stderr(self, df: A) -> A:
        """Return approximate standard errors of t, for a curve with `df` degrees of freedom."""
        xp = get_namespace(df)
        df = xp.where(df > 1, xp.minimum(df, self.max_df), 1)
        return 1 / xp.sqrt(self.base_information + self.information_per_df * df[..., None])
