"""What a store records of a method: its settings, its rules, its code and the variables it reads.

Only public names go into an identity, so renaming jaxreg's internals changes none.
"""

import dataclasses
import os
import sys
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Mapping
from numbers import Real
from types import FunctionType, ModuleType, SimpleNamespace
from typing import NamedTuple, TypedDict

import jax

from jaxreg.data.functions import get_code_names
from jaxreg.data.pickling import resolve_lazy_imports
from jaxreg.estimates.estimate import Model
from jaxreg.families import Family
from jaxreg.means.composite import CompositeFunction
from jaxreg.models.curve import Curve
from jaxreg.models.gp.kernel import CompositeKernel, Kernel, Sum
from jaxreg.models.ready.start import AutomaticStart
from jaxreg.noise.base import NoiseModel
from jaxreg.studies.descriptions import (
    Describer,
    compute_digest,
    get_ready_curve_names,
    import_user_modules,
    is_jaxreg,
    is_library,
)
from jaxreg.studies.methods import Method
from jaxreg.studies.rules import FALLBACK_RULES, INITIAL_VERSION, RULE_VERSIONS, get_code_rules
from jaxreg.studies.source_code import (
    describe_bytecode,
    describe_source,
    drop_nested_code,
    get_string_constants,
)

PYTHON_VERSION = "{}.{}".format(*sys.version_info)
_CONFIGURATION_TYPES = (Method, Model, Family, Kernel, NoiseModel)
_MAX_LISTED_ITEMS = 10
# Code that uses one of these may read attributes that it does not name.
_REFLECTION_NAMES = frozenset(["vars", "getattr", "asdict", "astuple", "__dict__"])
_ENVIRONMENT_NAMES = frozenset(["environ", "getenv"])
# The items of a dict or an object get their own digests, up to this count and nesting depth.
_MAX_SPLIT_ITEMS = 50
_MAX_SPLIT_DEPTH = 3
_PATH_SEPARATOR = "/"


class CodeDigests(TypedDict):
    """Digests of one function. `bytecode` is compared only if a `source` is None."""

    source: str | None
    bytecode: str


class Identity(TypedDict):
    """A method as a store records it. docs/reference/formats.md describes the fields."""

    settings: dict[str, str]
    rules: dict[str, int]
    python: str
    code: list[CodeDigests]
    variables: dict[str, str]


class Difference(NamedTuple):
    """How a method differs from the stored one."""

    description: str
    is_conclusive: bool
    """False if the results may still be equal, which only running the method again can show."""


def compute_identity(method: object) -> Identity:
    """Return the identity of a `Method`, or of a user's function."""
    describer = _IdentityDescriber()
    if isinstance(method, Method):
        settings = describer.flatten_settings(method, "method")
    else:
        settings = {"method": "function"}
        describer.record_variable("method", method)
    rules = describer.rules
    if describer.uses_jaxreg:
        rules |= get_code_rules(describer.names)
    code: list[CodeDigests] = []
    # A method may keep its inner functions in a cache, which is empty until it has run.
    for function_code in drop_nested_code(describer.user_code):
        source = describe_source(function_code)
        source_digest = None if source is None else compute_digest(source)
        bytecode_digest = compute_digest(describe_bytecode(function_code))
        code.append({"source": source_digest, "bytecode": bytecode_digest})
    return {
        "settings": settings,
        "rules": {rule: RULE_VERSIONS[rule] for rule in sorted(rules)},
        "python": PYTHON_VERSION,
        "code": code,
        "variables": {name: compute_digest(values) for name, values in describer.variables.items()},
    }


def compare_identities(
    stored: Identity, current: Identity, ignored_variables: Collection[str] = ()
) -> Difference | None:
    """Return how two identities differ, or None if they match."""
    if paths := find_changed_keys(stored["settings"], current["settings"]):
        before = stored["settings"].get(paths[0])
        after = current["settings"].get(paths[0])
        name = paths[0].removeprefix("method.")
        return Difference(f"was stored with {name}={before}, and now has {after}", True)
    differences = [
        *compare_rules(stored["rules"], current["rules"]),
        _compare_code(stored, current),
    ]
    differences += [
        Difference(f"reads another value of `{name.partition(_PATH_SEPARATOR)[0]}`", False)
        for name in find_changed_keys(stored["variables"], current["variables"])
        if name not in ignored_variables
    ]
    return select_difference(differences)


def select_difference(differences: Iterable[Difference | None]) -> Difference | None:
    """Return the first conclusive one of `differences`, or else the first that is not None."""
    return max(filter(None, differences), key=lambda item: item.is_conclusive, default=None)


def compare_rules(stored: Mapping[str, int], current: Mapping[str, int]) -> Iterator[Difference]:
    """Yield a difference for each of the `current` rules whose `stored` version differs."""
    for rule, version in current.items():
        stored_version = stored.get(rule, INITIAL_VERSION)
        if stored_version != version:
            yield Difference(
                f"was stored with version {stored_version} of jaxreg's automatic rule for "
                f"`{rule}`, which is now at version {version}",
                rule not in FALLBACK_RULES,
            )


def find_changed_keys(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Return the keys whose values differ, or that only one mapping has."""
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def _compare_code(stored: Identity, current: Identity) -> Difference | None:
    changed = Difference("has other source code", True)
    if len(stored["code"]) != len(current["code"]):
        return changed
    difference = None
    for before, after in zip(stored["code"], current["code"], strict=True):
        if before["source"] and after["source"]:
            if before["source"] != after["source"]:
                return changed
        elif stored["python"] != current["python"]:
            difference = Difference("has no source to compare across Python versions", False)
        elif before["bytecode"] != after["bytecode"]:
            return changed
    return difference


class _IdentityDescriber(Describer):
    def __init__(self) -> None:
        super().__init__()
        self.variables: dict[str, list[object]] = {}
        self.rules: set[str] = set()
        self.names: set[str] = set()
        """The names that the user's code has used so far."""
        self.uses_jaxreg = False
        self._variable_path: str | None = None
        """The variable, or the item of one, that is being described."""

    def record_variable(self, name: str, value: object) -> None:
        """Describe `value` under `name`, which several functions may each use."""
        outer_path = self._variable_path
        self._variable_path = name
        description = self.describe(value)
        self._variable_path = outer_path
        self.variables.setdefault(name, []).append(description)

    def flatten_settings(self, value: object, path: str) -> dict[str, str]:
        """Return the text of each setting in `value` by its path, with defaults included.

        A setting of None is left out, so a new setting whose default is None changes no identity.
        """
        if value is None:
            return {}
        if isinstance(value, str | bool):
            return {path: repr(value)}
        if isinstance(value, Real):
            return {path: repr(float(value)).removesuffix(".0")}
        settings: dict[str, str] = {}
        if isinstance(value, CompositeKernel):
            settings[path] = "sum" if isinstance(value, Sum) else "product"
            children = dict(enumerate(value.parts))
        elif isinstance(value, _CONFIGURATION_TYPES) and dataclasses.is_dataclass(value):
            settings[path] = type(value).__name__
            children = self._resolve_fields(value)
        elif isinstance(value, CompositeFunction | AutomaticStart):
            settings[path] = "composite" if isinstance(value, CompositeFunction) else "'automatic'"
            children = value.list_settings()
        elif isinstance(value, Mapping):
            children = value
        elif isinstance(value, list | tuple) and len(value) <= _MAX_LISTED_ITEMS:
            children = dict(enumerate(value))
        elif isinstance(value, FunctionType) and value in get_ready_curve_names():
            return {path: get_ready_curve_names()[value]}
        elif hasattr(value, "arg_constraints"):
            # A NumPyro distribution. Its leaves include those of any transforms, but may change
            # with NumPyro's version, so a difference in them is not conclusive.
            self.record_variable(path.removeprefix("method."), jax.tree.leaves(value))
            return {path: f"<{compute_digest(self.describe(value))}>"}
        elif callable(value):
            self.record_variable(path.removeprefix("method."), value)
            return {path: "function"}
        else:
            return {path: f"<{compute_digest(self.describe(value))}>"}
        for name, child in children.items():
            settings |= self.flatten_settings(child, f"{path}.{name}")
        return settings

    def _resolve_fields(self, value: object) -> dict[str, object]:
        if isinstance(value, Method | Model):
            self.rules |= value.list_automatic_rules()
        if not is_jaxreg(type(value)):
            self.record_variable(type(value).__name__, type(value))
        values = _get_fields(value)
        if isinstance(value, Model) and "family" in values:
            values["family"] = value.resolved_family  # This has the default link filled in.
        if isinstance(value, Curve):
            del values["tied"]  # Its `f` holds the ties.
        return values

    def _describe_value(self, value: object) -> object:
        if value is os.environ:
            return "environment"  # It holds secrets, and differs in every session.
        if isinstance(value, Namespace | SimpleNamespace):
            return self._describe_used_attributes(vars(value))
        if isinstance(value, ModuleType | FunctionType | type) and is_jaxreg(value):
            self.uses_jaxreg = True
            self.names.add(value.__name__)
        if isinstance(value, ModuleType) and not is_library(value):
            names = sorted(name for name in vars(value).keys() & self.names if name[:2] != "__")
            resolve_lazy_imports(vars(value), names)
            return self.describe({name: vars(value)[name] for name in names})
        if isinstance(value, Mapping) and self._can_split(value):
            # Separate digests, so that a mutated counter does not mask a change of another item.
            digests = [compute_digest(key)[:8] for key in value]
            for digest, item in zip(digests, list(value.values()), strict=True):
                self.record_variable(f"{self._variable_path}{_PATH_SEPARATOR}{digest}", item)
            return digests
        return super()._describe_value(value)

    def _can_split(self, mapping: Mapping[object, object]) -> bool:
        return (
            self._variable_path is not None
            and self._variable_path.count(_PATH_SEPARATOR) < _MAX_SPLIT_DEPTH
            and len(mapping) <= _MAX_SPLIT_ITEMS
            and all(isinstance(key, str) for key in mapping)
        )

    def _describe_variables(self, function: FunctionType, variables: dict[str, object]) -> object:
        names = set(get_code_names(function.__code__))
        self.names |= names
        if any(name.partition(".")[0] == "jaxreg" for name in names):
            self.uses_jaxreg = True  # The import may be inside the function.
        code = function.__code__
        positional_names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional_names, reversed(function.__defaults__ or ()), strict=False))
        variables = variables | defaults | (function.__kwdefaults__ or {})
        variables |= import_user_modules(function)
        if names & _ENVIRONMENT_NAMES:
            for key in sorted(get_string_constants(code) & os.environ.keys()):
                variables[f"os.environ[{key!r}]"] = os.environ[key]
        # Helper functions go first, so that the attributes that they read are in `names`.
        for name in sorted(variables, key=lambda name: not callable(variables[name])):
            self.record_variable(name, variables[name])
        return "function"

    def _describe_jaxreg_function(self, function: FunctionType) -> object:
        return ["jaxreg", get_ready_curve_names().get(function, function.__name__)]

    def _describe_attributes(self, value: object) -> object:
        cls = type(value)
        configuration_types = (*_CONFIGURATION_TYPES, CompositeFunction, AutomaticStart)
        if isinstance(value, configuration_types) and dataclasses.is_dataclass(value):
            return sorted(self.flatten_settings(value, "object").items())
        if is_jaxreg(cls):
            return ["jaxreg", self.describe(getattr(value, "params", None))]
        class_description = self.describe(cls)
        attributes = getattr(value, "__dict__", None) or _get_fields(value)
        # Inherited library code may read attributes that the user's code does not name.
        if any(is_library(base) for base in cls.__mro__[:-1]):
            return [class_description, self.describe(attributes)]
        return [class_description, self._describe_used_attributes(attributes)]

    def _describe_used_attributes(self, attributes: Mapping[str, object]) -> object:
        """Leave out attributes that no code reads, such as a script's `args.n_datasets`."""
        names = attributes.keys()
        if self.names.isdisjoint(_REFLECTION_NAMES):
            names = names & self.names
        return self.describe({name: attributes[name] for name in sorted(names)})


def _get_fields(value: object) -> dict[str, object]:
    if not dataclasses.is_dataclass(value):
        return {}
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
