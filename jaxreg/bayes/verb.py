"""The `posterior` verb, and draws from the prior."""

import numpy as np

from jaxreg.bayes.bands import draw_predictive
from jaxreg.bayes.model import read_priors
from jaxreg.bayes.priors import PriorsArgument
from jaxreg.bayes.record import PosteriorRecord
from jaxreg.bayes.result import Posterior
from jaxreg.bayes.sampling import sample_posterior
from jaxreg.bayes.segments import ChainSettings
from jaxreg.bayes.simulation import Simulation
from jaxreg.data.settings import check_count, check_size
from jaxreg.engine.devices import track_devices
from jaxreg.engine.random import Seed, resolve_seed
from jaxreg.fitting.result import Fit, get_estimate


class SamplingError(RuntimeError):
    """The chains failed their diagnostics. `posterior` holds the last draws, to inspect."""

    def __init__(self, message: str, posterior: Posterior | None = None) -> None:
        super().__init__(message)
        self.posterior = posterior


def posterior(
    fit: Fit,
    *,
    priors: PriorsArgument = None,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    seed: Seed | None = None,
    group_effects: str | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Sample the posterior of the fit's model by Hamiltonian Monte Carlo.

    A posterior that is nearly Gaussian gets trajectories of a fixed length, and any other gets
    NumPyro's NUTS. Chains that fail their diagnostics are run again, by NUTS and then with smaller
    steps. If they still fail, a single fit raises `SamplingError`, and a member of a stack gets NaN
    and a `status`.

    Parameters
    ----------
    priors
        A dict from names, which may include ``"noise_sd"``, ``"dispersion"`` and ``"group_sd"``,
        to NumPyro distributions in your units, or to ``"flat"``; or ``"flat"`` for all. The rest
        get weak priors that are scaled from the data, and are printed. With random slopes,
        ``"group_corr"`` takes an ``LKJ`` distribution for the whole correlation matrix.
    draws, warmup
        For each chain. Fixed-length trajectories adapt nothing, so they take only a tenth of
        `warmup`, or up to 100 iterations if that is more.
    group_effects
        ``"random"`` gives each of the fit's `groups` its own intercept. A formula such as
        ``"1 + days"`` gives each its own intercept and slope, which are correlated. It has at most
        16 terms, and is evaluated as Python code. A fit with `groups` needs one or the other.
    seed, progress
        As for `bootstrap`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
    >>> post = jaxreg.posterior(fit, seed=0)
    >>> print(post.draws.shape, post.interval()[1].round(2))
    (4000, 2) [0.46 0.51]
    """
    draws = check_count("draws", draws, 10)
    warmup = check_count("warmup", warmup, 20)
    chains = check_count("chains", chains)
    model_priors = read_priors(fit, priors, group_effects)
    seed, key = resolve_seed(seed, fit.record.dataset_count)
    draw_size = 3 * len(model_priors.names) + 6 + model_priors.model.latent_size
    value_count = fit.record.dataset_count * chains * draws * draw_size
    check_size(value_count, "The draws", "Ask for fewer, or take fewer data sets at a time.")
    with track_devices() as get_device_name:
        run = sample_posterior(model_priors, ChainSettings(chains, draws, warmup, progress), key)
    result = Posterior(PosteriorRecord.from_run(fit, run, key, get_device_name()), seed)
    if fit.record.responses.stacked or not run.status[0]:
        return result
    raise SamplingError(
        f"The chains failed their diagnostics, even with small steps: {run.failure_message}. "
        "Usually the data do not identify some parameter, or allow several modes. Give it a "
        "narrower prior or `bounds`, or a LogNormal prior if it is positive. The draws are in this "
        "error's `posterior`.",
        result,
    )


def prior_predictive(
    fit: Fit,
    x: object = None,
    *,
    priors: PriorsArgument = None,
    draws: int = 1000,
    seed: Seed | None = None,
    group_effects: str | None = None,
    **rows: object,
) -> np.ndarray:
    """Draw from the prior predictive distribution, with shape ``(draws, points)``.

    The responses are for the fit's own rows, unless `x` is given as for `Posterior.predictive`.
    """
    model_priors = read_priors(fit, priors, group_effects)
    key = resolve_seed(seed)[1]
    draw_count = check_count("draws", draws)
    check_size(
        fit.record.dataset_count * draw_count * len(model_priors.names),
        "The draws",
        "Ask for fewer.",
    )
    simulation = Simulation(
        model_priors.model, model_priors.sample_points(draw_count, key), key, is_prior=True
    )
    return fit.record.to_public(draw_predictive(simulation, get_estimate(fit), x, rows))
