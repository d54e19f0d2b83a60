"""A small study, which the tests of devices run in several ways."""

from dataclasses import replace

import jax
import numpy as np

import jaxreg
from jaxreg.engine.devices import DeviceGroup
from jaxreg.tuning import GPU_TUNING

X = np.linspace(0.2, 4, 20)


def simulate_line(key, scenario):
    return X, X + jax.random.normal(key, X.shape)


def run_small_study():
    method = jaxreg.studies.Bootstrapped(jaxreg.Linear(), 99, scheme="pairs", method="percentile")
    result = jaxreg.study(simulate_line, {"pairs": method}, truth={"x": 1}, n_datasets=40, seed=0)
    return result.summary()[["coverage", "median_width"]].to_numpy()


def use_gpu_plan(monkeypatch, min_job_bytes=0):
    """Make the engine plan for a GPU, and run that plan on the first CPU device."""
    group = DeviceGroup(
        tuple(jax.devices("cpu")[:1]), replace(GPU_TUNING, min_job_bytes=min_job_bytes)
    )
    monkeypatch.setattr(DeviceGroup, "get_local", lambda: group)
