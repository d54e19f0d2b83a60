"""Comparing a method with one in a store of format 1, which holds only digests.

Those digests left defaults out, and included private names. The tables here are those defaults
and names. They describe files that exist, so they never follow a rename or a new default.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import MISSING
from types import CodeType, FunctionType
from typing import TypedDict

from jaxreg import families, kernels
from jaxreg.models.curve import Curve
from jaxreg.models.gp.kernel import CompositeKernel, Sum
from jaxreg.models.ready.start import AutomaticStart
from jaxreg.studies.descriptions import Describer, compute_digest, get_ready_curve_names, is_jaxreg
from jaxreg.studies.identity import PYTHON_VERSION, Difference
from jaxreg.studies.methods import Analytic
from jaxreg.studies.source_code import describe_bytecode

_GAUSSIAN = families.Gaussian()
_KERNEL = {"fixed": None, "bounds": None, "columns": None, "name": None}
_SCALES = {"length_scale": None, "amplitude": None}
_RADIAL = {**_KERNEL, "shared": False}
_DEFAULTS: dict[str, Mapping[str, object]] = {
    "Analytic": {"model": MISSING, "covariance": None, "method": "wald"},
    "Bootstrapped": {
        "model": MISSING,
        "n_resamples": 9999,
        "scheme": "auto",
        "method": "auto",
        "failed": "count",
        "strata": None,
        "block_length": None,
        "precision": "float64",
        "derive": None,
    },
    "Bayesian": {
        "model": MISSING,
        "priors": None,
        "draws": 1000,
        "warmup": 1000,
        "chains": 4,
        "group_effects": None,
        "derive": None,
    },
    "Linear": {"ridge": 0, "formula": None, "intercept": True, "family": _GAUSSIAN},
    "Polynomial": {"ridge": 0, "degree": MISSING, "intercept": True, "family": _GAUSSIAN},
    "RadialBasis": {"ridge": 0, "width": MISSING, "centers": None, "rcond": 1e-6},
    "Curve": {
        "f": MISSING,
        "start": MISSING,
        "bounds": None,
        "fixed": None,
        "restarts": 0,
        "family": _GAUSSIAN,
    },
    "GP": {
        "kernel": kernels.RBF(shared=False),
        "mean": "constant",
        "inducing": None,
        "restarts": None,
        "extra_noise": False,
        "noise_bounds": None,
    },
    "Huber": {"threshold": 1.345},
    "StudentT": {"df": 4},
    "Quantile": {"q": 0.5},
    "Binomial": {"link": None},
    "Poisson": {"link": None},
}
_KERNEL_DEFAULTS: dict[str, Mapping[str, object]] = {
    "RBF": {**_RADIAL, **_SCALES},
    "Matern": {**_RADIAL, "nu": 2.5, **_SCALES},
    "RationalQuadratic": {**_RADIAL, **_SCALES, "alpha": None},
    "Periodic": {**_KERNEL, "period": None, **_SCALES},
    "Linear": {**_KERNEL, "amplitude": None, "center": None},
    "Constant": {**_KERNEL, "amplitude": None},
    "Custom": {**_KERNEL, "f": MISSING, "start": None},
}
# For each ready curve: the function that proposed its starts, and its level parameters.
_READY_CURVES = {
    "arrhenius": ("_energies", []),
    "exponential_decay": ("_rates", ["offset"]),
    "gaussian_peak": ("_peaks", ["offset"]),
    "logistic4": ("_steps", ["left", "right"]),
    "lorentzian_peak": ("_peaks", ["offset"]),
    "michaelis_menten": ("_half_saturations", []),
    "power_law": ("_exponents", []),
}


class Fingerprint(TypedDict):
    """A method as format 1 records it."""

    values: str
    python: str
    bytecode: str
    source: str


class Version1Method:
    """The fingerprint that format 1 would hold for a method."""

    def __init__(self, method: object) -> None:
        describer = _Version1Describer()
        values = describer.describe(method)
        sources = [_split_source(code) for code in describer.user_code]
        bytecode = [describe_bytecode(code, split_fused=False) for code in describer.user_code]
        self._has_user_code = bool(sources)
        self._has_source = all(sources)
        self.fingerprint: Fingerprint = {
            "values": compute_digest(values),
            "python": PYTHON_VERSION,
            "bytecode": compute_digest(bytecode),
            "source": compute_digest(sources),
        }
        self._matching_digests = {self.fingerprint["values"]}
        if isinstance(method, Analytic) and method.covariance in ("classical", "cluster"):
            # One of these was the default. Running stored replications again shows which.
            default = dataclasses.replace(method, covariance=None)
            self._matching_digests.add(compute_digest(_Version1Describer().describe(default)))

    def compare_fingerprint(self, stored: Fingerprint) -> Difference | None:
        """Return how the method differs from the `stored` one, or None if it matches."""
        current = self.fingerprint
        if stored["values"] not in self._matching_digests:
            if self._has_user_code:
                return Difference("has other settings, or reads other values", False)
            return Difference("has other settings, or a default that has since changed", True)
        if stored["python"] == current["python"]:
            if stored["bytecode"] != current["bytecode"]:
                return Difference("has other source code", True)
        elif stored["source"] != current["source"] or not self._has_source:
            # The digest includes comments, so the code itself may be unchanged.
            return Difference("may have other source code", False)
        return None


def _split_source(code: CodeType) -> list[str]:
    try:
        return inspect.getsource(code).split()
    except OSError:
        return []


class _Version1Describer(Describer):
    def _describe_variables(self, function: FunctionType, variables: dict[str, object]) -> object:
        return self.describe([variables, [function.__defaults__, function.__kwdefaults__]])

    def _describe_jaxreg_function(self, function: FunctionType) -> object:
        if curve_name := get_ready_curve_names().get(function):
            return self._describe_named_function(f"_{curve_name}")
        defaults = (function.__defaults__, function.__kwdefaults__)
        return self._describe_named_function(function.__name__, defaults)

    def _describe_named_function(self, name: str, defaults: object = (None, None)) -> object:
        if name in self._visited_functions:
            return "seen"
        self._visited_functions.add(name)
        return [name, self.describe([{}, defaults])]

    def _describe_attributes(self, value: object) -> object:
        cls = type(value)
        if isinstance(value, CompositeKernel):
            name = "Sum" if isinstance(value, Sum) else "Product"
            return [[name, []], {"parts": self.describe(value.parts)}]
        if not dataclasses.is_dataclass(value):
            return [self.describe(cls), self.describe(getattr(value, "__dict__", None))]
        defaults: dict[str, object] = {}
        if is_jaxreg(cls):
            table = _KERNEL_DEFAULTS if isinstance(value, kernels.Kernel) else _DEFAULTS
            defaults.update(table.get(cls.__name__, {}))
        for field in dataclasses.fields(value):
            defaults.setdefault(field.name, field.default)
        settings = {}
        for name, default in defaults.items():
            setting = getattr(value, name)
            if isinstance(value, Curve) and isinstance(setting, AutomaticStart):
                description = self._describe_automatic_start(value)
            else:
                description = self.describe(setting)
            if description != self.describe(default):
                settings[name] = description
        return [self.describe(cls), settings]

    def _describe_automatic_start(self, curve: Curve) -> object:
        curve_name = get_ready_curve_names().get(curve.f, "")
        candidates, levels = _READY_CURVES.get(curve_name, ("", []))
        family = curve.family
        is_count = isinstance(family, families.Binomial | families.Poisson)
        if not is_count or family.link not in (None, "identity"):
            levels = []
        search = self._describe_named_function("_search")
        arguments = [self.describe(curve.f), self._describe_named_function(candidates)]
        arguments += [self.describe(value) for value in (curve.fixed, curve.bounds, levels)]
        return [search, arguments, []]
