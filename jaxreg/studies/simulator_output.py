"""Checking what a simulator returns, and converting it to the arguments of `fit`."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.data.arguments import Arguments
from jaxreg.data.columns import convert_to_float64, format_truncated_list
from jaxreg.data.settings import check_size
from jaxreg.studies.datasets import TRUTH, DatasetSize, FitArguments, iterate_leaves
from jaxreg.studies.scenarios import Scenario, format_location

_ARGUMENT_NAMES = ("x", "y", "data", *(name for name in Arguments._fields if name != "stacked"))


def read_output(output: object) -> FitArguments:
    """Return a simulator's `output` as the arguments of `fit`."""
    if isinstance(output, tuple | list) and len(output) == 2:
        x, y = output
        output = {"x": x, "y": y}
        # The usual output needs no checks, which would take as long as a small simulation.
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
            return output
    if isinstance(output, tuple) and len(output) == 3 and isinstance(output[2], Mapping):
        output = dict(zip(("x", "y", TRUTH), output, strict=True))
    if not isinstance(output, Mapping):
        kind = "an array" if isinstance(output, jax.Array) else type(output).__name__
        length = f" of {len(output)}" if isinstance(output, tuple | list) else ""
        raise TypeError(
            "`simulate` must return `(x, y)`, or a dict of the arguments of `fit`; got "
            f"{kind}{length}."
        )
    arguments = {name: value for name, value in output.items() if value is not None}
    truth = {TRUTH: _read_truth(arguments.pop(TRUTH))} if TRUTH in arguments else {}
    if unknown_names := [repr(name) for name in arguments if name not in _ARGUMENT_NAMES]:
        raise ValueError(
            f"`simulate` returned {format_truncated_list(unknown_names)}, but the arguments of "
            f"`fit` are {', '.join(_ARGUMENT_NAMES)}. Put other columns in a dict named 'data'."
        )
    if "data" not in arguments and not ("x" in arguments and "y" in arguments):
        raise ValueError("`simulate` must return both 'x' and 'y', or 'data' for a formula.")
    if arguments.get("missing") == "raise":
        del arguments["missing"]
    # One or two strings in `groups` are column names, not labels.
    groups = arguments.get("groups")
    has_group_labels = not (isinstance(groups, list | tuple) and len(groups) <= 2)
    return {
        name: _convert_value(value, name == "by" or (name == "groups" and has_group_labels))
        for name, value in arguments.items()
    } | truth


def _read_truth(truth: object) -> dict[str, np.ndarray | jax.Array]:
    """Return the true values that a simulator returned, as scalar arrays."""
    is_named = isinstance(truth, Mapping) and truth and all(isinstance(name, str) for name in truth)
    if is_named and all(np.ndim(value) == 0 for value in truth.values()):
        return {
            name: value.astype(float)
            if isinstance(value, jax.Array)
            else convert_to_float64(value, "The 'truth' of `simulate`")
            for name, value in truth.items()
        }
    raise TypeError(
        f"The 'truth' of `simulate` must be a dict from names to single numbers; got {truth!r}."
    )


def measure_output(arguments: FitArguments, scenario: Scenario) -> DatasetSize:
    """Check that `arguments`, or placeholders with their shapes, are one data set, and size it."""
    shapes = {path: getattr(leaf, "shape", ()) for path, leaf in iterate_leaves(arguments)}
    row_count = max(shape[0] for shape in [(1,), *shapes.values()] if shape)
    if "data" not in arguments:
        x_lengths = {shape[:1] for path, shape in shapes.items() if path[0] == "x"}
        y_shape = shapes.get(("y",))
        if not y_shape or x_lengths != {y_shape[:1]} or y_shape[1:] not in ((), (1,)):
            actual = [f"{path[-1]} {shapes[path]}" for path in shapes if path[0] in ("x", "y")]
            raise ValueError(
                "`simulate` must return one data set: `x` of shape (n,) or (n, d), and `y` of "
                f"shape (n,); got {', '.join(actual)}{format_location(scenario)}."
            )
    sizes = {path: math.prod(shape) for path, shape in shapes.items()}
    check_size(sum(sizes.values()), "One simulated data set", "Simulate fewer rows.")
    predictor_size = sum(size for path, size in sizes.items() if path[0] in ("x", "data"))
    return DatasetSize(
        row_count,
        predictor_size // max(row_count, 1),
        max(1, sum(sizes.values())),
        tuple(arguments.get(TRUTH, ())),
    )


def _convert_value(value: object, allow_text: bool) -> object:
    """Convert numbers and lists to arrays. Column names and tables stay as they are."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Mapping):
        return {name: _convert_value(column, True) for name, column in value.items()}
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    if isinstance(value, int | float | list | tuple | range | np.generic):
        array = np.asarray(value)
        return array if allow_text or array.dtype.kind != "U" else value
    return value
