"""The `bootstrap` verb."""

from typing import Any

import numpy as np

from jaxreg.bootstrapping.method_selection import is_usually_studentized
from jaxreg.bootstrapping.precompilation import compile_default_interval
from jaxreg.bootstrapping.record import BootstrapRecord
from jaxreg.bootstrapping.replicates import BootstrapJob, run_bootstrap_job
from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.bootstrapping.scheme_selection import predict_scheme, select_scheme
from jaxreg.data.settings import check_choice, check_count, check_size
from jaxreg.engine.lookahead import compile_ahead
from jaxreg.engine.random import Seed, resolve_seed
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.refit import PRECISIONS, RefitSettings
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.resampling.options import SchemeOptions, read_options
from jaxreg.resampling.schemes import (
    check_scheme,
    find_implied_scheme,
    get_scheme,
    get_scheme_names,
)
from jaxreg.resampling.schemes.base import Scheme

_DEFAULT_RESAMPLES = 9999


def bootstrap(
    fit: Fit,
    n_resamples: int = _DEFAULT_RESAMPLES,
    *,
    scheme: str = "auto",
    seed: Seed | None = None,
    indices: Any = None,
    truth: Any = None,
    strata: Any = None,
    block_length: float | None = None,
    precision: str = "float64",
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Refit the model to many resamples of its data, on all cores or on the GPU.

    Parameters
    ----------
    fit
        The result of `fit` or `fit_many`. Each data set of a stack gets its own resamples.
    n_resamples
        With the same seed, more resamples extend fewer.
    scheme
        ``"pairs"``, ``"residual"``, ``"residual_scaled"``, ``"wild"``, ``"wild_pooled"``,
        ``"parametric"``, ``"bayesian"``, ``"cluster"``, ``"wild_cluster"``, ``"sieve"`` or
        ``"block"``. ``"auto"`` chooses from the fit's groups, error bars and design, and from
        what its residuals show.
    seed
        An integer or a JAX key. None draws a fresh one, which the result records. A stack
        also takes a NumPy array of integers, and each data set then draws as it would alone.
    indices
        Resamples to replay, shape ``(resamples, n)``: row numbers from 0, or with `groups`,
        the numbers of the groups in sorted order. They also set `n_resamples`, and make
        the default `seed` 0.
    truth
        Parameters to simulate from in place of the estimates: a sequence, or a dict that may
        add ``"noise_sd"`` or ``"dispersion"``. The result is then a sampling study.
    strata
        A label for each row, or a column name. Each stratum keeps its size in every resample.
    block_length
        The mean length of a block. By default it is chosen from the data.
    precision
        ``"float32"`` sums over the rows of each refit in single precision, for a GPU whose float64
        is slow. The fit and the resamples stay as they are, and a search ends in float64.
    batch_size
        How many refits run at once. It changes time and memory, never the resamples.
    progress
        Whether a run of over two seconds shows a bar. By default, in terminals and notebooks.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
    >>> boot = jaxreg.bootstrap(fit, seed=0)
    >>> print(boot.scheme, boot.draws.shape, boot.interval()[1].round(2))
    pairs (9999, 2) [0.38 0.63]
    """
    return run_bootstrap(
        fit,
        n_resamples,
        scheme,
        seed,
        indices,
        truth,
        strata,
        block_length,
        precision,
        batch_size,
        progress,
        method=None,
    )


def run_bootstrap(
    fit: Fit,
    n_resamples: int,
    scheme: str,
    seed: Seed | None,
    indices: Any = None,
    truth: Any = None,
    strata: Any = None,
    block_length: float | None = None,
    precision: str = "float64",
    batch_size: int | None = None,
    progress: bool | None = None,
    *,
    method: str | None,
    selected_scheme: str = "auto",
) -> Bootstrap:
    """Run `bootstrap`, for a caller that may know which interval `method` will follow.

    It may also know the `selected_scheme` that ``scheme="auto"`` stands for.
    """
    estimate = get_estimate(fit)
    estimate.data.check_one_way(
        "`bootstrap`",
        "Use `fit.interval()` or `bootstrap_test`, which allow for both; or fit with one of them "
        "as `groups`.",
    )
    n_resamples = check_count("n_resamples", n_resamples)
    check_choice("scheme", scheme, ("auto", *get_scheme_names()))
    if (
        check_choice("precision", precision, PRECISIONS) == "float32"
        and not estimate.supports_float32
    ):
        raise ValueError(
            '`precision="float32"` is not available for a `GP`, a `Quantile`, a log-binomial '
            "model, `sigma_x`, `noise`, or a `Curve` whose function holds arrays. Leave it out."
        )
    batch_size = None if batch_size is None else check_count("batch_size", batch_size)
    seed = 0 if seed is None and indices is not None else seed
    seed, key = resolve_seed(seed, estimate.dataset_count)
    options = read_options(estimate, truth, block_length, strata, indices)
    if options.indices is not None:
        index_count = options.indices.shape[1]
        if n_resamples not in (index_count, _DEFAULT_RESAMPLES):
            raise ValueError(
                f"`n_resamples` is {n_resamples:,}, but `indices` has {index_count:,} rows."
            )
        n_resamples = index_count
    value_count = estimate.dataset_count * (len(estimate.names) + 1) * n_resamples
    check_size(
        value_count, "The draws", "Ask for fewer resamples, or take fewer data sets at a time."
    )

    is_automatic = scheme == "auto" and not options.specified_names
    scheme = selected_scheme if is_automatic else scheme
    if method is None and estimate.dataset_count == 1 and n_resamples == _DEFAULT_RESAMPLES:
        # Printing it gives its default interval, and one kernel compiles sooner than two.
        method = "auto"

    def make_job(scheme: Scheme) -> BootstrapJob:
        is_studentized = method == "studentized" or (
            method == "auto" and is_usually_studentized(estimate, scheme)
        )
        settings = RefitSettings(n_resamples, key, batch_size, progress, precision, is_studentized)
        return BootstrapJob(estimate, scheme, options, settings, is_automatic)

    def compile_interval(_: object) -> None:
        if is_automatic and scheme == method == "auto" and estimate.dataset_count == 1:
            compile_default_interval(make_job(predict_scheme(estimate)))

    with compile_ahead(compile_interval):
        run = run_bootstrap_job(make_job(_resolve_scheme(estimate, scheme, options, batch_size)))
    return Bootstrap(BootstrapRecord.from_run(fit, run), seed)


def _resolve_scheme(
    estimate: Estimate, name: str, options: SchemeOptions, batch_size: int | None
) -> Scheme:
    """Return the scheme that `name` stands for, and check it against `estimate` and `options`."""
    requested = None if name == "auto" else get_scheme(name)
    reweights_rows = requested is not None and requested.reweights_rows
    if (options.truth is None and not reweights_rows) or not np.any(
        estimate.uncertainty.has_standard_errors
    ):
        estimate.uncertainty.check_noise_estimable()
    scheme = (
        requested or find_implied_scheme(estimate, options) or select_scheme(estimate, batch_size)
    )
    check_scheme(estimate, scheme, options)
    if not scheme.draws_from_family and not estimate.has_residuals.any():
        raise ValueError(
            "The fit has as many parameters as rows, so there are no residuals to resample. "
            'Use `scheme="parametric"`.'
        )
    return scheme
