"""Matching the variables of another library's posterior to jaxreg's parameter names."""

import itertools
import re
from collections.abc import Mapping, Sequence

from jaxreg.draws.arviz import DIMENSIONS
from jaxreg.draws.names import build_variable_names

_ALIASES = {"Intercept": "intercept", "sigma": "noise_sd"}
# Bambi has the same bases, but numbers their columns from 0.
_BASES = ("poly(", "bs(")
# Bambi's sd of a random term, such as ``1|subject_sigma``.
_GROUP_SD = re.compile(r"(?P<term>[^|]+)\|(?P<grouping>.+)_sigma")
# A factor's level ends at the next factor or with the name, as in ``x:site[T.b]:sex[T.m]``.
_LEVEL = re.compile(r"\[(?:T\.)?([^\[\]]*)\](?=:|$)")


def match_variables(
    variables: Mapping[str, Sequence[Sequence[str]]], known_names: Sequence[str]
) -> dict[str, list[str | None]]:
    """Name each element, in C order, of `variables` whose axes have these labels.

    An element gets one of `known_names` only if its variable has exactly the levels of that term.
    Otherwise the two have other baselines or bases, and an element that would take such a name gets
    None. The only variable whose labels are all free `known_names` takes those names, as a vector
    of coefficients in PyMC does.
    """
    aliases = _build_aliases(list(variables), known_names)
    terms: dict[str, dict[str, str]] = {}
    for name in known_names:
        if levels := _LEVEL.findall(name):
            terms.setdefault(_remove_spaces(_LEVEL.sub("", name)), {})[", ".join(levels)] = name
    reserved = set(known_names) | set(aliases.values())
    free_names = set(known_names) - set(variables) - set(aliases.values())
    coefficient_vectors = [
        variable
        for variable, axes in variables.items()
        if len(axes) == 1 and len(free_names & set(axes[0])) == len(axes[0])
    ]
    matches: dict[str, list[str | None]] = {}
    for variable, axes in variables.items():
        if not axes:
            matches[variable] = [aliases.get(variable, variable)]
            continue
        labels = [", ".join(element) for element in itertools.product(*axes)]
        columns = terms.get(_remove_spaces(variable), {})
        if variable.startswith(_BASES) and labels == list(map(str, range(len(labels)))):
            labels = [str(index + 1) for index in range(len(labels))]
        if sorted(labels) == sorted(columns):
            matches[variable] = [columns[label] for label in labels]
        elif coefficient_vectors == [variable]:
            matches[variable] = list(labels)
        else:
            names = (f"{variable}[{label}]" for label in labels)
            matches[variable] = [None if name in reserved else name for name in names]
    return matches


def _build_aliases(variables: list[str], known_names: Sequence[str]) -> dict[str, str]:
    """Return jaxreg's name for each scalar variable that is spelled in another way."""
    aliases = dict(_ALIASES)
    group_sds = [match for name in variables if (match := _GROUP_SD.fullmatch(name))]
    if len({match["grouping"] for match in group_sds}) == 1:
        for match in group_sds:
            aliases[match[0]] = "group_sd" if match["term"] == "1" else f"group_sd[{match['term']}]"
    # `to_arviz` itself changes a name that netCDF rejects.
    aliases |= zip(build_variable_names(known_names, DIMENSIONS), known_names, strict=True)
    spellings = {_remove_spaces(name): name for name in known_names}
    assigned = set(variables)
    results = {}
    for variable in variables:
        name = aliases.get(variable, spellings.get(_remove_spaces(variable)))
        if name is not None and variable not in known_names and name not in assigned:
            results[variable] = name
            assigned.add(name)
    return results


def _remove_spaces(name: str) -> str:
    return "".join(name.split())
