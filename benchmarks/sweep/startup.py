"""Start-up times of new processes: imports, and first calls with an empty and a full disk cache."""

import compileall
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib as mpl
import numpy as np

import jaxreg
from benchmarks.processes import BOOTSTRAP_CODE, DATA_CODE, run_python
from benchmarks.sweep.results import Record
from benchmarks.timing import time_call

CASE_NAME = "start-up"
IMPORT_JOBS = ("`import jax`", "`import jaxreg`")
_MINIMAL_KERNEL_CODE = """
import jax, jax.numpy as jnp
jax.config.update("jax_enable_x64", True)

def refit_resample(design, y, key):
    counts = jnp.zeros(len(y)).at[jax.random.randint(key, y.shape, 0, len(y))].add(1)
    weighted = design.T * counts
    return jnp.linalg.solve(weighted @ design, weighted @ y)

def refit_chunk(design, y, seed):
    keys = jax.random.split(jax.random.key(seed), 250)
    return jax.vmap(refit_resample, (None, None, 0))(design, y, keys)

jax.jit(refit_chunk).lower(np.column_stack([np.ones(len(y)), x]), y, 0).compile()
"""
_SMALL_FIT_CODE = """
import numpy as np, jaxreg
x = np.linspace(0, 10, 20)
y = 3 * np.exp(-x / 3) + np.random.default_rng(0).normal(0, 0.1, 20)
fit = jaxreg.fit(jaxreg.{}, x, y)
"""
_DATA_CODE = DATA_CODE.format(n=1000, p=10)
_DEFAULT_BOOTSTRAP_CODE = "print(jaxreg.bootstrap(fit, seed=0))"
_POSTERIOR_CODE = "print(jaxreg.posterior(fit, seed=0))"
_JOBS = {
    IMPORT_JOBS[0]: ("import jax", 7),
    IMPORT_JOBS[1]: ("import jaxreg", 7),
    "JAX alone, compiling a bare pairs kernel": (_DATA_CODE + _MINIMAL_KERNEL_CODE, 3),
    "10,000 pairs resamples, n=1,000, p=10": (
        _DATA_CODE + BOOTSTRAP_CODE.format(resample_count=10_000),
        3,
    ),
    "A line's default bootstrap, n=20": (
        _SMALL_FIT_CODE.format("Linear()") + _DEFAULT_BOOTSTRAP_CODE,
        1,
    ),
    "A decay's default bootstrap, n=20": (
        _SMALL_FIT_CODE.format("curves.exponential_decay()") + _DEFAULT_BOOTSTRAP_CODE,
        1,
    ),
    "Both of those in one script": (
        "\n".join(
            _SMALL_FIT_CODE.format(model) + _DEFAULT_BOOTSTRAP_CODE
            for model in ("Linear()", "curves.exponential_decay()")
        ),
        1,
    ),
    "A line's posterior, n=20": (_SMALL_FIT_CODE.format("Linear()") + _POSTERIOR_CODE, 1),
    "A `GP`'s fit, n=20": (_SMALL_FIT_CODE.format("GP()") + "print(fit)", 1),
}


def _time_processes(code: str, call_count: int) -> list[float]:
    """Return the seconds of `call_count` runs of `code` that share an initially empty cache."""
    with TemporaryDirectory() as cache_directory:
        environment = {
            "JAX_ENABLE_COMPILATION_CACHE": "true",
            # jaxreg has its default cache, and a job without jaxreg has JAX's.
            "XDG_CACHE_HOME": cache_directory,
            "JAX_COMPILATION_CACHE_DIR": "" if "jaxreg" in code else cache_directory,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "MPLCONFIGDIR": mpl.get_cachedir(),
        }
        return [time_call(partial(run_python, code, **environment))[0] for _ in range(call_count)]


def measure_startup() -> list[Record]:
    """Return each job's median seconds with an empty cache and, if it compiles, with a full one."""
    # Precompile the bytecode, as pip does for an installed package such as JAX.
    compileall.compile_dir(Path(jaxreg.__file__).parent, quiet=1)
    times: dict[str, list[list[float]]] = {job: [] for job in _JOBS}
    # Interleave the jobs, so that a change in system load affects both terms of a ratio.
    for round_index in range(max(round_count for _, round_count in _JOBS.values())):
        for job, (code, round_count) in _JOBS.items():
            if round_index < round_count:
                times[job].append(_time_processes(code, 1 if job in IMPORT_JOBS else 2))
    return [
        {"job": job, **dict(zip(("empty", "full"), np.median(runs, axis=0).tolist(), strict=False))}
        for job, runs in times.items()
    ]
