"""`map_batched` and `iterate_batched` give NumPy's results under a CPU's plan and under a GPU's."""

import pickle
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg.draws.moments import compute_mean_and_covariance, compute_mean_and_sd
from jaxreg.draws.quantiles import compute_quantile_limits
from jaxreg.engine.arrays import DeviceArray
from jaxreg.engine.chunks import KernelCost
from jaxreg.engine.devices import DeviceGroup, track_devices
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.random import NO_KEY
from jaxreg.engine.replicates import ReplicateBatch
from jaxreg.engine.run import iterate_batched, map_batched
from jaxreg.engine.samplers import ReplaySampler
from tests.engine.helpers import use_gpu_plan


@dataclass(frozen=True)
class CollatzSolver:
    """Counts the steps of the Collatz map to 1, which vary widely, plus the data set's offset."""

    def initialize(self, offset, start):
        return start, jnp.zeros((), int)

    def advance(self, offset, start, state):
        value, step_count = state
        is_active = value > 1
        value = jnp.where(value % 2, 3 * value + 1, value // 2)
        return jnp.where(is_active, value, 1), step_count + is_active

    def is_done(self, state):
        return state[0] <= 1

    def finalize(self, offset, start, state):
        return offset + state[1]


def count_collatz_steps(value):
    step_count = 0
    while value > 1:
        value = 3 * value + 1 if value % 2 else value // 2
        step_count += 1
    return step_count


def multiply_values(operand, member):
    return operand * member


@pytest.fixture(params=["cpu", "gpu"], scope="module")
def plan(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "gpu":
            use_gpu_plan(patch)
        yield request.param


@given(starts=st.lists(st.integers(1, 500), min_size=2, max_size=60))
def test_each_element_iterates_to_its_own_end(plan, starts):
    offsets = np.array([0, 1000, 2000])
    datasets = np.arange(len(starts)) % 3
    batch = ElementBatch(offsets, np.array(starts), ElementCost(8, 4, 5), datasets)
    actual = iterate_batched(CollatzSolver(), batch)
    assert isinstance(actual, DeviceArray) == (plan == "gpu")
    assert_array_equal(actual, offsets[datasets] + list(map(count_collatz_steps, starts)))


def make_replicate_batch(table, operand):
    cost = KernelCost(value_count=2, memory_bytes=16, min_group_size=1)
    return ReplicateBatch(
        ReplaySampler(table), operand, NO_KEY, table.shape[:2], cost, batch_size=10
    )


def test_chunks_of_replicates_are_joined_or_summed(plan, rng):
    table = rng.normal(size=(3, 23, 2))
    operand = np.array([1.0, 2, 3])
    expected = (operand[:, None, None] * table).mT
    batch = make_replicate_batch(table, operand)
    outputs = map_batched(multiply_values, batch)
    assert_array_equal(pickle.loads(pickle.dumps(outputs)), expected)
    assert_array_equal(
        map_batched(multiply_values, batch.select_replicates(slice(4, 15))), expected[..., 4:15]
    )
    sums = map_batched(multiply_values, batch, reduction=multiply_values)
    assert_allclose(sums, operand[:, None] * expected.sum(axis=-1))


def test_outputs_beyond_the_memory_budget_go_to_the_host(monkeypatch, rng):
    use_gpu_plan(monkeypatch)
    monkeypatch.setattr(DeviceGroup, "memory_budget", 1000)
    table = rng.normal(size=(3, 23, 2))
    outputs = map_batched(multiply_values, make_replicate_batch(table, np.array([1.0, 2, 3])))
    assert isinstance(outputs, np.ndarray)
    assert_array_equal(outputs[2], 3 * table[2].T)


@pytest.mark.parametrize(("count", "is_on_gpu"), [(5, False), (50, True)])
def test_a_small_job_runs_on_the_cpu(monkeypatch, count, is_on_gpu):
    use_gpu_plan(monkeypatch, min_job_bytes=100)
    batch = ElementBatch(np.ones(1), np.arange(count * 1.0), ElementCost(8, 8))
    with track_devices() as get_device_name:
        outputs = map_batched(multiply_values, batch)
    assert isinstance(outputs, DeviceArray) == is_on_gpu
    assert batch.device_group.tuning.is_host != is_on_gpu
    assert get_device_name() == "cpu"


def test_summaries_on_the_device_equal_those_on_the_host(monkeypatch, rng):
    use_gpu_plan(monkeypatch)
    table = rng.normal(size=(3, 23, 2))
    table[0, :2] = np.nan
    table[1] = np.nan
    on_device = map_batched(multiply_values, make_replicate_batch(table, np.array([1.0, 2, 3])))
    on_host = np.asarray(on_device)
    origin = np.ones((3, 2))
    for summarize in (
        lambda draws: compute_quantile_limits(draws, np.array([0.1, 0.8]), True),
        lambda draws: compute_quantile_limits(draws, np.array([0.1, 0.8]), False),
        lambda draws: compute_mean_and_sd(draws, origin),
        lambda draws: compute_mean_and_covariance(draws, origin),
    ):
        for actual, expected in zip(summarize(on_device), summarize(on_host), strict=True):
            assert_allclose(actual, expected, rtol=1e-12)
