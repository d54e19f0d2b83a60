"""Gaussian processes: the optima that the default search finds, and the coverage of intervals."""

import numpy as np

import jaxreg
from benchmarks.gp_problems import compute_sklearn_log_likelihood, generate_problems

SCALES = ((1, 1), (1e-6, 1e-6), (1e-6, 1e6), (1e6, 1e-6), (1e6, 1e6))


def compare_optima() -> None:
    gains = []
    for problem in generate_problems(seed=100):
        reference = compute_sklearn_log_likelihood(*problem[1:], restarts=10)
        model = jaxreg.GP(problem.kernel)
        fits = (
            (jaxreg.fit(model, x_scale * problem.x, y_scale * problem.y), y_scale)
            for x_scale, y_scale in SCALES
        )
        gains.append(
            [
                fit.log_likelihood + len(problem.y) * np.log(y_scale) - reference
                for fit, y_scale in fits
            ]
        )
    min_gains = np.min(gains, axis=1)
    print(
        f"{len(gains)} problems in {len(SCALES)} units, against scikit-learn with 10 restarts: "
        f"least gain {min_gains.min():.2g}; {(min_gains < -0.01).sum()} lose more than 0.01; "
        f"{(min_gains > 1).sum()} gain over 1; units move it by {np.ptp(gains, axis=1).max():.2g}"
    )


def simulate_datasets(
    count: int, n: int, length_scale: float, noise_sd: float
) -> tuple[np.ndarray, np.ndarray]:
    """Draw `count` data sets of `n` rows from an RBF process of amplitude 1 on [0, 10]."""
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 10, (count, n))
    distances = (x[..., None] - x[:, None]) / length_scale
    covariance = np.exp(-(distances**2) / 2) + noise_sd**2 * np.eye(n)
    return x, (np.linalg.cholesky(covariance) @ rng.normal(size=(count, n, 1)))[..., 0]


def measure_band_coverage() -> None:
    for length_scale, noise_sd in ((0.3, 0.1), (1, 0.3), (3, 1)):
        x, y = simulate_datasets(200, 300, length_scale, noise_sd)
        fits = jaxreg.fit_many(jaxreg.GP(), x[:, :200], y[:, :200])
        prediction = fits.predict(x[:, 200:], covariance="classical")
        coverage = jaxreg.metrics.coverage(y[:, 200:], prediction.prediction_band()).mean()
        print(
            f"Length scale {length_scale}, noise {noise_sd}, n=200: 95% bands cover {coverage:.1%}"
        )


def measure_interval_coverage() -> None:
    fit = jaxreg.fit_many(jaxreg.GP(), *simulate_datasets(200, 40, 1, 0.3))
    truth = np.array([1, 1, 0])
    boot = jaxreg.bootstrap(fit, 499, seed=0)
    limits_by_method = {method: fit.interval(method=method) for method in ("wald", "profile")}
    limits_by_method |= {method: boot.interval(method=method) for method in ("percentile", "bca")}
    for method, limits in limits_by_method.items():
        coverage = ((limits[..., 0] <= truth) & (truth <= limits[..., 1])).mean(axis=0)
        print(f"{method} intervals, n=40: {dict(zip(fit.names, coverage.tolist(), strict=True))}")


def run_benchmark() -> None:
    compare_optima()
    measure_band_coverage()
    measure_interval_coverage()
