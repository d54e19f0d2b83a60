import gc
import json
import os
import tempfile
from pathlib import Path

import jax
import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from jaxreg.engine import compiled

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
mpl.use("agg")
# Most of the suite's time is compilation, and unoptimized code takes a quarter less of that.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_traceback_in_locations_limit", 0)
# Set for the whole process, so that it reaches the engine's threads.
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and skips without one")
    config.addinivalue_line("markers", "optimized: runs long enough to justify optimized code")
    config.addinivalue_line("markers", "extended: left out unless `-m` or a path selects it")
    if config.args_source is config.ArgsSource.TESTPATHS and not config.option.markexpr:
        config.option.markexpr = "not extended"
    # Each worker has one core, so a second BLAS thread would only spin on another worker's core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A JAX cache also keeps jaxreg from using its own, which is in the user's home directory.
    if not jax.config.jax_compilation_cache_dir:
        share_compiled_code(config)


def share_compiled_code(config):
    """Give this run a compilation cache, which its workers and subprocesses inherit."""
    directory = tempfile.TemporaryDirectory(prefix="jaxreg-compiled-")
    config.add_cleanup(directory.cleanup)
    settings = {
        "jax_compilation_cache_dir": directory.name,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("There is no GPU.")


@pytest.fixture(scope="session")
def reference():
    """Read a file of external data with known answers, or skip where there are none."""
    default = Path(__file__).resolve().parents[2] / "shared" / "reference"
    directory = Path(os.environ.get("JAXREG_REFERENCE_DATA", default))
    if not directory.is_dir():
        pytest.skip("No reference data: set JAXREG_REFERENCE_DATA to their directory.")

    def read_reference(name, **options):
        if name.endswith(".json"):
            return json.loads((directory / name).read_text(encoding="utf-8"))
        return pd.read_csv(directory / name, **options)

    return read_reference


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture(scope="module", autouse=True)
def optimized_kernels():
    """Cache a module's optimized kernels, and release all compiled code when the module ends.

    Each compiled kernel holds memory maps, and a process may have only about 65,000.
    """
    kernels = {}
    with pytest.MonkeyPatch.context() as patch:
        force_optimization_level(patch, 0)
        yield kernels
    kernels.clear()
    compiled.jit_cache.clear()
    compiled.trace_log.clear()
    if len(jax.devices()[0].client.live_executables()) > 300:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def optimize_if_marked(request, monkeypatch, optimized_kernels):
    if request.node.get_closest_marker("optimized") or request.node.get_closest_marker("gpu"):
        force_optimization_level(monkeypatch, 1)
        monkeypatch.setattr(compiled, "jit_cache", optimized_kernels)


def force_optimization_level(patch, level):
    """Compile jaxreg's kernels at `level`, including those that request another."""
    get_options = compiled.Compiled.get_accepted_options
    patch.setattr(
        compiled.Compiled,
        "get_accepted_options",
        lambda self: get_options(self) | {"xla_backend_optimization_level": level},
    )
