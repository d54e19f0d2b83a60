"""The results of each replication: a few numbers for each method and parameter."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxreg.status import Status
from jaxreg.storage.values import Record

RAISED = -1
"""The status of a replication on whose data a method raised an error."""
NOT_RUN = -2
"""The status of a replication that has yet to be run. No table shows it."""
TEST = "test"
"""The key, and the category, of a p-value that a method returns alone. Tables name its row so."""
P_VALUE = "p_value"
"""The category of a p-value that a method returns under a parameter's name."""
NO_TRUTH = {TEST: 0.0}
"""The `truth` of a study of tests that was given none. It names the one row of each method."""
FIELDS = ("estimate", "stderr", "lower", "upper")
BYTES_PER_ROW = 8 * len(FIELDS) + 3
# The field that each array of a file holds, by the array's key.
_ARRAY_FIELDS = {
    "values": "values",
    "status": "status",
    "codes": "codes",
    "offered": "has_parameter",
    "truths": "truths",
    "ranks": "ranks",
}


class Estimates(NamedTuple):
    """One method's estimates of one parameter in some data sets."""

    values: Float[np.ndarray, "datasets 4"]
    """The `FIELDS`."""
    status: int | np.ndarray = Status.SUCCESS
    scheme: str = ""
    interval: str | np.ndarray = ""
    """The name of the interval method, for all or for each data set; empty with no interval.

    If it is `TEST` or `P_VALUE`, the first of `values` is a p-value.
    """
    draws: Float[np.ndarray, "datasets draws"] | None = None
    """A posterior's, among which a simulated truth is ranked."""

    @classmethod
    def from_p_values(cls, p_values: ArrayLike, category: str, scheme: str = "") -> Self:
        """Describe a test of each data set."""
        values = np.full((np.size(p_values), len(FIELDS)), np.nan)
        values[:, 0] = np.ravel(p_values)
        return cls(values, scheme=scheme, interval=category)


def is_single_test(estimates: Mapping[str, Estimates]) -> bool:
    """Return whether `estimates` hold a p-value that belongs to no parameter."""
    return TEST in estimates and np.array_equal(estimates[TEST].interval, TEST)


@dataclass(eq=False)
class Records:
    """The results of some replications of one scenario. A failed one has NaN values."""

    labels: tuple[str, ...]
    truth: dict[str, float]
    values: Float[np.ndarray, "methods parameters replications 4"]
    status: Int[np.ndarray, "methods parameters replications"]
    codes: Int[np.ndarray, "methods parameters replications 2"]
    """The indices in `categories` of the scheme and of the interval method."""
    has_parameter: Bool[np.ndarray, "methods parameters"]
    """Which parameters each method has estimated, or tried to."""
    categories: list[str]
    errors: dict[str, tuple[int, str]]
    """For each method that raised an error, the first replication where it did, and the text."""
    truths: Float[np.ndarray, "parameters replications"] | None = None
    """If the simulator returns its own truth, these replace the values of `truth`."""
    ranks: Float[np.ndarray, "methods parameters replications"] | None = None
    """The share of a posterior's draws below each of `truths`; NaN for other methods."""

    @classmethod
    def allocate(
        cls,
        labels: Sequence[str],
        truth: dict[str, float],
        count: int,
        initial_status: int = Status.NOT_FINITE,
    ) -> Self:
        """Allocate `count` replications, with NaN values and `initial_status`."""
        shape = len(labels), len(truth), count
        values = np.full((*shape, len(FIELDS)), np.nan)
        codes = np.zeros((*shape, 2), np.uint8)
        status = np.full(shape, initial_status, np.int8)
        return cls(tuple(labels), truth, values, status, codes, np.zeros(shape[:2], bool), [""], {})

    @property
    def replication_count(self) -> int:
        """The number of replications, including any that have not been run."""
        return self.status.shape[2]

    @property
    def is_missing(self) -> Bool[np.ndarray, "methods replications"]:
        """Which replications each method has yet to run."""
        return self.status[:, 0] == NOT_RUN

    def select_replications(
        self, indices: Sequence[int], names: Collection[str] | None = None
    ) -> Self:
        """Return some replications, with the parameters in the order of `names` if given."""
        truth = {name: self.truth[name] for name in names or self.truth}
        parameters = [list(self.truth).index(name) for name in truth]
        selection = np.ix_(range(len(self.labels)), parameters, indices)
        arrays = (self.values[selection], self.status[selection], self.codes[selection])
        has_parameter = self.has_parameter[:, parameters]
        return type(self)(self.labels, truth, *arrays, has_parameter, list(self.categories), {})

    def mark_parameters(self, label: str, names: Sequence[str]) -> None:
        """Record that the method `label` has the parameters `names`."""
        self.has_parameter[self.labels.index(label)] |= [name in names for name in self.truth]

    def set_estimates(
        self, label: str, indices: np.ndarray, estimates: Mapping[str, Estimates]
    ) -> None:
        """Write the `estimates` of the method `label`. Rows beyond ``len(indices)`` are padding."""
        method = self.labels.index(label)
        count = len(indices)
        if is_single_test(estimates):
            # It has no parameter of its own, and takes one that no order of `truth` changes.
            estimates = {min(self.truth): estimates[TEST]}
        self.mark_parameters(label, list(estimates))
        for parameter, name in enumerate(self.truth):
            if name not in estimates:
                continue
            values, status, scheme, interval, draws = estimates[name]
            status, interval = (
                np.broadcast_to(value, len(values))[:count] for value in (status, interval)
            )
            values = values[:count]
            index = (method, parameter, indices)
            lacks_limits = np.isnan(values[:, 2:]).any(-1) & ~np.isin(interval, ("", TEST, P_VALUE))
            is_invalid = ~np.isfinite(values[:, 0]) | lacks_limits
            status = np.where((status == 0) & is_invalid, Status.NOT_FINITE, status)
            self.status[index] = status
            self.values[index] = np.where(status[:, None] == 0, values, np.nan)
            if draws is not None and self.truths is not None:
                if self.ranks is None:
                    self.ranks = np.full(self.status.shape, np.nan)
                ranks = np.mean(draws[:count] < self.truths[parameter, indices, None], axis=-1)
                self.ranks[index] = np.where(status == 0, ranks, np.nan)
            names, codes = np.unique(interval, return_inverse=True)
            self.codes[*index, 0] = self._encode_categories([scheme])
            self.codes[*index, 1] = self._encode_categories(names.tolist())[codes]

    def set_status(self, label: str, indices: np.ndarray, status: int | np.ndarray) -> None:
        """Set the failure `status` of the method `label` on the replications at `indices`."""
        self.status[self.labels.index(label)][:, indices] = status

    def record_error(self, label: str, replication: int, text: str) -> None:
        """Record the `text` of a method's error, unless an earlier replication had one."""
        self.errors[label] = min(self.errors.get(label, (replication, text)), (replication, text))

    def copy_block(self, start: int, block: "Records") -> None:
        """Copy the methods and replications in common, from a `block` that begins at `start`."""
        count = min(block.replication_count, self.replication_count - start)
        labels = [label for label in block.labels if label in self.labels]
        if count <= 0 or not labels:
            return
        source_methods = [block.labels.index(label) for label in labels]
        parameters = [list(block.truth).index(name) for name in self.truth]
        source = np.ix_(source_methods, parameters)
        methods = [self.labels.index(label) for label in labels]
        target = (methods, slice(None), slice(start, start + count))
        self.values[target] = block.values[source][:, :, :count]
        self.status[target] = block.status[source][:, :, :count]
        self.codes[target] = self._encode_categories(block.categories)[
            block.codes[source][:, :, :count]
        ]
        if block.truths is not None:
            if self.truths is None:
                self.truths = np.full(self.status.shape[1:], np.nan)
            self.truths[target[1:]] = block.truths[parameters, :count]
        if block.ranks is not None:
            if self.ranks is None:
                self.ranks = np.full(self.status.shape, np.nan)
            self.ranks[target] = block.ranks[source][:, :, :count]
        self.has_parameter[methods] |= block.has_parameter[source]
        for label, (replication, text) in block.errors.items():
            if label in labels and replication < start + count:
                self.record_error(label, replication, text)

    @property
    def scored_indices(self) -> list[tuple[int, int]]:
        """The indices of each method and parameter that has rows."""
        # A method that failed before it reported any parameter names has failed for all of them.
        has_rows = self.has_parameter | ~self.has_parameter.any(axis=1, keepdims=True)
        return [(method, parameter) for method, parameter in np.argwhere(has_rows).tolist()]

    def has_category(self, method: int, parameter: int, category: str) -> bool:
        """Return whether any replication has this `category` as its interval method."""
        if category not in self.categories:
            return False
        return self.categories.index(category) in self.codes[method, parameter, :, 1]

    def serialize(self) -> tuple[Record, dict[str, np.ndarray]]:
        """Return a JSON-compatible header, and the arrays."""
        header = {
            "labels": self.labels,
            "truth": self.truth,
            "words": self.categories,
            "errors": self.errors,
        }
        arrays = {key: getattr(self, field) for key, field in _ARRAY_FIELDS.items()}
        return header, {key: array for key, array in arrays.items() if array is not None}

    @classmethod
    def deserialize(cls, header: Record, arrays: Mapping[str, np.ndarray]) -> Self:
        """Return the records that `serialize` converted to `header` and `arrays`."""
        return cls(
            labels=tuple(header["labels"]),
            truth=header["truth"],
            categories=header["words"],
            errors={
                label: (replication, text)
                for label, (replication, text) in header["errors"].items()
            },
            **{field: arrays[key] for key, field in _ARRAY_FIELDS.items() if key in arrays},
        )

    def _encode_categories(self, names: Sequence[str]) -> np.ndarray:
        """Return the index of each of `names` in `categories`, appending those that are new."""
        self.categories += [name for name in dict.fromkeys(names) if name not in self.categories]
        return np.array([self.categories.index(name) for name in names], np.uint8)
