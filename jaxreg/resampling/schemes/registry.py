"""Schemes by name, and the checks of one against a fit and its options."""

from jaxreg.data.settings import check_choice
from jaxreg.estimates.estimate import Estimate
from jaxreg.resampling.options import SchemeOptions
from jaxreg.resampling.schemes.base import Scheme
from jaxreg.solvers.sandwich import FULL_LEVERAGE

_schemes: dict[str, Scheme] = {}


def register_scheme(scheme: Scheme) -> None:
    """Make `scheme` available as ``scheme=scheme.name`` in this process."""
    if not isinstance(scheme, Scheme):
        raise TypeError(f"`scheme` must be an instance of a `Scheme` subclass; got {scheme!r}.")
    # A class may replace its own earlier definition, as when a notebook's cell runs again.
    previous = _schemes.get(scheme.name, scheme)
    if scheme.name == "auto" or _get_class_path(previous) != _get_class_path(scheme):
        raise ValueError(f"The scheme name {scheme.name!r} is in use. Set another `name`.")
    _schemes[scheme.name] = scheme


def unregister_scheme(name: str) -> None:
    """Undo `register_scheme` for the scheme of this name."""
    del _schemes[get_scheme(name).name]


def _get_class_path(scheme: Scheme) -> tuple[str, str]:
    return type(scheme).__module__, type(scheme).__qualname__


def get_scheme_names() -> tuple[str, ...]:
    """Return the names of the registered schemes."""
    return tuple(_schemes)


def get_scheme(name: str) -> Scheme:
    """Return the registered scheme of this name."""
    return _schemes[check_choice("scheme", name, get_scheme_names())]


def list_compatible_schemes(estimate: Estimate) -> list[Scheme]:
    """List the schemes that have a meaning for `estimate`."""
    return [scheme for scheme in _schemes.values() if scheme.get_incompatibility(estimate) is None]


def find_implied_scheme(estimate: Estimate, options: SchemeOptions) -> Scheme | None:
    """Return the scheme that the first given option belongs to; None if no option is given."""
    if not options.specified_names:
        return None
    candidates = _list_schemes_with_option(options.specified_names[0])
    if estimate.data.groups is not None:
        return next((scheme for scheme in candidates if scheme.accepts_grouped), candidates[0])
    return candidates[0]


def check_scheme(estimate: Estimate, scheme: Scheme, options: SchemeOptions) -> None:
    """Raise if `scheme` would ignore an option, or has no meaning for `estimate`."""
    for name in options.specified_names:
        if name not in scheme.option_names:
            alternatives = _join_names(_list_schemes_with_option(name))
            raise ValueError(f"`{name}` is for the scheme {alternatives}, not {scheme.name!r}.")
    if options.indices is not None and options.strata is not None:
        raise ValueError("`indices` already fix the resamples, so leave out `strata`.")
    if (reason := scheme.get_incompatibility(estimate)) is not None:
        alternatives = _join_names(list_compatible_schemes(estimate))
        if options.truth is not None:
            alternatives += " without `truth`, or simulate the data yourself in `study`"
        raise ValueError(f"The scheme {scheme.name!r} {reason}. Use {alternatives}.")
    if scheme.needs_nonzero_residual and estimate.data.groups is None:
        _check_leverage(estimate, scheme)


def _check_leverage(estimate: Estimate, scheme: Scheme) -> None:
    is_affected = (estimate.max_leverage > FULL_LEVERAGE) & estimate.has_residuals
    has_full_leverage = (estimate.leverage > FULL_LEVERAGE) & is_affected[:, None]
    if has_full_leverage.any():
        alternatives = [
            other
            for other in list_compatible_schemes(estimate)
            if not other.reweights_rows and not other.needs_nonzero_residual
        ]
        raise ValueError(
            f"The scheme {scheme.name!r} cannot use leverage 1 "
            f"({estimate.data.locate_rows(has_full_leverage)}): such a row's residual is always 0, "
            f"so it would get no noise. Use {_join_names(alternatives)}."
        )


def _list_schemes_with_option(option_name: str) -> list[Scheme]:
    return [scheme for scheme in _schemes.values() if option_name in scheme.option_names]


def _join_names(schemes: list[Scheme]) -> str:
    return " or ".join(repr(scheme.name) for scheme in schemes)
