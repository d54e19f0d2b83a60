"""The findings of a fit's diagnosis for which its posteriors do not already allow."""

from collections.abc import Callable, Iterable

from jaxreg.bayes.result import Posterior
from jaxreg.estimates.record import Misfit
from jaxreg.fitting.imported import Tree
from jaxreg.fitting.result import Fit


def find_remaining_misfits(
    fit: Fit, results: Iterable[object], quantifier: Callable[[Iterable[bool]], bool]
) -> list[Misfit]:
    """Return the misfits of `fit`, but for a random slope that the posteriors in `results` have.

    `quantifier` is `all` or `any`, for how many of the posteriors must have it.
    """
    sampled_names = [
        result.record.chains.names if isinstance(result, Posterior) else result.record.all_names
        for result in results
        if isinstance(result, Posterior | Tree)
    ]
    misfits = fit.record.find_misfits()
    remaining = [
        misfit
        for misfit in misfits
        if not (sampled_names and quantifier(misfit.scale_name in names for names in sampled_names))
    ]
    if len(remaining) == len(misfits):
        return misfits
    # The fit's residuals include that slope's variation, which mimics faults of the noise.
    return [misfit for misfit in remaining if misfit.scale_name is not None]
