"""Families, errors in x and correlated errors: single fits, and replayed pairs resamples."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.linalg
import statsmodels.api as sm
from scipy.special import expit
from sklearn import linear_model
from statsmodels.base.model import LikelihoodModel

import jaxreg
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.fits import make_prefix_check
from benchmarks.sweep.cases.schemes import RESAMPLE_COUNTS
from benchmarks.timing import add_intercept, make_closeness_check
from jaxreg.families import Binomial, Family, Gamma, Huber, NegativeBinomial, Poisson, Quantile

_TIMED_REFIT_COUNT = 20
_DISPERSION = 0.5
Fitter = Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]
"""Maps a design with its column of ones, y, and initial parameters or None to the estimates."""


def _make_sklearn_fitter(make_estimator: Callable[[], Any]) -> Fitter:
    def fit_data(x: np.ndarray, y: np.ndarray, initial_params: np.ndarray | None) -> np.ndarray:
        estimator = make_estimator()
        if initial_params is not None and hasattr(estimator, "warm_start"):
            estimator.warm_start = True
            estimator.scale_ = 1.0
            is_classifier = isinstance(estimator, linear_model.LogisticRegression)
            estimator.coef_ = initial_params[None, 1:] if is_classifier else initial_params[1:]
            estimator.intercept_ = initial_params[:1] if is_classifier else initial_params[0]
        estimator.fit(np.ascontiguousarray(x[:, 1:]), y)
        return np.append(estimator.intercept_, estimator.coef_)

    return fit_data


def _get_glum_fitters(family: str) -> dict[str, Fitter]:
    """Return glum's fitter by its label; nothing where glum has no build, as on Python 3.15."""
    if find_spec("glum") is None:
        return {}
    import glum

    return {
        "glum": _make_sklearn_fitter(
            partial(glum.GeneralizedLinearRegressor, family=family, alpha=0)
        )
    }


def _make_statsmodels_fitter(
    model_type: Callable[..., LikelihoodModel], **options: object
) -> Fitter:
    return lambda x, y, initial_params: (
        model_type(y, x).fit(start_params=initial_params, **options).params
    )


def _fit_negative_binomial(
    x: np.ndarray, y: np.ndarray, initial_params: np.ndarray | None
) -> np.ndarray:
    start = None if initial_params is None else np.append(initial_params, _DISPERSION)
    model = sm.NegativeBinomial(y, x, check_rank=False)
    return model.fit(start, method="newton", tol=1e-5, disp=0, skip_hessian=True).params[:-1]


_FAMILIES: dict[str, tuple[Family, dict[str, Fitter]]] = {
    "logistic": (
        Binomial(),
        {
            "statsmodels": _make_statsmodels_fitter(sm.Logit, disp=0, skip_hessian=True),
            "scikit-learn": _make_sklearn_fitter(
                lambda: linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky")
            ),
            **_get_glum_fitters("binomial"),
        },
    ),
    "Poisson": (
        Poisson(),
        {
            "statsmodels": _make_statsmodels_fitter(sm.Poisson, disp=0, skip_hessian=True),
            "scikit-learn": _make_sklearn_fitter(
                lambda: linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky")
            ),
            **_get_glum_fitters("poisson"),
        },
    ),
    "negative binomial": (NegativeBinomial(), {"statsmodels": _fit_negative_binomial}),
    "gamma": (
        Gamma(),
        {
            "statsmodels": _make_statsmodels_fitter(
                partial(sm.GLM, family=sm.families.Gamma(sm.families.links.Log()))
            ),
            "scikit-learn": _make_sklearn_fitter(
                lambda: linear_model.GammaRegressor(alpha=0, solver="newton-cholesky")
            ),
        },
    ),
    "Huber": (
        Huber(),
        {
            "statsmodels": _make_statsmodels_fitter(sm.RLM, conv="coefs", tol=1e-5),
            "scikit-learn": _make_sklearn_fitter(lambda: linear_model.HuberRegressor(alpha=0)),
        },
    ),
    "quantile": (
        Quantile(0.75),
        {"statsmodels": lambda x, y, initial_params: sm.QuantReg(y, x).fit(0.75).params},
    ),
}


def _simulate_data(name: str, n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, p - 1))
    predictor = 0.5 + x @ rng.normal(size=p - 1) / np.sqrt(p)
    if name == "logistic":
        return x, (rng.random(n) < expit(predictor)).astype(float)
    if name == "Poisson":
        return x, rng.poisson(np.exp(predictor)).astype(float)
    if name in ("gamma", "negative binomial"):
        y = np.exp(predictor) * rng.gamma(1 / _DISPERSION, _DISPERSION, n)
        return x, y if name == "gamma" else rng.poisson(y).astype(float)
    return x, predictor + rng.standard_t(3, n)


def _fit_odr(x: np.ndarray, y: np.ndarray, initial_params: np.ndarray | None) -> np.ndarray:
    import odrpack

    initial_params = np.ones(2) if initial_params is None else initial_params
    options = {"weight_x": 4.0, "weight_y": 1.0}
    return odrpack.odr_fit(
        lambda x, p: p[0] + p[1] * x, x[:, 1].copy(), y, initial_params, **options
    ).beta


def compare_family(name: str, size: Size) -> Comparison:
    """Compare one fit, or `size.count` refits if nonzero. The peers' refits are warm-started."""
    x, y = _simulate_data(name, size.n, size.p)
    error_options = {}
    family, fitters = _FAMILIES.get(name, (jaxreg.families.Gaussian(), {"odrpack": _fit_odr}))
    if name not in _FAMILIES:
        y = y + 5 * x[:, 0]
        error_options = {"sigma": 1, "sigma_x": 0.5}
    indices = np.random.default_rng(1).integers(size.n, size=(size.count, size.n))

    def run_jaxreg() -> np.ndarray:
        fit = jaxreg.fit(jaxreg.Linear(family=family), x, y, **error_options)
        return jaxreg.bootstrap(fit, indices=indices).draws if size.count else fit.params

    def run_peer(fitter: Fitter) -> np.ndarray:
        design = add_intercept(x)
        initial_params = fitter(design, y, None)
        return [
            fitter(design[rows], y[rows], initial_params) for rows in indices[:_TIMED_REFIT_COUNT]
        ] or initial_params

    time_scale = (size.count + 1) / (_TIMED_REFIT_COUNT + 1) if size.count else 1
    peers = [
        Peer(f"{label} loop" if size.count else label, partial(run_peer, fitter), time_scale)
        for label, fitter in fitters.items()
    ]
    # scikit-learn's Huber uses another scale estimator, and the quantile peer stops early.
    return Comparison(
        run_jaxreg, peers, make_prefix_check(0.2 if name in ("Huber", "quantile") else 2e-3)
    )


def compare_correlated_errors(size: Size) -> Comparison:
    x, y = _simulate_data("Huber", size.n, size.p)
    rows = np.arange(size.n)
    cov = 0.7 ** (np.abs(np.subtract.outer(rows, rows)) / 50)
    return Comparison(
        lambda: jaxreg.fit(jaxreg.Linear(), x, y, cov=cov).params,
        [Peer("statsmodels", lambda: sm.GLS(y, add_intercept(x), cov).fit().params)],
        make_closeness_check(1e-8),
        Peer("a Cholesky factor", partial(scipy.linalg.cholesky, cov, check_finite=False)),
    )


_PARAM_COUNTS = dict.fromkeys(_FAMILIES, 5) | {"errors in x": 2}
CASES = [
    *(
        Case("fit", name, partial(compare_family, name), (503, 50_021), (p,), nearby_axes=("n",))
        for name, p in _PARAM_COUNTS.items()
    ),
    Case(
        "fit",
        "correlated errors",
        compare_correlated_errors,
        (211, 23, 2111),
        (5,),
        complexity_exponents={"n": 3},
    ),
    *(
        Case(
            "pairs",
            name,
            partial(compare_family, name),
            (503,),
            (p,),
            RESAMPLE_COUNTS[:1],
            headline_sizes=(Size(1000, p, 10_000),) if name == "logistic" else (),
        )
        for name, p in _PARAM_COUNTS.items()
    ),
]
