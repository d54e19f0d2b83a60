"""Every entry point distributes its work over several devices, with the results of one device.

JAX fixes its devices when it starts, so this file runs itself in another process to emulate four.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.engine.devices import DeviceGroup
from tests.engine.helpers import X, run_small_study

pytestmark = pytest.mark.extended

Y = 3 * np.exp(-X) + np.cos(np.arange(9 * 20.0) ** 2).reshape(9, 20) / 10
DECAY = jaxreg.Curve(lambda x, a, rate: a * jnp.exp(-rate * x), [2, 2])
FOLDS = jaxreg.splits.KFold(20)


def fit_line():
    return jaxreg.fit(jaxreg.Linear(), X, Y[0])


def fit_curve():
    return jaxreg.fit(DECAY, X, Y[0])


# Each call and its absolute tolerance, which is larger where an optimizer stops at a tolerance.
CALLS = {
    "bootstrap": (lambda: jaxreg.bootstrap(fit_line(), scheme="pairs", seed=0).draws, 1e-11),
    "curve": (lambda: jaxreg.bootstrap(fit_curve(), 5000, scheme="residual", seed=0).draws, 1e-8),
    "fit_many": (lambda: jaxreg.fit_many(DECAY, X, np.tile(Y, (140, 1))).params, 1e-8),
    "folds": (lambda: jaxreg.cross_validate(fit_curve(), FOLDS, seed=0, batch_size=5).params, 1e-8),
    "gp": (lambda: jaxreg.fit(jaxreg.GP(), X, Y[0]).fitted, 1e-6),
    "posterior": (lambda: jaxreg.posterior(fit_line(), chains=5, seed=0).draws, 1e-11),
    "study": (run_small_study, 1e-11),
}


def run_all_calls(output_directory):
    """Save each call's results on four devices, and which devices had unpadded work."""
    gather_outputs = DeviceGroup.gather_outputs
    device_ids_by_call = {}
    device_ids = set()

    def record_devices(device_group, outputs, unpadded_slices):
        for shard in jax.tree.leaves(outputs)[0].addressable_shards:
            if len(device_group) == 1 or shard.index[0].start < len(unpadded_slices):
                device_ids.add(shard.device.id)
        return gather_outputs(device_group, outputs, unpadded_slices)

    DeviceGroup.gather_outputs = record_devices
    for name, (call, _) in CALLS.items():
        device_ids.clear()
        np.save(output_directory / f"{name}.npy", call())
        device_ids_by_call[name] = sorted(device_ids)
    device_ids.clear()
    with jax.default_device(jax.devices()[2]):
        # A batch of each kind: replicates, and the simulator's elements.
        np.save(output_directory / "pinned.npy", run_small_study())
    device_ids_by_call["pinned"] = sorted(device_ids)
    (output_directory / "device_ids.json").write_text(json.dumps(device_ids_by_call))


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("devices")
    root = str(Path(jaxreg.__file__).parents[1])
    # Unoptimized code compiles in half the time.
    environment = {"JAX_NUM_CPU_DEVICES": "4", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": root}
    command = [sys.executable, "-W", "error", __file__, output_directory]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=600)
    return output_directory


@pytest.mark.parametrize("name", CALLS)
def test_four_devices_share_the_work_and_agree_with_one(results_directory, name):
    device_ids_by_call = json.loads((results_directory / "device_ids.json").read_text())
    assert device_ids_by_call[name] == [0, 1, 2, 3]
    call, tolerance = CALLS[name]
    expected = call()
    assert np.isfinite(expected).all()
    assert_allclose(np.load(results_directory / f"{name}.npy"), expected, rtol=0, atol=tolerance)


def test_the_default_device_pins_the_work(results_directory):
    assert json.loads((results_directory / "device_ids.json").read_text())["pinned"] == [2]
    assert_allclose(
        np.load(results_directory / "pinned.npy"), run_small_study(), rtol=0, atol=1e-11
    )


if __name__ == "__main__":
    run_all_calls(Path(sys.argv[1]))
