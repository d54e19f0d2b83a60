"""Checks that a fit is the one from which a saved result was computed."""

import numpy as np

from jaxreg.data.columns import format_truncated_list
from jaxreg.error_structures.errors_in_x import ErrorsInX
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.uncertainty import get_plain_kind
from jaxreg.numerics.stacks import compute_norm
from jaxreg.storage.models import describe_model, has_same_settings
from jaxreg.storage.values import Record

# The allowed difference between two machines' estimates, in standard errors.
_STDERR_TOLERANCE = 1e-3


def compute_checksums(estimate: Estimate) -> Record:
    """Return a weighted sum over the rows, and the norm, of each array of `estimate`.

    A hash would reject the same fit on a machine that rounds differently.
    """
    data = estimate.data
    residuals = estimate.residuals
    arrays = {
        "x": data.x.values,
        "weights": data.weights,
        "sizes": data.sizes,
        "sigma_x": data.errors.x_sd if isinstance(data.errors, ErrorsInX) else None,
        "groups": None if data.second_groups is None else data.second_groups[None],
        "residuals": residuals,
    }
    if data.unit_sigma is not None:
        arrays["sigma"] = data.unit_sigma[:, None] * np.ones((1, data.y.shape[1]))
    return {name: compute_checksum(values) for name, values in arrays.items() if values is not None}


def compute_checksum(values: np.ndarray) -> np.ndarray:
    """Return a weighted sum of the finite `values` along their last axis, and their norm."""
    values = np.where(np.isfinite(values), values, 0)
    probe = np.cos(np.arange(1.0, values.shape[-1] + 1) ** 2)
    return np.stack([values @ probe, compute_norm(values)])


def matches_checksum(actual: np.ndarray, saved: np.ndarray) -> bool:
    """Return whether two results of `compute_checksum` agree to rounding."""
    return _is_close(actual[0], saved[0], 1e-10 * saved[1])


@np.errstate(all="ignore")
def describe_difference(record: Record, estimate: Estimate) -> str | None:
    """Describe the first difference between `estimate` and the saved `record`, or return None."""
    data = estimate.data
    names = list(estimate.names)
    if record["stacked"] != data.stacked or record["y"].shape != data.y.shape:
        shape = record["y"].shape if record["stacked"] else record["y"].shape[1:]
        return f"its `y` has shape {estimate.to_public(data.y).shape}, not {shape}"
    if not _is_close(data.y, record["y"], 0):
        return "its `y` differs"
    if not has_same_settings(record["model"], describe_model(estimate.model)):
        return (
            f"its model is {estimate.model!r}, with other settings than {record['model']['text']}"
        )
    if names != record["names"]:
        return (
            f"its parameters are {format_truncated_list(names, 8)}, "
            f"not {format_truncated_list(record['names'], 8)}"
        )
    if not np.array_equal(np.asarray(data.groups), np.asarray(record["groups"])):
        return "its `groups` differ"
    actual = compute_checksums(estimate)
    saved = record["checks"]
    for name in sorted((actual.keys() | saved.keys()) - {"residuals"}):
        is_in_both = name in actual and name in saved
        if not (is_in_both and matches_checksum(actual[name], saved[name])):
            return f"it has other values of `{name.replace('sizes', 'trials` or `exposure')}`"
    # The default kind may differ between two fits of the same data, or between two releases.
    kind = get_plain_kind(data.groups)
    stderr = record["errors"][kind]["stderr"] if "errors" in record else record["stderr"]
    total, size = saved["residuals"]
    # A parameter with no standard error is not identified, so any value matches.
    tolerance = np.nan_to_num(_STDERR_TOLERANCE * stderr, nan=np.inf)
    roundoff = 1e-9 * compute_norm(np.nan_to_num(data.y))
    if not (
        _is_close(estimate.params, record["params"], tolerance)
        and _is_close(
            actual["residuals"][0],
            total,
            _STDERR_TOLERANCE * size / np.sqrt(data.y.shape[1]) + roundoff,
        )
    ):
        return "its estimates or its curve differ"
    if not _is_close(
        estimate.uncertainty.compute_stderr(kind),
        stderr,
        10 * tolerance + 1e-9 * np.abs(record["params"]),
    ):
        return "its standard errors differ"
    return None


def _is_close(actual: np.ndarray, saved: np.ndarray, tolerance: np.ndarray | float) -> bool:
    if not all(a == b or 1 in (a, b) for a, b in zip(actual.shape, saved.shape, strict=True)):
        return False
    is_within_tolerance = np.abs(actual - saved) <= tolerance + 1e-12 * np.abs(saved)
    return bool(
        (is_within_tolerance | (actual == saved) | (np.isnan(actual) & np.isnan(saved))).all()
    )
