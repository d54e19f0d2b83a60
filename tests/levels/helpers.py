"""Simulated decays at several levels, and the same global fit written as one ordinary curve."""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxreg


def compute_decay(t, amplitude, rate, offset):
    return amplitude * jnp.exp(-rate * t) + offset


DECAY = jaxreg.Curve(compute_decay, {"amplitude": 1, "rate": 1, "offset": 0})


def make_decays(sizes, sd=0.1, seed=0):
    """Return a table whose levels are interleaved, each in the order of its times."""
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(len(sizes)), sizes)
    t = np.concatenate([np.linspace(0, 5, size) for size in sizes])
    mean = (4 + codes % 5) * np.exp(-0.8 * t) + 2 + 0.1 * (codes % 3)
    noise = np.broadcast_to(sd, len(sizes))[codes] * rng.normal(size=len(t))
    table = pd.DataFrame({"t": t, "y": mean + noise, "run": codes, "mean": mean})
    return table.sort_values("t", kind="stable", ignore_index=True)


def fit_decays(table, model=DECAY, shared="rate", **arguments):
    return jaxreg.fit(model, "t", "y", data=table, by="run", shared=shared, **arguments)


def _compute_three_decays(x, a0, a1, a2, rate, c0, c1, c2):
    level = x[:, 1].astype(int)
    return (
        jnp.stack([a0, a1, a2])[level] * jnp.exp(-rate * x[:, 0]) + jnp.stack([c0, c1, c2])[level]
    )


def fit_as_one_curve(table, settings=None, **arguments):
    """Fit three levels by the code of an ordinary curve, which has no block structure."""
    model = jaxreg.Curve(_compute_three_decays, [4, 5, 6, 0.8, 2, 2, 2], **(settings or {}))
    return jaxreg.fit(model, ["t", "run"], "y", data=table, **arguments)
