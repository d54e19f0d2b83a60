"""Compiling the kernels of a default interval, before there are any refits to compute it from."""

import importlib

import numpy as np

from jaxreg.bootstrapping.double_bootstrap import DoubleBootstrap
from jaxreg.bootstrapping.method_selection import is_usually_calibrated
from jaxreg.bootstrapping.replicates import BootstrapJob
from jaxreg.engine.lookahead import compile_ahead


def compile_default_interval(job: BootstrapJob) -> None:
    """Start what the default interval of `job` will probably run. A task for `compile_ahead`."""
    estimate = job.estimate
    refit = job.make_refit()
    # Its quantiles need this module, whose import takes a quarter of a second.
    with compile_ahead(lambda _: importlib.import_module("scipy.special")):
        if is_usually_calibrated(job, refit):
            DoubleBootstrap(job, refit).run_inner_refits(0)
        elif job.settings.expects_studentizing and refit.is_iterative:
            states = np.zeros((*refit.origin.shape, job.settings.n_resamples))
            refit.compute_refit_errors(estimate.param_quantity, refit.plan.covariance_kind, states)
