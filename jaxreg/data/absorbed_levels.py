"""The levels of absorbed effects, and the codes by which a row refers to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxreg.data.columns import Column, factorize_codes, format_truncated_list
from jaxreg.data.formula_parts import AbsorbedTerm
from jaxreg.data.predictors import MISSING_POINTS_REMEDY, check_no_missing
from jaxreg.data.settings import MAX_ABSORBED_LEVELS
from jaxreg.data.variables import match_levels


@dataclass(frozen=True, eq=False)
class AbsorbedLevels:
    """The sorted levels of one absorbed term in the rows of a fit."""

    term: AbsorbedTerm
    labels: pd.Index
    """A `MultiIndex` if the term has several columns."""

    @classmethod
    def from_columns(
        cls, term: AbsorbedTerm, columns: Mapping[str, pd.Categorical]
    ) -> tuple[Self, Int[np.ndarray, " n"]]:
        """Return the levels and each row's code. `columns` have no missing or unused value."""
        first, *others = parts = [columns[name] for name in term.columns]
        if not others:
            return cls(term, first.categories.rename(term.name)), first.codes
        codes = first.codes.astype(np.intp)
        for part in others:
            # Only observed combinations get a code, so their product is never allocated.
            codes, _ = factorize_codes(codes * len(part.categories) + part.codes)
        rows = np.empty(codes.max() + 1, np.intp)
        rows[codes] = np.arange(len(codes))
        labels = pd.MultiIndex(
            [part.categories for part in parts],
            [part.codes[rows] for part in parts],
            names=term.columns,
        )
        return cls(term, labels), codes

    def encode_columns(self, columns: Mapping[str, Column]) -> Int[np.ndarray, " n"]:
        """Return the codes of new rows, or raise `ValueError` if one has an unknown level."""
        labels = self.labels
        all_levels = labels.levels if isinstance(labels, pd.MultiIndex) else [labels]
        remedy = " Its fixed effect is unknown, so leave those rows out."
        parts = []
        for name, levels in zip(self.term.columns, all_levels, strict=True):
            parts.append(match_levels(columns[name], name, levels, remedy))
            check_no_missing(parts[-1].isna(), f"The column {name!r}", MISSING_POINTS_REMEDY)
        if len(parts) == 1:
            return parts[0].codes
        points = pd.MultiIndex.from_arrays(parts)
        codes = labels.get_indexer(points)
        if (codes < 0).any():
            unknown = format_truncated_list(points[codes < 0].unique().tolist())
            raise ValueError(
                f"The term {self.term.name!r} has the level {unknown}, which is not in the fit's "
                f"data.{remedy}"
            )
        return codes


def check_level_count(all_levels: Sequence[AbsorbedLevels]) -> None:
    """Raise `ValueError` if the terms have more than `MAX_ABSORBED_LEVELS` levels in all."""
    counts = {levels.term.name: len(levels.labels) for levels in all_levels}
    if (total := sum(counts.values())) > MAX_ABSORBED_LEVELS:
        largest = max(counts, key=counts.__getitem__)
        raise ValueError(
            f"The absorbed effects have {total:,} levels; the limit is {MAX_ABSORBED_LEVELS:,}. "
            f"The largest term is {largest!r}, with {counts[largest]:,}. Use coarser levels."
        )
