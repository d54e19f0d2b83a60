"""The size and power of the default tests, on stacks of simulated data sets.

Run ``python -m benchmarks.coverage.hypotheses [PREFIX ...] [--datasets N]``. Each entry is the
percentage rejected at 5%: with the null true, and in brackets at an alternative.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.signal

import jaxreg
from jaxreg import families

_RESAMPLE_COUNT = 399
_DECAY = jaxreg.Curve(lambda t, a, rate, c: a * jnp.exp(-rate * t) + c, [3, 1, 0])


class Simulation(NamedTuple):
    """The first `count` columns of `x` have an effect only in the last fifth of the data sets."""

    x: np.ndarray
    y: np.ndarray
    count: int
    settings: dict = {}  # noqa: RUF012
    model: object = jaxreg.Linear()


def make_effects(dataset_count, size):
    return (np.arange(dataset_count) >= 0.8 * dataset_count)[:, None] * size


def simulate_clusters(rng, dataset_count, group_count, count=1, is_balanced=True, is_binary=False):
    """The design of Cameron, Gelbach and Miller (2008), with 10 rows a group on average."""
    sizes = np.full(group_count, 10)
    if not is_balanced:
        sizes = np.ceil(3 * np.exp(np.linspace(-1, 2.5, group_count))).astype(int)
    groups = np.repeat(np.arange(group_count), sizes)
    shape = dataset_count, len(groups), count + 2
    values = (
        rng.normal(size=shape) + rng.normal(size=(dataset_count, group_count, count + 2))[:, groups]
    )
    x = values[..., 1:]
    if is_binary:
        x[..., 0] = groups % 2
    effect = make_effects(dataset_count, (4 if is_binary else 1) * 2 / np.sqrt(group_count))
    return Simulation(x, effect * x[..., 0] + values[..., 0], count, {"groups": groups})


def simulate_rows(rng, dataset_count, row_count, count, noise="even", is_skewed=False):
    x = rng.normal(size=(dataset_count, row_count, count + 1))
    x = np.exp(x) / 2 if is_skewed else x
    errors = rng.standard_t(3, x.shape[:2]) if noise == "heavy" else rng.normal(size=x.shape[:2])
    if noise == "uneven":
        errors *= np.sqrt((x[..., :count] ** 2).mean(axis=-1))
    effect = make_effects(dataset_count, 3.5 / np.sqrt(row_count))
    return Simulation(x, effect * x[..., 0] + errors, count)


def simulate_levels(rng, dataset_count, sizes, sds):
    """An analysis of variance."""
    levels = np.repeat(np.arange(len(sizes)), sizes)
    x = np.eye(len(sizes))[levels][None, :, 1:]
    order = rng.permutation(len(levels))
    y = rng.normal(size=(dataset_count, len(levels))) * np.asarray(sds)[levels]
    y += make_effects(dataset_count, 5 * sds[1] / np.sqrt(sizes[1])) * (levels == 1)
    return Simulation(x[:, order], y[:, order], len(sizes) - 1)


def simulate_series(rng, dataset_count, row_count, rho, count, model=jaxreg.Linear()):  # noqa: B008
    t = np.linspace(-1, 1, row_count)
    x = np.column_stack([t, t**2, np.sin(9 * t)][: count + 1])[None]
    innovations = rng.normal(size=(dataset_count, row_count + 100))
    errors = scipy.signal.lfilter([1], [1, -rho], innovations)[:, 100:]
    effect = make_effects(dataset_count, 6 / (1 - rho) / np.sqrt(row_count))
    return Simulation(x, effect * t + errors, count, model=model)


def simulate_counts(rng, dataset_count, row_count, count, family, dispersion=0, group_count=0):
    groups = np.arange(row_count) % (group_count or row_count)
    values = rng.normal(size=(dataset_count, groups.max() + 1, count + 2))[:, groups]
    x = values[..., 1:] + (rng.normal(size=values[..., 1:].shape) if group_count else 0)
    effect = make_effects(dataset_count, 3 / np.sqrt(row_count))
    predictor = effect * x[..., 0] + 0.3 * x[..., -1] + np.sqrt(dispersion) * values[..., 0]
    if isinstance(family, families.Binomial):
        y = rng.binomial(1, 1 / (1 + np.exp(-predictor - effect * x[..., 0])))
    elif isinstance(family, families.Gamma):
        y = rng.gamma(2, np.exp(predictor))
    else:
        y = rng.poisson(np.exp(1 + predictor))
    settings = {"groups": groups} if group_count else {}
    return Simulation(x, y, count, settings, jaxreg.Linear(family=family))


def simulate_decay(rng, dataset_count, power):
    t = np.linspace(0, 4, 25)
    mean = 3 * np.exp(-t)
    y = (
        mean
        + make_effects(dataset_count, 0.2)
        + 0.1 * mean**power * rng.normal(size=(dataset_count, 25))
    )
    return Simulation(t, y, 1, model=_DECAY)


DESIGNS: dict[str, Callable[..., Simulation]] = {
    **{
        f"clusters {count}": partial(simulate_clusters, group_count=count)
        for count in (6, 7, 8, 10, 15, 20, 30)
    },
    "clusters 6, half treated": partial(simulate_clusters, group_count=6, is_binary=True),
    "clusters 12, half treated": partial(simulate_clusters, group_count=12, is_binary=True),
    "clusters 20, unequal": partial(simulate_clusters, group_count=20, is_balanced=False),
    "clusters 10, 3 restrictions": partial(simulate_clusters, group_count=10, count=3),
    "clusters 30, 5 restrictions": partial(simulate_clusters, group_count=30, count=5),
    **{
        f"rows {n}, {noise}{', skewed x' if is_skewed else ''}, {count} restrictions": partial(
            simulate_rows, row_count=n, count=count, noise=noise, is_skewed=is_skewed
        )
        for n, count, noise, is_skewed in [
            (20, 3, "even", False),
            (20, 3, "uneven", False),
            (40, 1, "uneven", False),
            (40, 1, "uneven", True),
            (40, 3, "uneven", True),
            (100, 8, "uneven", False),
            (100, 3, "heavy", False),
            (200, 3, "uneven", True),
        ]
    },
    "rows in 10 even levels": partial(simulate_levels, sizes=[4] * 10, sds=[1] * 10),
    "rows in 4 uneven levels": partial(simulate_levels, sizes=[20, 20, 6, 6], sds=[1, 1, 3, 3]),
    "series 100, AR 0.5": partial(simulate_series, row_count=100, rho=0.5, count=1),
    "series 100, AR 0.8, 2 restrictions": partial(simulate_series, row_count=100, rho=0.8, count=2),
    "series 40, AR 0.5, 2 restrictions": partial(simulate_series, row_count=40, rho=0.5, count=2),
    "glm Poisson 40": partial(simulate_counts, row_count=40, count=2, family=families.Poisson()),
    "glm Poisson 40, overdispersed": partial(
        simulate_counts, row_count=40, count=2, family=families.Poisson(), dispersion=0.3
    ),
    "glm Poisson 100, 10 clusters": partial(
        simulate_counts,
        row_count=100,
        count=1,
        family=families.Poisson(),
        dispersion=0.3,
        group_count=10,
    ),
    "glm logistic 40": partial(simulate_counts, row_count=40, count=2, family=families.Binomial()),
    "glm logistic 100, 10 clusters": partial(
        simulate_counts,
        row_count=100,
        count=1,
        family=families.Binomial(),
        dispersion=1,
        group_count=10,
    ),
    "curve, even": partial(simulate_decay, power=0),
    "curve, uneven": partial(simulate_decay, power=0.5),
    "search Gamma 20": partial(simulate_counts, row_count=20, count=2, family=families.Gamma()),
    "search NegativeBinomial 40": partial(
        simulate_counts, row_count=40, count=2, family=families.NegativeBinomial(), dispersion=0.3
    ),
    "search noise=AR(), 40 rows": partial(
        simulate_series,
        row_count=40,
        rho=0.5,
        count=1,
        model=jaxreg.Linear(noise=jaxreg.noise.AR()),
    ),
}


def run_tests(simulation, resample_count):
    """Return each test's p-values."""
    x, y, count, settings, model = simulation
    full = jaxreg.fit_many(model, x, y, **settings)
    if model is _DECAY:
        names = ["c"]
        reduced = jaxreg.fit_many(jaxreg.Curve(model.f, [3, 1], fixed={"c": 0}), x, y)
    else:
        names = list(full.names[1 : count + 1])
        has_columns = x.shape[-1] > count
        reduced_model = model if has_columns else jaxreg.Polynomial(0)
        reduced = jaxreg.fit_many(reduced_model, x[..., -1:], y, **settings)
    tests = {
        "classical": full.wald_test(names, covariance="classical"),
        "Wald": full.wald_test(names),
        "likelihood ratio": jaxreg.likelihood_ratio_test(reduced, full),
    }
    if resample_count:
        tests["bootstrap"] = jaxreg.bootstrap_test(full, names, resample_count, seed=0)
    return {label: test.p_value for label, test in tests.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--datasets", type=int, default=5000, help="a fifth have an effect")
    parser.add_argument("--resamples", type=int, default=_RESAMPLE_COUNT)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Design | classical | Wald | likelihood ratio | bootstrap |\n|---|--:|--:|--:|--:|")
    is_null = make_effects(arguments.datasets, 1)[:, 0] == 0
    for name, simulate in DESIGNS.items():
        if name.startswith(tuple(arguments.prefixes)):
            simulation = simulate(np.random.default_rng(arguments.seed), arguments.datasets)
            cells = []
            for p_value in run_tests(simulation, arguments.resamples).values():
                size, power = (100 * np.mean(p_value[mask] <= 0.05) for mask in (is_null, ~is_null))
                missing = f", {count} NaN" if (count := np.isnan(p_value).sum()) else ""
                cells.append(f"{size:.1f} ({power:.0f}){missing}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
