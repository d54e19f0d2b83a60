"""Regression with honest uncertainty, on JAX.

State a model and its data once with `fit`, then pass the result to `bootstrap`, `loo`,
`cross_validate`, `select`, `posterior` or `check_coverage`. `study` compares methods on
simulated data.
"""

# `gp` and the module of `GlobalCurve` are eager, because they register `singledispatch` handlers.
__lazy_modules__ = [
    "jaxreg.bayes",
    "jaxreg.bootstrapping.result",
    "jaxreg.bootstrapping.verb",
    "jaxreg.comparison",
    "jaxreg.gp.fit",
    "jaxreg.gp.validation",
    "jaxreg.hypothesis.likelihood_ratio",
    "jaxreg.hypothesis.result",
    "jaxreg.hypothesis.verb",
    "jaxreg.models.gp.model",
    "jaxreg.models.gp.prediction",
    "jaxreg.saving",
    "jaxreg.scaling",
    "jaxreg.studies",
    "jaxreg.validation.conformal",
    "jaxreg.validation.cross",
    "jaxreg.validation.leave_one_out",
    "jaxreg.validation.residuals",
    "jaxreg.validation.result",
    "jaxreg.validation.selection",
]

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxreg import curves, datasets, families, gp, metrics, noise, splits  # noqa: F401
from jaxreg.bayes import Posterior, SamplingError, posterior
from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.bootstrapping.verb import bootstrap
from jaxreg.comparison import compare
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.draws import Draws
from jaxreg.fitting.result import Fit
from jaxreg.fitting.significance import HypothesisTest
from jaxreg.fitting.verbs import fit, fit_many
from jaxreg.gp.fit import GPFit
from jaxreg.gp.validation import GPValidation
from jaxreg.hypothesis.likelihood_ratio import likelihood_ratio_test
from jaxreg.hypothesis.result import BootstrapTest
from jaxreg.hypothesis.verb import bootstrap_test
from jaxreg.models.curve import Curve
from jaxreg.models.global_fit.model import GlobalCurve
from jaxreg.models.gp.model import GP
from jaxreg.models.gp.prediction import GPPrediction
from jaxreg.models.linear import Linear, Polynomial
from jaxreg.models.radial import RadialBasis
from jaxreg.predictions.result import Prediction
from jaxreg.saving import load, save
from jaxreg.scaling import Scaler
from jaxreg.status import Status
from jaxreg.studies import Study, check_coverage, study
from jaxreg.validation.conformal import ConformalPrediction
from jaxreg.validation.cross import cross_validate
from jaxreg.validation.leave_one_out import LeaveOneOut, loo
from jaxreg.validation.residuals import check_residuals
from jaxreg.validation.result import Validation
from jaxreg.validation.selection import Selection, select

if TYPE_CHECKING:
    from jaxreg import bayes, kernels, plots, studies

__version__ = "0.2.0"
__all__ = [
    "GP",
    "Bootstrap",
    "BootstrapTest",
    "ConformalPrediction",
    "Curve",
    "Derived",
    "Draws",
    "Fit",
    "GPFit",
    "GPPrediction",
    "GPValidation",
    "GlobalCurve",
    "HypothesisTest",
    "LeaveOneOut",
    "Linear",
    "Polynomial",
    "Posterior",
    "Prediction",
    "RadialBasis",
    "SamplingError",
    "Scaler",
    "Selection",
    "Status",
    "Study",
    "Validation",
    "bayes",
    "bootstrap",
    "bootstrap_test",
    "check_coverage",
    "check_residuals",
    "compare",
    "cross_validate",
    "curves",
    "datasets",
    "families",
    "fit",
    "fit_many",
    "kernels",
    "likelihood_ratio_test",
    "load",
    "loo",
    "metrics",
    "noise",
    "plots",
    "posterior",
    "save",
    "select",
    "splits",
    "studies",
    "study",
]


def __getattr__(name: str) -> ModuleType:
    # These are slow to import, and one needs scikit-learn.
    if name in ("bayes", "kernels", "plots", "sklearn", "studies"):
        return importlib.import_module(f"jaxreg.{name}")
    raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
