"""Independent errors in y, with optional weights or known standard deviations."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np

from jaxreg.error_structures.base import ErrorStructure
from jaxreg.numerics.stacks import compress_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class IndependentErrors(ErrorStructure):
    """The structure of a fit with `weights`, with `sigma`, or with neither."""

    def select_rows(self, is_kept: np.ndarray) -> Self:
        return compress_rows(self, is_kept)

    def to_solver_form(self, unit_sd: np.ndarray) -> Self:
        return replace(self, weights=None)
