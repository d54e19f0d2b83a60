"""Curves that read float32 variables."""

import re
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Curve

EPOCH = jnp.array([2459000.40])
EPOCH_SCALAR = np.float32(2459000.40)
SETTINGS = SimpleNamespace(epochs={"first": EPOCH_SCALAR})
CONSTANTS = ModuleType("constants")
CONSTANTS.epoch = EPOCH_SCALAR
TIME = 2459000 + np.linspace(0, 3, 30)
Y = TIME - 2459000.52 + np.random.default_rng(0).normal(0, 0.002, 30)


@dataclass(frozen=True, slots=True)
class Ephemeris:
    epoch: np.float32

    def __call__(self, t, offset):
        return t - self.epoch - offset


@jax.jit
def subtract_epoch(t):
    return t - EPOCH[0]


def make_closure(origin):
    return lambda t, offset: t - float(origin) - offset


CURVES = {
    "EPOCH": lambda t, offset: subtract_epoch(t) - offset,
    "origin": make_closure(EPOCH_SCALAR),
    "SETTINGS.epochs['first']": lambda t, offset: t - float(SETTINGS.epochs["first"]) - offset,
    "CONSTANTS.epoch": lambda t, offset: t - float(CONSTANTS.epoch) - offset,
    "f.epoch": Ephemeris(EPOCH_SCALAR),
    "self.epoch": Ephemeris(EPOCH_SCALAR).__call__,
    "t0": partial(lambda t, offset, *, t0: t - float(t0) - offset, t0=EPOCH_SCALAR),
}


@pytest.mark.parametrize("name", CURVES)
def test_float32_variable_with_significant_rounding_is_named_in_the_error(name):
    with pytest.raises(ValueError, match=f"`{re.escape(name)}`, which is float32"):
        jaxreg.fit(Curve(CURVES[name], [0.1]), TIME, Y)


def test_float32_fixed_value_is_named_in_the_error():
    model = Curve(lambda t, offset, t0: t - t0 - offset, [0.1], fixed={"t0": EPOCH[0]})
    with pytest.raises(ValueError, match=r"`fixed\['t0'\]`, which is float32"):
        jaxreg.fit(model, TIME, Y)


@pytest.mark.parametrize("noise_sd", [0, 0.01])
def test_float32_constants_with_negligible_rounding_are_accepted(rng, noise_sd):
    rates = jnp.array([0.3, 2.0])
    x = np.linspace(0, 50, 30)
    template = np.exp(-0.3 * x) + np.sin(2 * x)
    y = 3 * template + rng.normal(0, noise_sd, 30)
    model = Curve(lambda x, a: a * (jnp.exp(-rates[0] * x) + jnp.sin(rates[1] * x)), [1])
    assert_allclose(jaxreg.fit(model, x, y).params, template @ y / (template @ template), rtol=1e-7)


@pytest.mark.extended
def test_custom_kernel_is_rejected_only_if_rounding_is_significant():
    def fit_kernel(epoch, time):
        kernel = jaxreg.kernels.Custom(lambda a, b: (a - epoch) * (b - epoch))
        return jaxreg.fit(jaxreg.GP(kernel, mean="zero"), time, Y, sigma=0.002)

    with pytest.raises(ValueError, match=r"`epoch`, which is float32.*move the kernel"):
        fit_kernel(EPOCH, TIME)
    assert_allclose(fit_kernel(np.float32(0.52), TIME - 2459000).fitted, TIME - 2459000.52, 0, 2e-3)
