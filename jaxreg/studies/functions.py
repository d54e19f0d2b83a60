"""A user's own method: a Python function of one data set."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxreg.bayes.result import Posterior
from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.result import Fit
from jaxreg.hypothesis.result import BootstrapTest
from jaxreg.studies.datasets import FitArguments
from jaxreg.studies.estimates import (
    EstimatesByName,
    extract_bootstrap_estimates,
    extract_derived_estimates,
    extract_fit_estimates,
    extract_posterior_estimates,
)
from jaxreg.studies.records import FIELDS, P_VALUE, TEST, Estimates
from jaxreg.studies.scenarios import Scenario

_P_VALUE_ATTRIBUTES = ("p_value", "pvalue")
_RETURN_TYPE_MESSAGE = (
    "A method's function must return a `Fit`, `Derived`, `Bootstrap` or `Posterior`; a test or a "
    "p-value; or a dict from each parameter's name to its estimate, to `(estimate, lower, upper)`, "
    f"to a test, to a dict with only p_value, or to one with some of {', '.join(FIELDS)}"
)


class FunctionMethod:
    """A user's function, whose arguments are bound by name."""

    # As for a `Method`. A function is never stacked, and is verified to the strictest tolerance.
    has_iterative_refits = False
    has_full_precision = True

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self._parameters = list(inspect.signature(function).parameters.values())

    def __reduce__(self) -> tuple[object, ...]:
        return FunctionMethod, (self.function,)

    def call_on_dataset(
        self, data: FitArguments, seed: int, level: float, scenario: Scenario
    ) -> object:
        """Call the function on the data set `data`, with float64 enabled."""
        available = {"data": data, "seed": seed, "level": level, "scenario": dict(scenario)} | data
        keyword_arguments: dict[str, object] = {}
        positional_arguments = []
        unused_data = dict(data)
        # Under other names, the first two arguments are x and y, and a single one is the data set.
        second_required = [p.name for p in self._parameters[1:2] if p.default is p.empty]
        fallback_names = (
            ["x", "y"]
            if second_required and second_required[0] not in available.keys() - {"y"}
            else ["data"]
        )
        for position, parameter in enumerate(self._parameters):
            name = parameter.name
            is_required = parameter.default is parameter.empty
            if parameter.kind == parameter.VAR_KEYWORD:
                keyword_arguments |= unused_data
                continue
            if parameter.kind == parameter.VAR_POSITIONAL:
                continue
            is_positional = parameter.kind != parameter.KEYWORD_ONLY
            if (
                name not in available
                and is_required
                and is_positional
                and position < len(fallback_names)
            ):
                name = fallback_names[position]
            if name not in available and is_required:
                raise TypeError(
                    f"A method's function asks for {parameter.name!r}, but it can be given only "
                    f"{', '.join(available)}."
                )
            unused_data.pop(name, None)
            if is_positional:
                positional_arguments.append(available.get(name, parameter.default))
            elif name in available:
                keyword_arguments[name] = available[name]
        with jax.enable_x64(True):
            return self.function(*positional_arguments, **keyword_arguments)


def read_result(result: object, level: float, requested_names: Collection[str]) -> EstimatesByName:
    """Return the estimates in `result`, which a user's function returned."""
    if isinstance(result, Fit):
        return extract_fit_estimates(result, level, requested_names)
    if isinstance(result, Derived):
        return extract_derived_estimates(result, level)
    if isinstance(result, Bootstrap):
        return extract_bootstrap_estimates(result, level, requested_names)
    if isinstance(result, Posterior):
        return extract_posterior_estimates(result, level)
    if _is_single_test(result):
        return {TEST: _read_test(result, TEST)}
    if not isinstance(result, Mapping):
        raise TypeError(f"{_RETURN_TYPE_MESSAGE}; got {result!r}.")
    return {
        name: _read_entry(name, entry) for name, entry in result.items() if name in requested_names
    }


def get_result_names(result: object) -> Collection[object]:
    """Return every parameter name in a `result` that `read_result` has accepted."""
    if isinstance(result, Fit | Derived | Bootstrap | Posterior):
        return result.names
    if _is_single_test(result):
        return ()
    assert isinstance(result, Mapping)
    return result.keys()


def _is_test(value: object) -> bool:
    """Return whether `value` is a test of jaxreg, SciPy or statsmodels, or a dict of one."""
    if isinstance(value, Mapping):
        return set(value) == {P_VALUE}
    return any(hasattr(value, name) for name in _P_VALUE_ATTRIBUTES)


def _is_single_test(result: object) -> bool:
    return _is_test(result) or isinstance(result, float | np.floating | np.ndarray | jax.Array)


def _read_test(test: Any, category: str) -> Estimates:
    """Validate and convert a p-value, or a `test` that has one. NaN is a failure."""
    values = (getattr(test, name) for name in _P_VALUE_ATTRIBUTES if hasattr(test, name))
    p_value = np.asarray(test[P_VALUE] if isinstance(test, Mapping) else next(values, test))
    if p_value.size != 1 or p_value.dtype.kind not in "iuf" or p_value < 0 or p_value > 1:
        raise TypeError(
            f"{_RETURN_TYPE_MESSAGE}. A p-value is one number from 0 to 1; got {p_value!r}."
        )
    scheme = test.scheme if isinstance(test, BootstrapTest) else ""
    return Estimates.from_p_values(p_value, category, str(np.ravel(scheme)[0]))


def _read_entry(name: str, entry: Any) -> Estimates:
    """Validate and convert the `entry` for the parameter `name`."""
    if _is_test(entry):
        return _read_test(entry, P_VALUE)
    raw_entry = entry
    if isinstance(entry, tuple | list) or np.ndim(entry) == 1:
        keys = ("estimate", "lower", "upper")
        entry = dict(zip(keys, entry, strict=True)) if len(entry) == len(keys) else {}
    elif not isinstance(entry, Mapping):
        entry = {"estimate": entry}
    is_numeric = all(
        np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf" for value in entry.values()
    )
    has_paired_limits = ("lower" in entry) == ("upper" in entry)
    if not (is_numeric and has_paired_limits and {"estimate"} <= set(entry) <= set(FIELDS)):
        raise TypeError(f"{_RETURN_TYPE_MESSAGE}; for {name!r} it gave {raw_entry!r}.")
    values = np.array([[entry.get(field, np.nan) for field in FIELDS]], float)
    if values[0, 2] > values[0, 3]:
        raise TypeError(
            f"{_RETURN_TYPE_MESSAGE}; for {name!r} the lower limit is above the upper: "
            f"{raw_entry!r}."
        )
    return Estimates(values, interval="custom" if "lower" in entry else "")
