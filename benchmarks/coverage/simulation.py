"""What the audits that simulate whole stacks in NumPy share."""

import zlib

import numpy as np
from scipy import stats

NOISE = {
    "Gaussian": stats.norm(),
    "exponential": stats.expon(),
    "reflected exponential": stats.weibull_max(1),
    "Laplace": stats.laplace(),
    "gamma(2)": stats.gamma(2),
    "logistic": stats.logistic(),
    "uniform": stats.uniform(),
    "t(3)": stats.t(3),
    "t(5)": stats.t(5),
    "lognormal": stats.lognorm(1),
}
PREDICTORS = {
    "normal": lambda z: z,
    "lognormal": np.exp,
    "uniform": stats.norm.cdf,
    "rare indicator": lambda z: 1.0 * (z >= np.sort(z, axis=1)[:, -10:-9]),
}
"""Maps from standard normal values."""
SCALES = {
    "1": np.ones_like,
    "|x|": np.abs,
    "0.2 + x": lambda x: 0.2 + x,
    "exp(x/2)": lambda x: np.exp(x / 2),
}
"""The noise's scale, as a function of the first predictor."""


def make_rng(name):
    """Return a generator that depends only on the design's `name`."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def draw_normals(rng, shape, groups):
    """Draw standard normals whose second axis is rows. Half of their variance is their group's."""
    values = rng.normal(size=shape)
    if groups is None:
        return values
    effects = rng.normal(size=(shape[0], groups.max() + 1, *shape[2:]))
    return (values + effects[:, groups]) / np.sqrt(2)


def make_groups(sizes):
    """Return each row's group, or None if `sizes` is None."""
    return None if sizes is None else np.arange(len(sizes)).repeat(sizes)


def measure_coverage(limits, truth):
    """Return the percentage of finite `limits`, along their first axis, that hold `truth`."""
    is_covered = (limits[..., 0] <= truth) & (truth <= limits[..., 1])
    return 100 * (is_covered & np.isfinite(limits).all(axis=-1)).mean(axis=0)
