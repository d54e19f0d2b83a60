"""Invariants of the engine: seeds, precision, compilation, memory, progress and Ctrl-C."""

import _thread  # noqa: PLC2701
import operator
import signal
import subprocess
import sys
import threading
import tracemalloc
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

import jaxreg
from jaxreg import Linear
from jaxreg.engine import chunks, compiled, devices, elements, launch, progress, random
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.engine.run import map_batched
from jaxreg.engine.samplers import ReplaySampler, fill_blocks_cummax, fill_blocks_scan
from jaxreg.numerics.blas import limit_blas_threads
from jaxreg.numerics.stacks import get_dataset
from tests.helpers import SCHEMES, fit_least_squares, make_groups, make_regression_data

KEY = np.array([123, 4_000_000_000], np.uint32)


@pytest.fixture
def fit():
    return jaxreg.fit(Linear(), *make_regression_data())


def test_generator_is_threefry():
    counters = np.arange(10, dtype=np.uint32) * 400_000_000
    actual = np.concatenate(random.compute_threefry(KEY, counters[:5], counters[5:]))
    assert_array_equal(actual, threefry_2x32(KEY, counters))


@pytest.mark.parametrize("limit", [2, 7, 1000, 3_000_000])
def test_integers_are_uniform_and_independent_within_a_word(limit):
    with jax.enable_x64(True):
        layout = get_dataset(random.IntegerLayout.from_count(420_000, limit), 0)
        integers = np.asarray(random.draw_integers(KEY, layout, limit))[:420_000]
    bin_count = min(limit, 10)
    digits = integers.astype(int).reshape(int(42 / np.log2(limit)) or 1, -1) * bin_count // limit
    assert integers.min() >= 0 and integers.max() < limit
    assert scipy.stats.chisquare(np.bincount(digits.ravel())).pvalue > 1e-3
    if len(digits) > 1:
        assert scipy.stats.chisquare(np.bincount(digits[-1] * bin_count + digits[-2])).pvalue > 1e-3


@given(st.integers(1, 40) | st.integers(321, 384))
def test_integers_are_the_digits_of_threefry_words_for_any_padding(count):
    digit_count = min(count, int(42 / np.log2(max(count, 2))))
    word_count = -(-count // digit_count)
    halves = random.compute_threefry(KEY, np.zeros(400, np.uint32), np.arange(400, dtype=np.uint32))
    words = [int(high) << 32 | int(low) for high, low in np.transpose(halves)[:word_count]]
    expected = [
        (word * count**k % 2**64 * count) >> 64 for k in range(digit_count) for word in words
    ]
    with jax.enable_x64(True):
        integers, counts = draw_integers_and_counts(
            get_dataset(random.IntegerLayout.from_count(count), 0), count
        )
    assert_array_equal(np.asarray(integers)[:count], expected[:count])
    assert_array_equal(counts, np.bincount(expected[:count], minlength=len(counts)))


@pytest.mark.parametrize("fill_blocks", [fill_blocks_scan, fill_blocks_cummax])
def test_block_indices_increment_from_their_starts_and_wrap_around(fill_blocks):
    starts = np.array([3, -1, -1, -1, 0, 2, -1, 4, -1], np.int32)
    assert_array_equal(jax.jit(fill_blocks)(starts, np.int32(5)), [3, 4, 0, 1, 0, 2, 3, 4, 0])


@jax.jit
def draw_integers_and_counts(layout, count):
    return random.draw_integers(KEY, layout, count), random.draw_multinomial(KEY, layout, "uint8")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_seeded_draws_do_not_depend_on_chunk_size_or_thread_count(monkeypatch, scheme):
    fit = jaxreg.fit(Linear(), *make_regression_data(), groups=make_groups(scheme))
    expected = jaxreg.bootstrap(fit, 3000, scheme=scheme, seed=5).draws
    monkeypatch.setattr(devices, "get_cpu_count", lambda: 5)
    prefix = jaxreg.bootstrap(fit, 100, scheme=scheme, seed=jax.random.key(5), batch_size=7)
    assert_allclose(prefix.draws, expected[:100], rtol=1e-12)
    assert not np.allclose(jaxreg.bootstrap(fit, 100, scheme=scheme, seed=6).draws, prefix.draws)


def test_draws_of_a_stack_do_not_depend_on_chunk_size(rng):
    stack = jaxreg.fit_many(Linear(), rng.normal(size=(7, 30)), rng.normal(size=(7, 30)))
    first, second = (
        jaxreg.bootstrap(stack, 300, scheme="pairs", seed=0, batch_size=k) for k in (9, 750)
    )
    assert_allclose(first.draws, second.draws, atol=1e-13)


def test_a_generated_seed_is_recorded(fit):
    first = jaxreg.bootstrap(fit, 50)
    second = jaxreg.bootstrap(fit, 50)
    assert first.seed != second.seed
    assert_array_equal(jaxreg.bootstrap(fit, 50, seed=first.seed).draws, first.draws)


@pytest.mark.extended
def test_working_memory_does_not_grow_with_the_resamples():
    fit = jaxreg.fit(Linear(), *make_regression_data(n=2000))
    jaxreg.bootstrap(fit, 10, seed=0)
    tracemalloc.start()
    boot = jaxreg.bootstrap(fit, 50_000, seed=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * boot.draws.nbytes + 2**20
    cpu_group = devices.DeviceGroup.from_devices(jax.devices("cpu")[:1])
    cost = chunks.KernelCost(value_count=10**7, memory_bytes=8 * 10**7, min_group_size=250)
    shape, thread_count = chunks.plan_chunks(cpu_group, 1, cost, None)
    assert thread_count * shape.replicate_count * cost.memory_bytes <= 2**29


def test_jaxreg_changes_no_global_setting_and_imports_no_optional_library():
    code = """
import os, sys, jax, numpy
def get_settings():
    return dict(jax.config.values), numpy.geterr(), numpy.get_printoptions(), dict(os.environ)
before = get_settings()
import jaxreg
x, y, _ = jaxreg.datasets.noisy_line()
assert jaxreg.bootstrap(jaxreg.fit(jaxreg.Linear(), x, y)).interval().dtype == numpy.float64
assert get_settings() == before and jax.numpy.ones(1).dtype == numpy.float32
assert not {"pandas", "matplotlib", "tqdm", "formulaic", "sklearn"} & set(sys.modules)
if sys.version_info >= (3, 15):
    assert not {"jaxreg.bayes", "jaxreg.models.gp", "jaxreg.studies"} & set(sys.modules)
assert set(jaxreg.__all__) <= set(dir(jaxreg)) and all(getattr(jaxreg, n) for n in jaxreg.__all__)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_blas_threads_are_restored_even_when_calls_overlap():
    before = threadpool_info()
    first = limit_blas_threads()
    second = limit_blas_threads()
    first.__enter__()
    second.__enter__()
    assert 1 in {library["num_threads"] for library in threadpool_info()}
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert threadpool_info() == before


def test_progress_bar_appears_only_on_long_runs(monkeypatch, capsys):
    bar = progress.Progress(10, True)
    bar.update(5)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "DELAY_SECONDS", -1)
    for show, expected in [(None, False), (False, False), (True, True)]:
        bar = progress.Progress(10, show)
        bar.update(5)
        bar.close()
        assert ("refits" in capsys.readouterr().err) == expected


def test_ctrl_c_stops_a_run_before_its_next_chunk(monkeypatch, request, fit):
    # A shell's background jobs start with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    started_threads = []
    release_event = threading.Event()
    launch_chunks = ReplicateBatch.launch_chunks

    def interrupt_first_chunk(self, program, shape, device_chunks):
        started_threads.append(threading.current_thread())
        if device_chunks[0].replicates.start == 0:
            _thread.interrupt_main()
        release_event.wait(timeout=10)
        return launch_chunks(self, program, shape, device_chunks)

    monkeypatch.setattr(ReplicateBatch, "launch_chunks", interrupt_first_chunk)
    with pytest.raises(KeyboardInterrupt):
        jaxreg.bootstrap(fit, 100_000, scheme="pairs")
    release_event.set()
    for thread in list(started_threads):
        thread.join()
    assert len(started_threads) <= max(devices.get_cpu_count(), 2)


def test_many_wide_refits_on_all_cores_equal_least_squares(rng):
    # Systems this large go to LAPACK, which must not be batched across XLA's threads.
    x, y = make_regression_data(300, 30)
    indices = rng.integers(300, size=(1500, 300))
    boot = jaxreg.bootstrap(jaxreg.fit(jaxreg.Linear(), x, y), indices=indices)
    assert np.isfinite(boot.interval(method="studentized")).all()
    assert_allclose(boot.draws[-1], fit_least_squares(x[indices[-1]], y[indices[-1]]), rtol=1e-9)


def apply_affine_map(operand, replicate):
    return operand[0] + operand[1] * replicate


def run_table_of_replicates(shape, batch_size, is_shared):
    """Return the engine's outputs for a table of replicates, and NumPy's."""
    table = np.arange(np.prod(shape) * 2.0).reshape(*shape, 2)[: 1 if is_shared else None]
    # One length of table lets all the shapes share compiled code.
    padded_table = np.pad(table, ((0, 0), (0, 12 - shape[1]), (0, 0)))
    operand = np.arange(shape[0]) * 1000.0, np.array([3.0])

    cost = chunks.KernelCost(value_count=2, memory_bytes=16, min_group_size=1)
    batch = ReplicateBatch(
        ReplaySampler(padded_table), operand, KEY, shape, cost, batch_size, is_count_fixed=True
    )
    return map_batched(apply_affine_map, batch).mT, operand[0][:, None, None] + 3 * table


@given(st.integers(1, 45), st.integers(1, 12), st.booleans())
def test_every_replicate_is_paired_with_its_data_set(n_datasets, n_replicates, is_shared):
    assert_array_equal(*run_table_of_replicates((n_datasets, n_replicates), 100, is_shared))


def test_stacks_of_any_length_share_a_few_compilations(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_KERNELS", 10**6)
    before = len(compiled.trace_log)
    for n_datasets in range(2, 130):
        run_table_of_replicates((n_datasets, 5), 100, False)
    assert len(compiled.trace_log) - before <= 3


def mock_out_of_memory(
    monkeypatch,
    module,
    get_size,
    max_size,
    error_type=jax.errors.JaxRuntimeError,
):
    """Raise XLA's out-of-memory error on calls above `max_size`. Return the sizes of all calls."""
    get_compiled = module.get_compiled
    sizes = []

    def run_or_raise(setting, *arguments):
        sizes.append(get_size(*arguments))
        if sizes[-1] > max_size:
            raise error_type("RESOURCE_EXHAUSTED: Out of memory allocating 9 GiB.")
        return get_compiled(setting)(*arguments)

    monkeypatch.setattr(module, "get_compiled", lambda setting: partial(run_or_raise, setting))
    return sizes


def get_chunk_size(program, tuning, shape, *_):
    return shape.dataset_count * shape.replicate_count


@pytest.mark.parametrize("error_type", [jax.errors.JaxRuntimeError, ValueError])
def test_running_out_of_memory_halves_the_chunk_and_keeps_the_draws(monkeypatch, fit, error_type):
    expected = jaxreg.bootstrap(fit, 3000, scheme="pairs", seed=5).draws
    sizes = mock_out_of_memory(monkeypatch, launch, get_chunk_size, 7, error_type)
    actual = jaxreg.bootstrap(fit, 500, scheme="pairs", seed=5, batch_size=25)
    assert_allclose(actual.draws, expected[:500], rtol=1e-12)
    assert set(sizes) == {25, 13, 7} and sizes.count(25) <= devices.get_cpu_count()
    mock_out_of_memory(monkeypatch, launch, get_chunk_size, 3)
    assert_array_equal(*run_table_of_replicates((23, 7), 100, False))
    mock_out_of_memory(monkeypatch, launch, get_chunk_size, 0)
    with pytest.raises(MemoryError, match="one fit at a time"):
        jaxreg.bootstrap(fit, 50)


def test_running_out_of_memory_halves_batched_maps_and_batches_of_chains(monkeypatch):
    sizes = mock_out_of_memory(monkeypatch, elements, get_chunk_size, 2, ValueError)
    x = np.arange(50.0)
    batch = elements.ElementBatch((x, np.array([3.0])), x, elements.ElementCost(8, group_size=8))
    assert_array_equal(map_batched(apply_affine_map, batch), 4 * x)
    assert set(sizes) == {8, 4, 2}
    monkeypatch.undo()
    line_fit = jaxreg.fit(Linear(), *make_regression_data())
    expected = jaxreg.posterior(line_fit, seed=0).draws
    sizes = mock_out_of_memory(monkeypatch, elements, get_chunk_size, 2)
    assert_allclose(jaxreg.posterior(line_fit, seed=0).draws, expected, rtol=1e-10)
    assert set(sizes) == {1, 4, 2}


def test_other_device_errors_are_not_retried_as_out_of_memory():
    with pytest.raises(jax.errors.JaxRuntimeError, match="batch size 8"):
        devices.check_can_shrink(jax.errors.JaxRuntimeError("INTERNAL: at batch size 8"), 8)


def test_chunks_fit_the_gpu_with_the_least_free_memory():
    def make_mock_gpu(**stats):
        return SimpleNamespace(platform="gpu", memory_stats=lambda: stats or None)

    def get_planned_bytes(*gpus):
        cost = chunks.KernelCost(value_count=1000, memory_bytes=10**6, min_group_size=250)
        shape, thread_count = chunks.plan_chunks(
            devices.DeviceGroup.from_devices(gpus), 1, cost, None
        )
        return thread_count * shape.replicate_count * cost.memory_bytes

    idle_gpu, busy_gpu = (make_mock_gpu(bytes_limit=80e9, bytes_in_use=used) for used in (0, 78e9))
    assert (
        2e9 < get_planned_bytes(idle_gpu) < 80e9
        and 2e8 < get_planned_bytes(idle_gpu, busy_gpu) < 2e9
    )
    assert 0 < get_planned_bytes(make_mock_gpu()) < 2**30


def test_old_compiled_code_is_released(monkeypatch):
    for name, value in {"MAX_KERNELS": 3, "trace_log": [], "jit_cache": {}}.items():
        monkeypatch.setattr(compiled, name, value)
    add = compiled.Compiled(operator.add, 1)
    get_executables = jax.devices()[0].client.live_executables
    before = len(get_executables())
    for value in range(7):
        assert int(add(value, 1)) == value + 1
        assert len(get_executables()) <= before + 3
