"""Validation of the results and parameter names that are passed to a plot."""

from collections.abc import Mapping, Sequence
from typing import cast

from jaxreg.fitting.derived import Derived
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.result import Fit
from jaxreg.plots.canvas import COLORS

Names = str | Sequence[str] | None


def check_kind(result: object, *kinds: type) -> None:
    """Raise `TypeError` unless `result` is an instance of one of `kinds`."""
    if not isinstance(result, kinds):
        expected = " or ".join(f"`{kind.__name__}`" for kind in kinds)
        raise TypeError(f"This plot takes a {expected}; got {type(result).__name__}.")


def check_result(result: object, *kinds: type) -> Fit:
    """Return the fit of `result`, which must be one of `kinds` and not a stack."""
    check_kind(result, *kinds)
    fit = result if isinstance(result, Fit) else cast("Draws", result).fit
    if fit.record.responses.stacked:
        raise ValueError("A plot shows one data set. Select one with `fits[index]`.")
    return fit


def read_results[Result](
    positional: tuple[Result, ...], named: dict[str, Result], *kinds: type
) -> dict[str, Result]:
    """Return the results by label: the keyword for `named`, the class name for `positional`."""
    results: dict[str, Result] = {}
    for number, result in enumerate(positional, 1):
        check_kind(result, *kinds)
        ancestors = (k for k in type(result).__mro__[::-1] if issubclass(k, kinds))
        kind = next(k for k in ancestors if k is not Draws).__name__.lower()
        results[f"{kind} {number}" if kind in results | named else kind] = result
    results |= named
    if not 0 < len(results) <= len(COLORS):
        raise ValueError(
            f"Pass from 1 to {len(COLORS)} results, such as `bootstrap=boot, bayes=post`; "
            f"got {len(results)}."
        )
    for result in results.values():
        check_result(result, *kinds)
    return results


def read_names(
    results: Mapping[str, Draws | Fit | Derived], names: Names, max_count: int
) -> list[str]:
    """Return the parameter names to plot: by default, those common to all `results`."""
    name_lists = [
        result.record.all_names if isinstance(result, Draws) else result.names
        for result in results.values()
    ]
    if names is None:
        first = next(iter(results.values()))
        names = [name for name in first.names if all(name in available for available in name_lists)]
    names = [names] if isinstance(names, str) else list(names)
    if not 0 < len(names) <= max_count:
        raise ValueError(f"Choose from 1 to {max_count} parameters with `names`; got {len(names)}.")
    if unknown := [
        name for name in names if not any(name in available for available in name_lists)
    ]:
        raise ValueError(
            f"There is no parameter {unknown[0]!r}. The names are {', '.join(name_lists[0])}."
        )
    return names
