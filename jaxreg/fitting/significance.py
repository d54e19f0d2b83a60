"""The result of a test of a hypothesis."""

__lazy_modules__ = ["pandas"]

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.restrictions import get_term_name
from jaxreg.notes import Note, NoteCode
from jaxreg.numerics.stack_axes import Stacking
from jaxreg.numerics.stacks import to_public_array
from jaxreg.reports import SummaryMixin, build_summary, build_table

_MAX_LABEL_LENGTH = 40


class HypothesisRecord(NamedTuple):
    """A test of each data set. Its fields are keys in a file."""

    title: str
    labels: tuple[str, ...]
    """The restrictions; or one label for all, in a comparison of two models."""
    restriction_count: int
    statistic: Float[np.ndarray, " datasets"]
    """χ² where `denominator_df` is infinite, and otherwise F."""
    denominator_df: Float[np.ndarray, " datasets"]
    p_value: Float[np.ndarray, " datasets"]
    methods: np.ndarray
    columns: dict[str, Float[np.ndarray, " datasets"]]
    """Further columns of the summary."""
    stacked: Stacking
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(SummaryMixin):
    """A test of restrictions on a model. For a stack, each number is an array over data sets.

    A data set that has no test, as when its fit failed, has NaN.
    """

    record: HypothesisRecord
    """:meta private:"""

    @property
    def statistic(self) -> Any:
        """The F statistic, which is t² for one restriction; or χ², if the variance is known."""
        return self._to_public(self.record.statistic)

    @property
    def df(self) -> Any:
        """The degrees of freedom of `statistic`: a pair for F, and one number for χ²."""
        denominator_df = self.record.denominator_df
        if np.isinf(denominator_df).any() and not np.isfinite(denominator_df).any():
            return self.n_restrictions
        return self.n_restrictions, self.df_denominator

    @property
    def n_restrictions(self) -> int:
        """The number of restrictions, which is the first of `df`."""
        return self.record.restriction_count

    @property
    def df_denominator(self) -> Any:
        """The second of `df`. It is infinite where `statistic` is χ²."""
        return self._to_public(self.record.denominator_df)

    @property
    def p_value(self) -> Any:
        """The probability, under the hypothesis, of a statistic at least this large."""
        return self._to_public(self.record.p_value)

    @property
    def method(self) -> Any:
        """The kind of covariance, or the bootstrap scheme, behind `p_value`."""
        return self._to_public(self.record.methods)

    def summary(self) -> "pd.DataFrame":
        """Return the test as a row. With one restriction, `estimate` is its left side."""
        record = self.record
        columns = {name: record.columns[name] for name in record.columns if "p_value" not in name}
        is_chi2 = np.isinf(record.denominator_df)
        columns["statistic"] = record.statistic
        columns["df"] = np.array([record.restriction_count])
        if not is_chi2.all():
            columns["df_denominator"] = record.denominator_df
        columns = columns | {"p_value": record.p_value} | record.columns
        label = _join_labels(record.labels)
        stacks = {name: values[:, None] for name, values in columns.items()}
        table = build_table(stacks, [label], "hypothesis", record.stacked)
        return build_summary(table, record.title, {}, record.notes)

    def _to_public(self, stack: np.ndarray) -> Any:
        record = self.record
        return to_public_array(np.broadcast_to(stack, record.p_value.shape), record.stacked)


def _join_labels(labels: tuple[str, ...]) -> str:
    """List the restrictions `labels`. In a long list, the levels of a term that are 0 are one."""
    if len(", ".join(labels)) <= _MAX_LABEL_LENGTH:
        return format_truncated_list(labels)
    terms = [get_term_name(label.removesuffix(" = 0")) for label in labels]
    counts = Counter(term for term in terms if " " not in term)
    texts = (
        f"{term} = 0 ({counts[term]} levels)" if counts[term] > 1 else label
        for label, term in zip(labels, terms, strict=True)
    )
    return format_truncated_list(list(dict.fromkeys(texts)))


def convert_to_reported(statistic: np.ndarray, count: int, df: np.ndarray) -> np.ndarray:
    """Return an F `statistic` of `count` restrictions, as χ² where `df` is infinite."""
    return np.where(np.isinf(df), count * statistic, statistic)


def describe_distribution(df: np.ndarray) -> str:
    """Name the distribution of statistics whose denominators have `df`."""
    names = ["F"] if np.isfinite(df).any() else []
    return " or ".join([*names, "chi-square"] if np.isinf(df).any() or not names else names)


def get_untested_notes(p_value: np.ndarray) -> list[Note]:
    """Return a note if any data set of a stack has no test."""
    count = np.count_nonzero(np.isnan(p_value))
    return [Note(NoteCode.UNTESTED_DATASETS, {"count": count})] if count else []
