"""Versions of the automatic rules, which decide whatever a method's settings leave open.

A store records the version of each rule that a method uses, and is rejected once one differs.
Each `Method` and `Model` names the rules that it uses, in `list_automatic_rules`.
"""

from collections.abc import Collection

from jaxreg import curves

RULE_VERSIONS = {
    # The covariance kind and degrees of freedom of `Fit.interval()` with no `covariance`.
    "covariance": 2,
    # The scheme that `scheme="auto"` selects.
    "scheme": 2,
    # The interval that `method="auto"` selects.
    "interval": 2,
    # The block length of `scheme="block"` with no `block_length`.
    "block_length": 1,
    # The degrees of freedom of a joint test, and the scheme and multipliers of a bootstrap test.
    "test": 2,
    # The priors of parameters that `priors` does not name.
    "priors": 2,
    # The diagnostics that chains must pass, and the retries after they fail.
    "sampler": 1,
    # The starting values of the curves in `jaxreg.curves`.
    "curve_start": 1,
    # The search behind the starts of peaks, steps and composites, for which a grid is not enough.
    "curve_search": 2,
    # The search that follows a failed or poor fit of any `Curve`, and the optima that it accepts.
    "wide_search": 2,
    # The starts and restarts of a GP's hyperparameter search.
    "gp_search": 1,
    # The candidates for a kernel's period, and the choice among harmonics and aliases.
    "period_search": 2,
}
"""Increment a version in any commit that changes what its rule decides."""

FALLBACK_RULES = frozenset(["wide_search"])
"""Rules that most data sets never reach. Under another version of one, a store is accepted if all
its replications of the method, when run again, give the stored results."""

INITIAL_VERSION = 1
"""The version of any rule that a store does not record, as stores of format 1 record none."""

_RULES_BY_PUBLIC_NAME = {
    "fit": ("covariance",),
    "fit_many": ("covariance",),
    "bootstrap": ("scheme", "interval", "block_length"),
    **dict.fromkeys(("wald_test", "likelihood_ratio_test", "bootstrap_test"), ("test",)),
    "posterior": ("priors", "sampler"),
    "GP": ("gp_search",),
    **dict.fromkeys(("Periodic", "SHO"), ("period_search",)),
    "Curve": ("wide_search",),
    **dict.fromkeys(curves.__all__, ("curve_start", "curve_search", "wide_search")),
}


def get_code_rules(names: Collection[str]) -> set[str]:
    """Return every rule that could apply to code that uses these public names of jaxreg."""
    return {rule for name in names for rule in _RULES_BY_PUBLIC_NAME.get(name, ())}
