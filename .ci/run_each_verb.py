"""Run each verb once on a straight line, and compare its slope with `numpy.polyfit`."""

import tempfile
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxreg

x = np.linspace(0, 4, 40)
y = 1 + 2 * x + np.random.default_rng(0).normal(0, 0.1, x.shape)
expected_slope = np.polyfit(x, y, 1)[0]


def simulate_data(key, scenario):
    return x, expected_slope * x + 0.1 * jax.random.normal(key, x.shape)


model = jaxreg.Linear()
fit = jaxreg.fit(model, x, y)
boot = jaxreg.bootstrap(fit, 999, seed=0)
post = jaxreg.posterior(fit, seed=0)
methods = {"analytic": jaxreg.studies.Analytic(model)}
study = jaxreg.study(simulate_data, methods, truth={"x": expected_slope}, n_datasets=50, seed=0)
with tempfile.TemporaryDirectory() as directory:
    jaxreg.save(boot, Path(directory) / "bootstrap.npz")
    loaded = jaxreg.load(Path(directory) / "bootstrap.npz")
table = {"x": x, "y": y, "level": np.arange(len(x)) % 2}
host_curve = jaxreg.Curve(lambda x, a, b: np.polyval([b, a], np.asarray(x)), [1, 1])
series = jaxreg.fit(
    jaxreg.GP(jaxreg.kernels.Matern()), x.repeat(3), np.add.outer(y, [-0.1, 0, 0.1]).ravel()
)

slope_by_verb = {
    "fit": fit.params[1],
    "fit_many": jaxreg.fit_many(model, x, np.stack([y, y])).params[1, 1],
    "curve": jaxreg.fit(jaxreg.Curve(lambda x, a, b: a + b * x, [1, 1]), x, y).params[1],
    "GP": np.diff(jaxreg.fit(jaxreg.GP(), x, y).predict([0.5, 3.5]).mean)[0] / 3,
    "bootstrap": boot.interval()[1].mean(),
    "load": loaded["x"].mean(),
    "posterior": float(post.to_arviz().posterior["x"].mean()),
    "loo": jaxreg.loo(fit).params[:, 1].mean(),
    "cross_validate": jaxreg.cross_validate(fit, seed=0).params[:, 1].mean(),
    "bootstrap_test": jaxreg.bootstrap_test(fit, "x = 0", 999, seed=0).interval().mean(),
    "marginal_effects": fit.marginal_effects().params[0],
    "absorbed": jaxreg.fit(jaxreg.Linear("y ~ x | level"), data=table)["x"],
    "global": jaxreg.fit(host_curve, "x", "y", data=table, by="level", shared=["b"])["b"],
    "series": np.diff(series.predict([0.5, 3.5]).mean)[0] / 3,
    "study": expected_slope + study.summary()["bias"].iloc[0],
}
for verb, slope in slope_by_verb.items():
    assert_allclose(slope, expected_slope, rtol=0.02, err_msg=verb)

print(jaxreg.select(fit, ridge=[0, 1e3]))
print(jaxreg.check_residuals(fit))
print(jaxreg.check_coverage(fit, n_datasets=20, seed=0))
print(jaxreg.compare(bootstrap=boot, bayes=post))
jaxreg.plots.corner(bootstrap=boot, bayes=post)
print(f"Each verb ran on JAX {jax.__version__}.")
