"""The disk cache of executables: hits, misses that must not be hits, privacy and damage."""

import importlib
import inspect
import os
import pkgutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import curves
from jaxreg.engine import compiled, lookahead
from jaxreg.engine.cache_directory import CacheDirectory
from jaxreg.engine.compiled import Compiled
from jaxreg.engine.loaded_code import compute_code_digest, list_loaded_modules
from jaxreg.means.traced import TracedCurve
from jaxreg.models.ready import formulas

X = np.arange(1.0, 5.0, dtype=np.float32)
SECRET = np.array([1234.5678, 8765.4321, 2468.1357, 1357.2468])
LARGE_SECRET = np.sqrt(np.arange(1000.0))
# Read before the fixtures of conftest.py replace it, which would make every kernel user code.
GET_ACCEPTED_OPTIONS = Compiled.get_accepted_options
ARRHENIUS = curves.arrhenius().f

posix_only = pytest.mark.skipif(os.name != "posix", reason="Mode bits are POSIX.")


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    """Give jaxreg its default settings with an empty cache, and return that cache's path."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Compiled, "get_accepted_options", GET_ACCEPTED_OPTIONS)
    settings = {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    previous = {name: jax.config.values[name] for name in settings}
    update_settings(settings)
    yield tmp_path / "jaxreg"
    update_settings(previous)


def update_settings(settings):
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def run_kernel(function, *arguments):
    """Return the result of a call with nothing cached in memory, and the stages that it needed."""
    stages = []

    def record_stage(event, duration, fun_name="", **_):
        if "run_kernel" in fun_name:
            stages.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_stage)
    try:
        result = Compiled(function, 0)(*arguments)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_stage)
    return result, [name for name in ("trace", "backend") if any(name in item for item in stages)]


def compute_arrhenius(energy=2.0):
    return X * np.exp(-energy / (8.31446261815324 * X))


def test_own_kernel_loads_without_tracing_and_user_kernel_without_compiling(cache_path):
    for expected_stages in (["trace", "backend"], []):
        result, stages = run_kernel(ARRHENIUS, X, X, 2.0)
        assert stages == expected_stages
        assert_allclose(result, compute_arrhenius(), rtol=1e-6)
    for expected_stages in (["trace", "backend"], ["trace"]):
        result, stages = run_kernel(lambda x: {"square": x * x}, X)
        assert stages == expected_stages
        assert_array_equal(result["square"], X * X)


def test_every_module_can_be_loaded_without_counting_as_user_code(cache_path):
    for module in pkgutil.walk_packages(jaxreg.__path__, "jaxreg."):
        if module.name != "jaxreg.__main__":
            with suppress(ModuleNotFoundError):  # scikit-learn and Dask are optional.
                # Reading each member resolves the lazy imports.
                inspect.getmembers(importlib.import_module(module.name))
    assert compute_code_digest(list_loaded_modules()) is not None


def test_changed_arguments_and_settings_are_misses(cache_path):
    for energy in (2.0, 3.0):
        result, _ = run_kernel(partial(ARRHENIUS, energy=energy), X, X)
        assert_allclose(result, compute_arrhenius(energy), rtol=1e-6)
    for x64, dtype in [(False, np.float32), (True, np.float64)]:
        with jax.enable_x64(x64):
            assert run_kernel(ARRHENIUS, X.astype(float), 1.0, 2.0)[0].dtype == dtype
    assert run_kernel(ARRHENIUS, X[:3], 1.0, 2.0)[0].shape == (3,)
    with jax.numpy_rank_promotion("allow"):
        run_kernel(ARRHENIUS, X, X[None], 2.0)
    with pytest.raises(ValueError, match="rank_promotion"):
        run_kernel(ARRHENIUS, X, X[None], 2.0)


def test_patched_constant_or_function_is_never_stale(cache_path):
    run_kernel(ARRHENIUS, X, X, 2.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formulas, "GAS_CONSTANT", 1.0)
        assert_allclose(run_kernel(ARRHENIUS, X, X, 2.0)[0], X * np.exp(-2 / X), rtol=1e-6)
    factors = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jnp, "exp", wraps(jnp.exp)(lambda x: 0 * x + factors[-1]))
        for factor in (2.0, 3.0):
            factors.append(factor)
            assert_array_equal(run_kernel(ARRHENIUS, X, X, 2.0)[0], factor * X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jnp, "exp", jnp.square)
        expected = X * (2 / (8.31446261815324 * X)) ** 2
        assert_allclose(run_kernel(ARRHENIUS, X, X, 2.0)[0], expected, rtol=1e-6)
    result, stages = run_kernel(ARRHENIUS, X, X, 2.0)
    assert stages == []
    assert_allclose(result, compute_arrhenius(), rtol=1e-6)


def test_patched_method_is_user_code(cache_path, monkeypatch):
    monkeypatch.setattr(jaxreg.families.Poisson, "compute_loss_terms", lambda *_: None)
    assert compute_code_digest(list_loaded_modules()) is None


@pytest.mark.parametrize("wrap", [lambda f: f, partial, jax.vmap])
def test_user_function_that_reads_changing_state_is_never_stale(cache_path, wrap):
    state = {}
    function = wrap(lambda x: x * state["factor"])
    for state["factor"] in (2.0, 3.0):
        assert_array_equal(run_kernel(function, X)[0], state["factor"] * X)


def test_generated_function_and_class_are_never_stale(cache_path):
    for factor in (2.0, 3.0):
        function = eval("lambda x: x * factor", vars(jnp) | {"factor": factor})
        assert_array_equal(run_kernel(function, X)[0], factor * X)
        members = {"__module__": "jaxreg.curves", "__call__": staticmethod(function)}
        assert_array_equal(run_kernel(type("Scaling", (), members)(), X)[0], factor * X)


def test_programs_that_differ_only_in_the_unused_argument_are_distinct(cache_path):
    assert_array_equal(run_kernel(lambda a, b: 2 * a, X, -X)[0], 2 * X)
    assert_array_equal(run_kernel(lambda a, b: 2 * b, X, -X)[0], -2 * X)


def test_kernel_with_a_host_callback_is_not_stored(cache_path):
    result, _ = run_kernel(lambda x: jax.pure_callback(np.negative, x, x), X)
    assert_array_equal(result, -X)
    assert not list(cache_path.iterdir())


def make_curve_with_secret_derivative():
    secret = SECRET.copy()
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: tangent * jnp.sin(secret).sum())
    return lambda x, a: identity(a * x)


@pytest.mark.parametrize(
    ("f", "is_stored"),
    [
        (lambda x, a: a * x, True),
        (lambda x, a: a * x * SECRET, False),
        # JAX passes a large constant as an argument, so the module does not show it.
        (lambda x, a: a * jnp.interp(x, LARGE_SECRET, LARGE_SECRET), False),
        (make_curve_with_secret_derivative(), False),
    ],
)
def test_kernel_is_stored_unless_a_curve_reads_an_array(cache_path, f, is_stored):
    curve = TracedCurve.from_function(f, (True,), 1, len(X))
    with jax.enable_x64(True):
        kernel = partial(curve.compute_jacobian, repairs_jacobian=False)
        run_kernel(kernel, X[None].astype(float), np.ones(1), np.ones(0))
    assert curve.embeds_arrays() != is_stored
    assert bool(list(cache_path.iterdir())) == is_stored


def test_large_constants_are_part_of_the_key(cache_path, monkeypatch):
    for table in (LARGE_SECRET.astype(np.float32), np.arange(1, 1001, dtype=np.float32)):
        monkeypatch.setattr(formulas, "GAS_CONSTANT", table + 1)
        for expected_stages in (["trace", "backend"], []):
            result, stages = run_kernel(ARRHENIUS, 1.0, 1.0, 2.0)
            assert_allclose(result, np.exp(-2 / (table + 1)), rtol=1e-6)
            assert stages == expected_stages


def test_array_in_a_closure_or_a_static_argument_is_not_stored(cache_path):
    secret = SECRET.astype(np.float32)
    assert_array_equal(run_kernel(lambda x: x * secret, X)[0], X * secret)
    run_kernel(partial(ARRHENIUS, prefactor=secret, energy=2.0), X)
    assert not list(cache_path.iterdir())


@pytest.mark.parametrize("damage", ["truncate", "flip a bit", "swap", "invalid payload"])
def test_damaged_entries_are_replaced(cache_path, damage):
    run_kernel(ARRHENIUS, X, X, 2.0)
    reference_path, path = sorted(cache_path.iterdir(), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    if damage == "invalid payload":
        CacheDirectory(cache_path).write_entry(path.stem, b"not a pickle")
    else:
        content[len(content) // 2] ^= 1
        contents = {"truncate": b"", "flip a bit": content, "swap": reference_path.read_bytes()}
        path.write_bytes(contents[damage])
    for expected_stages in (["trace", "backend"], []):
        result, stages = run_kernel(ARRHENIUS, X, X, 2.0)
        assert stages == expected_stages
        assert_allclose(result, compute_arrhenius(), rtol=1e-6)


@pytest.mark.parametrize("setting", ["jax_enable_compilation_cache", "jax_compilation_cache_dir"])
def test_disabled_cache_and_own_jax_cache_leave_the_directory_alone(cache_path, setting):
    is_switch = setting == "jax_enable_compilation_cache"
    update_settings({setting: False if is_switch else str(cache_path.parent / "jax")})
    assert_allclose(run_kernel(ARRHENIUS, X, X, 2.0)[0], compute_arrhenius(), rtol=1e-6)
    assert not cache_path.exists()


def test_directory_that_cannot_be_created_costs_only_time(cache_path):
    cache_path.write_text("A file is in the way.")
    assert_allclose(run_kernel(ARRHENIUS, X, X, 2.0)[0], compute_arrhenius(), rtol=1e-6)


@posix_only
def test_directory_and_entries_must_be_private(cache_path, monkeypatch):
    directory = CacheDirectory.open_default()
    directory.write_entry("key", b"payload")
    (path,) = cache_path.iterdir()
    assert [stat.S_IMODE(item.stat().st_mode) for item in (cache_path, path)] == [0o700, 0o600]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
        assert CacheDirectory.open_default() is None and directory.read_entry("key") is None
    assert directory.read_entry("key") == b"payload"
    path.chmod(0o602)
    cache_path.chmod(0o770)
    assert CacheDirectory.open_default() is None and directory.read_entry("key") is None


def test_least_recently_used_entries_are_evicted(tmp_path):
    directory = CacheDirectory(tmp_path, max_bytes=3 * 8192)
    (tmp_path / "notes.txt").write_bytes(bytes(10**5))
    for seconds, key in enumerate("abc"):
        directory.write_entry(key, bytes(8000))
        os.utime(tmp_path / f"{key}.entry", (seconds, seconds))
    directory.read_entry("a")
    directory.write_entry("d", bytes(8000))
    directory.write_entry("oversized", bytes(10**5))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


def test_concurrent_writers_never_expose_a_partial_entry(tmp_path):
    payloads = [bytes([value]) * 10**5 for value in range(40)]

    def write_and_read(payload):
        CacheDirectory(tmp_path).write_entry("key", payload)
        return CacheDirectory(tmp_path).read_entry("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, payloads)) <= set(payloads)
    assert len(list(tmp_path.iterdir())) == 1


def test_threads_that_need_one_kernel_trace_it_once(monkeypatch):
    monkeypatch.setattr(compiled, "trace_log", [])
    square = Compiled(jnp.square, 0)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(square, [X, jnp.asarray(X)] * 2)), [X * X] * 4)
    assert len(compiled.trace_log) == 1


def test_consumer_compiles_with_its_producer_and_does_not_run(monkeypatch):
    monkeypatch.setattr(compiled, "trace_log", [])
    monkeypatch.setattr(lookahead, "get_cpu_count", lambda: 2)
    square = Compiled(jnp.square, 0)
    negate = Compiled(jnp.negative, 0)
    results = []
    for _ in range(2):
        with lookahead.compile_ahead(lambda shapes: results.append(negate(shapes))):
            squares = square(X)
        assert results == [jax.ShapeDtypeStruct(X.shape, X.dtype)]
        assert len(compiled.trace_log) == 2
        assert_array_equal(negate(squares), -X * X)


def test_outer_lookahead_starts_once_the_inner_one_compiles(monkeypatch):
    monkeypatch.setattr(lookahead, "get_cpu_count", lambda: 2)
    square, negate = Compiled(jnp.square, 0), Compiled(jnp.negative, 0)
    shapes = []
    with (
        lookahead.compile_ahead(shapes.append),
        lookahead.compile_ahead(lambda _: negate(X[:2])),
    ):
        square(X)
    assert shapes == [jax.ShapeDtypeStruct((2,), X.dtype)]


@pytest.mark.parametrize(
    "model", [jaxreg.Linear(), pytest.param(curves.exponential_decay(), marks=pytest.mark.extended)]
)
def test_default_bootstrap_compiles_the_kernels_of_its_interval(monkeypatch, model):
    monkeypatch.setattr(lookahead, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(compiled, "jit_cache", {})
    monkeypatch.setattr(compiled, "trace_log", [])
    x = np.linspace(0.2, 4, 23)
    y = np.random.default_rng(3).normal(0, 0.1, 23) + (x if model.is_linear else 3 * np.exp(-x))
    boot = jaxreg.bootstrap(jaxreg.fit(model, x, y), seed=0)
    kernel_count = len(compiled.trace_log)
    assert boot.method == "calibrated" and np.isfinite(boot.interval()).all()
    assert len(compiled.trace_log) == kernel_count


SCRIPT = """
import sys, jax, numpy as np
settings = dict(jax.config.values)
import jaxreg
from jaxreg.engine.compiled import Compiled
events = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, duration, fun_name="", **_: events.append(fun_name)
)
x = np.arange(12.0)
fit = jaxreg.fit(jaxreg.Linear(), x, np.sin(x))
print(jaxreg.bootstrap(fit, 50, seed=0).draws.tobytes().hex())
print(Compiled(jax.lax.linalg.cholesky, 0)(np.diag([4.0, 9.0])).tolist())
assert settings.items() <= jax.config.values.items()
print(any("run_kernel" in name for name in events))
"""


def test_second_process_repeats_the_results_without_tracing(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", SCRIPT],
            env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
            cwd=Path(jaxreg.__file__).parents[1],
            capture_output=True,
            check=True,
            text=True,
        ).stdout.splitlines()
        for _ in range(2)
    )
    # The Cholesky factor needs LAPACK, which JAX loads only when it lowers a call.
    assert first[1:] == ["[[2.0, 0.0], [0.0, 3.0]]", "True"]
    assert second == [*first[:2], "False"]
