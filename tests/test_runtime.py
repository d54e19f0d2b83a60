"""Contexts in which JAX cannot run as usual: forks, traces and changed XLA options."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxreg
from jaxreg.engine import compiled
from tests.helpers import make_regression_data

FORK_SCRIPT = """
import os, signal, sys, warnings
import jax, numpy as np
warnings.simplefilter("ignore")
x = np.linspace(1, 3, 20)
y = 2 * x + np.cos(x * 50)

def simulate_line(key, scenario):
    return x, y + jax.random.normal(key, x.shape)

def run_in_child(label, call):
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    signal.alarm(60)
    import jaxreg
    try:
        call(jaxreg, jaxreg.fit(jaxreg.Linear(), x, y))
        print(label, "ran", flush=True)
    except RuntimeError as error:
        print(label, "raised" if '"spawn"' in str(error) else error, flush=True)
    os._exit(0)

run_bootstrap = lambda jaxreg, fit: jaxreg.bootstrap(fit, 9, scheme="residual")
run_in_child("before_jax", run_bootstrap)
jax.numpy.ones(3).block_until_ready()
run_in_child("late_import", run_bootstrap)
import jaxreg
boot = run_bootstrap(jaxreg, jaxreg.fit(jaxreg.Linear(), x, y))
calls = {
    "derive": lambda jaxreg, fit: boot.derive(lambda p: jax.numpy.exp(p["x"])),
    "loo": lambda jaxreg, fit: jaxreg.loo(fit).scores(),
    "bootstrap": run_bootstrap,
    "posterior": lambda jaxreg, fit: jaxreg.posterior(fit),
    "curve": lambda jaxreg, fit: jaxreg.fit(jaxreg.Curve(lambda x, a: a * x, [1]), x, y),
    "gp": lambda jaxreg, fit: jaxreg.fit(jaxreg.GP(), x, y),
    "study": lambda jaxreg, fit: jaxreg.study(
        simulate_line, {"line": jaxreg.Linear()}, truth={"x": 2}
    ),
}
for label, call in calls.items():
    run_in_child(label, call)
"""


def run_script(source):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="A late import is detected only on Linux.")
def test_child_forked_after_jax_raises_only_in_calls_that_would_deadlock():
    outcomes = dict(line.split(" ", 1) for line in run_script(FORK_SCRIPT).splitlines())
    raising_calls = ("late_import", "bootstrap", "posterior", "curve", "gp", "study", "derive")
    assert outcomes == {"before_jax": "ran", "loo": "ran"} | dict.fromkeys(raising_calls, "raised")


@pytest.mark.parametrize("entry_point", [jaxreg.bootstrap, jaxreg.posterior, jaxreg.check_coverage])
def test_call_inside_jit_raises_an_error_with_the_remedy(entry_point):
    fit = jaxreg.fit(jaxreg.Linear(), *make_regression_data())
    for seed in (0, jax.random.key(0)):
        with pytest.raises(TypeError, match="outside the transformed function"):
            jax.jit(partial(entry_point, fit, seed=seed))()


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
@pytest.mark.parametrize("argument", ["x", "y", "weights", "groups", "seed", "new_x"])
def test_traced_argument_raises_an_error_with_the_remedy(transform, argument):
    x, y = make_regression_data(d=1)

    def call_with_tracer(traced):
        if argument == "seed":
            key = jax.random.key(traced.sum().astype(int))
            return jaxreg.bootstrap(jaxreg.fit(jaxreg.Linear(), x, y), seed=key)
        if argument == "new_x":
            return jaxreg.fit(jaxreg.Linear(), x, y).predict(traced)
        return jaxreg.fit(jaxreg.Linear(), **{"x": x, "y": y} | {argument: traced})

    with pytest.raises(TypeError, match="outside the transformed function"):
        transform(call_with_tracer)(jnp.ones((2, 40) if transform is jax.vmap else 40))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_tracer_in_a_table_or_a_closure_raises_an_error_with_the_remedy(transform):
    x, y = make_regression_data(d=1)
    boot = jaxreg.bootstrap(jaxreg.fit(jaxreg.Linear(), x, y), 9, scheme="residual", seed=0)
    calls = [
        lambda z: jaxreg.fit(jaxreg.Linear("y ~ x"), data={"x": x.ravel(), "y": z * y}),
        lambda z: jaxreg.fit(jaxreg.Curve(lambda x, a: a * x * z, [1]), x, y),
        lambda z: boot.derive(lambda p: z * p["intercept"]),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="outside the transformed function"):
            transform(call)(1.0)


@pytest.mark.parametrize(
    "options",
    [{"xla_removed_option": 1, "xla_renamed_option": 2}, {"xla_cpu_prefer_vector_width": "wide"}],
)
def test_compiler_option_that_xla_rejects_is_omitted(monkeypatch, options):
    monkeypatch.setattr(compiled, "rejected_options", set())
    monkeypatch.setattr(compiled, "jit_cache", {})
    square = compiled.Compiled(jnp.square, 0, options | {"xla_backend_optimization_level": 1})
    assert_array_equal(square(np.arange(3)), [0, 1, 4])
    assert compiled.rejected_options == set(options)
