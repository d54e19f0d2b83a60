"""The functions by which results derive the values that a model names beside its parameters."""

from collections.abc import Sequence
from functools import partial

from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.implied_values import DerivingFunction, ExtendedFunction
from jaxreg.estimates.record import EstimateRecord, NeedsFitError


def list_implied_names(record: EstimateRecord) -> tuple[str, ...]:
    """Return the names of the model's tied parameters, and of the measures of its peaks."""
    implied = record.implied_values
    return () if implied is None else implied.names


def make_implied_function(record: EstimateRecord, names: Sequence[str]) -> DerivingFunction:
    """Return the function of the parameters that gives some of `list_implied_names`."""
    assert record.implied_values is not None
    return partial(record.implied_values.compute_values, names)


def make_peak_function(record: EstimateRecord) -> DerivingFunction:
    """Return the function of the parameters that gives each peak's area and full width."""
    if not isinstance(record, Estimate):
        raise NeedsFitError
    if record.implied_values is None or not record.implied_values.peak_names:
        raise TypeError(
            f"`peaks` needs a model with a peak from `jaxreg.curves`; got {record.model!r}. For a "
            "function of your own, write the area for `derive`."
        )
    return make_implied_function(record, record.implied_values.peak_names)


def extend_function(record: EstimateRecord, fn: DerivingFunction) -> DerivingFunction:
    """Return `fn`, able to read `list_implied_names` from its dict."""
    return fn if record.implied_values is None else ExtendedFunction(fn, record.implied_values)
