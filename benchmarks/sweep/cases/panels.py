"""Panels: absorbed fixed effects, wild cluster tests, and random slopes."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import jaxreg
from benchmarks.sweep.case import Case, Comparison, Peer, Size
from benchmarks.sweep.cases.posteriors import scale_chain_time
from benchmarks.timing import add_intercept
from jaxreg.families import Gaussian, Poisson

_GROUP_SIZE = 10
_YEAR_COUNT = 50


def simulate_panel(row_count: int, predictor_count: int) -> pd.DataFrame:
    """Return rows in random order, whose predictors are correlated with both effects."""
    rng = np.random.default_rng(0)
    level_counts = row_count // _GROUP_SIZE, _YEAR_COUNT
    firm, year = (rng.integers(count, size=row_count) for count in level_counts)
    effects = rng.normal(size=level_counts[0])[firm] + rng.normal(size=level_counts[1])[year]
    x = rng.normal(size=(row_count, predictor_count)) + effects[:, None] / 2
    mean = x @ rng.normal(size=predictor_count) / predictor_count + effects
    responses = {"y": rng.normal(mean), "count": rng.poisson(np.exp(1 + mean / 4))}
    return pd.DataFrame(x).add_prefix("x").assign(firm=firm, year=year, **responses)


def compare_absorbed_fit(groups: list[str], is_poisson: bool, size: Size) -> Comparison:
    """Compare fits from a table to the standard errors, of the kind that pyfixest computes."""
    table = simulate_panel(size.n, size.p)
    terms = " + ".join(table.columns[: size.p])
    formula = f"{'count' if is_poisson else 'y'} ~ {terms} | firm + year"
    model = jaxreg.Linear(formula, family=Poisson() if is_poisson else Gaussian())

    def run_jaxreg() -> np.ndarray:
        covariance = "cluster" if groups else "classical"
        fit = jaxreg.fit(model, data=table, groups=groups or None, covariance=covariance)
        return np.array([fit.params, fit.stderr])

    def make_peers() -> Iterator[Peer]:
        import pyfixest

        estimator = pyfixest.fepois if is_poisson else pyfixest.feols
        vcov = {"CRV1": "+".join(groups)} if groups else "iid"
        # These are the small-sample factors of R's `vcovCL` and `glm`.
        ssc = pyfixest.ssc(G_df="conventional", k_adj=not is_poisson)

        def run_pyfixest() -> np.ndarray:
            with warnings.catch_warnings(action="ignore"):
                fit = estimator(formula, table, vcov=vcov, ssc=ssc)
            return np.array([fit.coef(), fit.se()])

        yield Peer("pyfixest", run_pyfixest)

    return Comparison(run_jaxreg, make_peers(), partial(np.testing.assert_allclose, rtol=1e-4))


def compare_wild_cluster_test(size: Size) -> Comparison:
    """Compare p-values. The peer works on the groups' scores, as Roodman et al. (2019) do."""
    rng = np.random.default_rng(0)
    group_count = size.n // (5 * _GROUP_SIZE)
    groups = np.arange(size.n) % group_count
    values = rng.normal(size=(group_count, size.p))[groups] + rng.normal(size=(size.n, size.p))
    x, y = values[:, 1:], values[:, 0]

    def run_jaxreg() -> float:
        fit = jaxreg.fit(jaxreg.Linear(), x, y, groups=groups)
        return jaxreg.bootstrap_test(fit, fit.names[-1:], size.count, seed=0).p_value

    def run_numpy() -> float:
        q = np.linalg.qr(add_intercept(x))[0]
        restricted = y - q[:, :-1] @ (y @ q[:, :-1])
        scores, gram_rows = (
            np.array([np.bincount(groups, column * factor) for column in q.T])
            for factor in (restricted, q[:, -1])
        )
        signs = 2.0 * rng.integers(2, size=(size.count + 1, group_count), dtype=np.int8) - 1
        signs[0] = 1
        steps = signs @ scores.T
        group_scores = signs * scores[-1] - steps @ gram_rows
        statistics = steps[:, -1] ** 2 / np.vecdot(group_scores, group_scores)
        return np.mean(statistics >= statistics[0])

    check = partial(np.testing.assert_allclose, rtol=0, atol=0.03)
    return Comparison(run_jaxreg, [Peer("tuned NumPy", run_numpy)], check)


def compare_random_slopes(size: Size) -> Comparison:
    """Compare posteriors with the same priors, at the same effective sample size."""
    from benchmarks import multilevel

    problem = multilevel.simulate_problem(Gaussian(), size.n // _GROUP_SIZE, _GROUP_SIZE)

    def compute_time_scale(draws: multilevel.Draws, peer_draws: multilevel.Draws) -> float:
        return scale_chain_time(*map(multilevel.compute_min_ess, (draws, peer_draws)))

    def check_agreement(draws: multilevel.Draws, peer_draws: multilevel.Draws) -> None:
        assert np.abs(multilevel.measure_agreement(draws, peer_draws)[0]).max() < 6

    job = partial(problem.make_numpyro_sampler(chain_count=1), 0)
    peer = Peer("NumPyro in one `jit`", job, compute_time_scale)
    return Comparison(partial(problem.sample_jaxreg, 0), [peer], check_agreement)


_MILLION_ROWS = (Size(1_000_000, 3),)
CASES = [
    Case(
        "fit",
        "absorbed effects",
        partial(compare_absorbed_fit, ["firm"], False),
        (5003, 200_003),
        (3,),
        headline_sizes=_MILLION_ROWS,
    ),
    *(
        Case("fit", name, partial(compare_absorbed_fit, *options), (5003, 200_003), (3,))
        for name, options in {
            "two-way clusters": (["firm", "year"], False),
            "absorbed Poisson": ([], True),
        }.items()
    ),
    Case("bootstrap_test", "clusters", compare_wild_cluster_test, (2003, 20_011), (7,), (9973,)),
    Case(
        "posterior",
        "random slopes",
        compare_random_slopes,
        (230,),
        (2,),
        (1000,),
        headline_sizes=(Size(2000, 2, 1000),),
    ),
]
