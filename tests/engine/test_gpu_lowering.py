"""Every batched kernel is lowered for CUDA, in a GPU's chunks, and its program is checked.

That needs no GPU and no compilation. `DeviceGroup` is patched to report a GPU, and each kernel is
mocked to return arbitrary numbers of the right shape, so that a call proceeds to its next kernel.
"""

import contextlib
import inspect
import math
import re
from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import GP, Linear, kernels
from jaxreg.bayes import SamplingError, sampling
from jaxreg.engine.compiled import Compiled
from jaxreg.engine.devices import DeviceGroup
from jaxreg.families import Binomial, Huber, Poisson, Quantile, StudentT
from jaxreg.means.traced import TracedCurve
from jaxreg.splits import KFold
from tests.engine.helpers import run_small_study, use_gpu_plan
from tests.helpers import SCHEMES, make_groups, make_regression_data

pytestmark = pytest.mark.extended

# Small enough that memory, and not the largest size of chunk, is what limits a chunk.
BUDGET_BYTES = 2**25
N = 300
X, Y = make_regression_data(N, 1)
COUNTS = (Y**2).round()
CURVE = jaxreg.Curve(lambda x, a, b, c: a + b * jnp.tanh(c * x), [1, 9, 0.1])
FLOAT32_PRODUCT_PATTERN = r"stablehlo\.dot_general.*f32>.*"
FIXED_KERNEL = kernels.RBF(fixed={"length_scale": 1, "amplitude": 1})
ITERATIVE_MODELS = {
    "curve": (CURVE, {}),
    "robust curve": (jaxreg.Curve(CURVE.f, [1, 9, 0.1], family=StudentT()), {}),
    "errors in x": (CURVE, {"sigma": 1, "sigma_x": 0.1}),
    "line with errors in x": (Linear(), {"sigma": 1, "sigma_x": 0.1}),
    "Huber": (Linear(family=Huber()), {}),
    "StudentT": (Linear(family=StudentT()), {}),
    "Quantile": (Linear(family=Quantile()), {}),
    "Binomial": (Linear(family=Binomial()), {"trials": 100}),
    "Poisson": (Linear(family=Poisson()), {}),
}


def find_faults(program, allow_float32=False):
    """Return an example of each construct in `program` that would be wrong or slow on a GPU."""
    arrays = set(re.findall(r"tensor<((?:\d+x)+)[a-z]+(\d+)>", program))
    sizes = {
        f"{dims}{bits} bits": math.prod(map(int, dims[:-1].split("x"))) * max(int(bits) // 8, 1)
        for dims, bits in arrays
    }
    products = re.findall(FLOAT32_PRODUCT_PATTERN, program)
    matches_by_fault = {
        "callback": re.findall(r"@\w*callback", program),
        # These have no batched kernel for tall matrices, and SVD reserves n by n for each.
        "QR or SVD": re.findall(r"@\w*(?:geqrf|geqp3|orgqr|gesvd|gesdd)\w*", program),
        "memory": [shape for shape, size in sizes.items() if size > BUDGET_BYTES],
        "float32": [] if allow_float32 else re.findall(r"tensor<\w*f32>", program),
        "TF32": [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line],
    }
    return {name: matches[0] for name, matches in matches_by_fault.items() if matches}


def is_summary(static_argument):
    return inspect.isfunction(static_argument)


def evaluates_curve(program):
    """A fit checks the values of its curve, so those must be real."""
    return isinstance(getattr(getattr(program, "kernel", None), "curve", None), TracedCurve)


class MockGPU:
    """Replaces the execution of compiled kernels, and records their CUDA programs."""

    def __init__(self):
        self._rng = np.random.default_rng(0)
        self._programs = None
        self._first_only = False

    def run_kernel(self, jitted, *arguments):
        if is_summary(arguments[0]) or (self._programs is None and evaluates_curve(arguments[0])):
            return jitted(*arguments)
        traced = jitted.trace(*arguments)
        if self._programs is not None:
            if traced.jaxpr not in self._programs:
                self._programs[traced.jaxpr] = traced.lower(lowering_platforms=("cuda",)).as_text()
            if self._first_only:
                raise InterruptedError
        return jax.tree.map(self._make_output, traced.out_info)

    def _make_output(self, array):
        # Every status is a success, and no refit is flagged for the fallback solver.
        if array.dtype.kind != "f":
            return jax.device_put(np.zeros(array.shape, array.dtype))
        return jax.device_put(self._rng.uniform(0.5, 1, array.shape).astype(array.dtype))

    def check_programs(self, call, *, first_only=False, allow_float32=False):
        """Check and return the programs of `call`: all, or only the first if `first_only`."""
        self._programs = {}
        self._first_only = first_only
        with pytest.raises(InterruptedError) if first_only else contextlib.nullcontext():
            call()
        programs = list(self._programs.values())
        self._programs = None
        assert programs, "The call ran no kernel."
        assert [find_faults(program, allow_float32) for program in programs] == [{}] * len(programs)
        return programs


@pytest.fixture
def gpu(monkeypatch):
    gpu = MockGPU()
    use_gpu_plan(monkeypatch)
    monkeypatch.setattr(DeviceGroup, "memory_budget", BUDGET_BYTES)
    monkeypatch.setattr(DeviceGroup, "thread_count", 1)
    monkeypatch.setattr(
        Compiled, "__call__", lambda self, *args: gpu.run_kernel(self.get_jitted(), *args)
    )
    return gpu


def make_stack(count, n=N, d=1):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, n, d)), rng.poisson(3, (count, n))


@pytest.mark.parametrize(
    ("fault", "kernel", "dtype"),
    [
        ("callback", lambda a: jax.pure_callback(np.sin, a, a, vmap_method="sequential"), float),
        ("QR or SVD", jnp.linalg.qr, float),
        ("QR or SVD", lambda a: jnp.linalg.lstsq(a, a[:, 0])[0], float),
        ("memory", lambda a: (a @ a.T).sum(), float),
        ("float32", lambda a: a.astype("float32") + 1, float),
        ("TF32", lambda a: a.T @ a, "float32"),
    ],
)
def test_each_check_finds_an_injected_fault(gpu, fault, kernel, dtype):
    matrices = np.ones((100, N if fault == "memory" else 40, 3), dtype)
    # Without a GPU, JAX itself raises when it lowers a callback for CUDA.
    expected_error = pytest.raises(
        (AssertionError, ValueError), match=f"{fault}|lowering platform cuda"
    )
    with jax.enable_x64(True), expected_error:
        gpu.check_programs(
            lambda: Compiled(jax.vmap(kernel), 0)(matrices), allow_float32=dtype == "float32"
        )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_and_its_studentized_interval(gpu, scheme):
    fit = jaxreg.fit(Linear(), X, Y, groups=make_groups(scheme, N))
    gpu.check_programs(
        lambda: jaxreg.bootstrap(fit, 99, scheme=scheme).record.build_table(method="studentized")
    )


def test_the_double_bootstrap_and_classical_errors(gpu):
    boot = jaxreg.bootstrap(jaxreg.fit(Linear(), X[:40], Y[:40]), 99, scheme="pairs")
    gpu.check_programs(lambda: boot.interval(method="studentized", covariance="classical"))
    gpu.check_programs(lambda: boot.interval(method="calibrated"))


@pytest.mark.parametrize(("n", "d"), [(300, 30), (300, 140), (20_000, 9)])
def test_wide_and_tall_designs(gpu, n, d):
    fit = jaxreg.fit(Linear(ridge=1), *make_regression_data(n, d))
    gpu.check_programs(
        lambda: jaxreg.bootstrap(fit, 99, scheme="pairs").interval(method="studentized")
    )


@pytest.mark.parametrize(
    ("scheme", "d"), [("pairs", 1), ("pairs", 140), ("cluster", 1), ("residual", 1)]
)
def test_float32_products_are_not_rounded_to_tf32(gpu, scheme, d):
    fit = jaxreg.fit(Linear(), *make_regression_data(N, d), groups=make_groups(scheme, N))
    resample = partial(jaxreg.bootstrap, fit, 99, scheme=scheme, precision="float32")
    programs = gpu.check_programs(
        lambda: resample().interval(method="studentized"), allow_float32=True
    )
    assert re.search(FLOAT32_PRODUCT_PATTERN, programs[0])


def test_strata_and_replayed_resamples(gpu):
    fit = jaxreg.fit(Linear(), X, Y)
    indices = np.arange(5 * N).reshape(5, N) % 7
    gpu.check_programs(lambda: jaxreg.bootstrap(fit, 99, scheme="pairs", strata=np.arange(N) % 2))
    gpu.check_programs(lambda: jaxreg.bootstrap(fit, indices=indices))


def test_resamples_and_folds_of_a_stack(gpu):
    fits = jaxreg.fit_many(Linear(), *make_stack(500, d=9))
    gpu.check_programs(lambda: jaxreg.bootstrap(fits, 99, scheme="pairs"))
    gpu.check_programs(lambda: jaxreg.cross_validate(fits, KFold(5), seed=0))


@pytest.mark.parametrize("name", ITERATIVE_MODELS)
def test_each_iterative_solver_under_new_weights_and_new_noise(gpu, name):
    model, options = ITERATIVE_MODELS[name]
    fit = jaxreg.fit(model, X, COUNTS, **options)
    for scheme in ("pairs", "wild" if name == "Quantile" else "parametric"):
        gpu.check_programs(partial(jaxreg.bootstrap, fit, 99, scheme=scheme))


def test_curve_errors_folds_and_predictions(gpu):
    fit = jaxreg.fit(CURVE, X, Y)
    boot = jaxreg.bootstrap(fit, 99, scheme="wild")
    gpu.check_programs(lambda: boot.interval(method="studentized"))
    gpu.check_programs(lambda: boot.predict(X, method="percentile").confidence_band())
    gpu.check_programs(lambda: jaxreg.loo(fit))
    correlated = jaxreg.fit(CURVE, X, Y, cov=np.eye(N) + 0.1)
    gpu.check_programs(lambda: jaxreg.cross_validate(correlated, KFold(5), seed=0))


@pytest.mark.parametrize(("model", "d"), [(CURVE, 1), (Linear(family=Poisson()), 19)])
def test_iterative_fits_of_a_stack_and_their_linearizations(gpu, model, d):
    gpu.check_programs(lambda: jaxreg.fit_many(model, *make_stack(1000, d=d)))


@pytest.mark.extended
def test_the_state_space_solver(gpu):
    x, y = make_stack(3, 300, 1)
    gpu.check_programs(
        lambda: jaxreg.fit_many(GP(kernels.SHO(), restarts=0), x, y), first_only=True
    )


@pytest.mark.parametrize(("n", "inducing"), [(30, None), (150, None), (150, 20)])
def test_gaussian_processes_small_exact_and_sparse(gpu, n, inducing):
    x, y = make_stack(100, n, 2)
    model = GP(FIXED_KERNEL, inducing=inducing)
    fits = []
    gpu.check_programs(lambda: fits.append(jaxreg.fit_many(model, x, y, sigma=1)))
    gpu.check_programs(lambda: (fits[0].predict(x[:, :9]).covariance(), jaxreg.loo(fits[0])))
    gpu.check_programs(lambda: jaxreg.bootstrap(fits[0], 99), first_only=True)
    gpu.check_programs(lambda: jaxreg.fit_many(GP(inducing=inducing, restarts=0), x, y))


@pytest.mark.parametrize(
    ("model", "options", "postprocess"),
    [
        (Linear(), {}, None),
        (GP(FIXED_KERNEL), {"sigma": 1}, None),
        (Linear(family=Poisson()), {"groups": np.arange(N) % 13}, lambda post: post.group_effects),
        (*ITERATIVE_MODELS["errors in x"], lambda post: post.record.compute_log_likelihood()),
    ],
)
def test_the_samplers_with_batched_chains(gpu, monkeypatch, model, options, postprocess):
    fit = jaxreg.fit(model, X, COUNTS, **options)
    effects = "random" if "groups" in options else None
    sample = partial(jaxreg.posterior, fit, chains=64, draws=100, group_effects=effects)
    gpu.check_programs(sample, first_only=True)
    for is_gaussian in (True, False):
        monkeypatch.setattr(sampling, "find_nearly_gaussian", Mock(return_value=[is_gaussian]))
        gpu.check_programs(sample, first_only=True)
    if postprocess:
        with pytest.raises(SamplingError) as caught:
            sample()
        gpu.check_programs(lambda: postprocess(caught.value.posterior))


@pytest.mark.parametrize("model", [Linear(), Linear(family=Poisson())], ids=repr)
def test_the_kernels_of_random_slopes(gpu, monkeypatch, model):
    fit = jaxreg.fit(model, X, COUNTS, groups=np.arange(N) % 13)
    monkeypatch.setattr(sampling, "find_nearly_gaussian", Mock(return_value=[False]))

    # The mocked kernels return matrices of information that are not positive definite.
    @np.errstate(invalid="ignore")
    def draw_effects():
        with pytest.raises(SamplingError) as caught:
            jaxreg.posterior(fit, chains=64, draws=20, warmup=20, group_effects="1 + x")
        return caught.value.posterior.group_effects

    gpu.check_programs(draw_effects)


def test_study_simulator(gpu):
    gpu.check_programs(run_small_study, first_only=True)
