"""The parts of each exported family agree with one another, and its refits with fresh fits."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from jaxreg.engine.replicates import draw_replicate_table
from jaxreg.families.base import DeviceRows, LikelihoodFamily, ResponseParams
from jaxreg.families.dispersion import DispersionFamily
from jaxreg.families.generative import AdditiveFamily, GenerativeFamily
from jaxreg.families.glm import GLMFamily
from tests.families.registry import list_families, make_data

LINEAR_FAMILIES = list_families()
ALL_FAMILIES = list_families(include_identity=True)
# A link changes only the loss terms, unless it is the identity or bounds the predictor.
REFIT_FAMILIES = {
    (type(family), family.link_function.is_identity, family.max_predictor): family
    for family in reversed(LINEAR_FAMILIES)
}
DRAW_COUNT = 4000
INDICES = np.random.default_rng(1).integers(40, size=(99, 40))


def parametrize_families(families, protocol=jaxreg.families.Family):
    return pytest.mark.parametrize(
        "family", [f for f in families if isinstance(f, protocol)], ids=repr
    )


@cache
def compile_loss_terms(family):
    return jax.jit(family.compute_loss_terms)


def make_rows(family, dispersion=0.3, noise_sd=0.7):
    """Return responses, and the same parameters in their host and device forms."""
    x, y, arguments = make_data(family)
    sizes = arguments.get(family.size_name, np.ones(40)).astype(float)
    weights = arguments.get("weights", np.ones(40)).astype(float)
    mean = 0.25 * np.exp(x[:, 0]) if family.size_name == "trials" else np.exp(1 + 2 * x[:, 0])
    predictor = family.link_function.estimate_predictor(mean)
    nuisance = np.full(len(family.nuisance_names), dispersion)
    params = ResponseParams(
        mean=family.compute_mean(predictor)[None],
        sizes=sizes[None],
        weights=weights[None],
        noise_sd=noise_sd,
        nuisance=tuple(nuisance[:, None, None]),
    )
    return (
        y,
        params,
        DeviceRows(y / sizes, predictor, np.sqrt(sizes * weights), np.array(noise_sd), nuisance),
    )


@parametrize_families(ALL_FAMILIES)
def test_score_is_minus_half_the_derivative_of_the_loss(family):
    rows = make_rows(family)[2]
    step = 1e-6
    with jax.enable_x64(True):
        compute_terms = compile_loss_terms(family)
        terms = compute_terms(rows)
        upper = compute_terms(rows._replace(predictor=rows.predictor + step)).loss
        lower = compute_terms(rows._replace(predictor=rows.predictor - step)).loss
    # Central differences err by about the loss's rounding over the step.
    assert_allclose(
        terms.score, (np.asarray(lower) - np.asarray(upper)) / (4 * step), rtol=1e-6, atol=1e-7
    )
    assert (np.asarray(terms.weight) >= 0).all()


@parametrize_families(ALL_FAMILIES, LikelihoodFamily)
def test_loss_and_numpyro_give_the_log_density(family):
    @jax.jit
    def compute_log_densities(rows, y):
        loss = family.compute_loss_precision(rows) * family.compute_loss_terms(rows).loss
        return family.compute_saturated_log_prob(rows) - loss / 2, family.to_numpyro(rows).log_prob(
            y
        )

    offsets = []
    for dispersion, noise_sd, shift in [(0.3, 0.7, 0), (2.5, 1.9, -0.03), (1e-3, 0.2, -0.06)]:
        y, params, rows = make_rows(family, dispersion, noise_sd)
        rows = rows._replace(predictor=rows.predictor + shift)
        expected = family.compute_log_prob(
            y, params._replace(mean=family.compute_mean(rows.predictor))
        )[0]
        with jax.enable_x64(True):
            from_loss, from_numpyro = compute_log_densities(rows, jnp.asarray(y))
        assert_allclose(from_numpyro, expected, rtol=1e-6)
        offsets.append(np.asarray(from_loss) - expected)
    # The loss omits only terms that depend on no parameter.
    assert_allclose(offsets[1:], [offsets[0]] * 2, atol=1e-8)


@parametrize_families(ALL_FAMILIES, GLMFamily)
def test_host_and_device_deviances_differ_by_a_constant(family):
    y, params, rows = make_rows(family)
    differences = []
    for shift in (0, -0.05):
        predictor = rows.predictor + shift
        host = family.compute_deviance(y, params._replace(mean=family.compute_mean(predictor)))
        with jax.enable_x64(True):
            device = compile_loss_terms(family)(rows._replace(predictor=predictor)).loss
        differences.append(np.asarray(device) - host * params.weights)
    assert_allclose(*differences, atol=1e-9)


@parametrize_families(
    {type(family): family for family in LINEAR_FAMILIES}.values(), GenerativeFamily
)
def test_samplers_have_the_stated_mean_variance_and_quantiles(family):
    params = make_rows(family)[1]
    key = np.array([1, 2], np.uint32)
    device = draw_replicate_table(family.make_sampler(params), key, (1, DRAW_COUNT), 40)[0]
    if isinstance(family, AdditiveFamily):
        device = params.mean + family.compute_row_scale(params) * device
    repeated = params._replace(mean=np.repeat(params.mean, DRAW_COUNT, axis=0))
    host = family.sample_responses(repeated, np.random.default_rng(0), repeated.mean.shape)
    for draws in (device, host):
        z = (draws - params.sizes * params.mean) / np.sqrt(family.compute_variance(params))
        assert abs(z.mean()) < 4 / np.sqrt(z.size)
        assert abs(z.var() - 1) < 4 * (z**2).std() / np.sqrt(z.size)
        for probability in (0.05, 0.5, 0.95):
            quantile = family.compute_quantile(params, stats.norm.ppf(probability))
            error = 4 * np.sqrt(probability * (1 - probability) / z.size)
            assert (
                (draws < quantile).mean() - error < probability < (draws <= quantile).mean() + error
            )


@cache
def replay_resamples(family):
    """Return the bootstrap of `INDICES`, with the data and the arguments of its fit."""
    x, y, arguments = make_data(family)
    arguments.pop("weights", None)
    fit = jaxreg.fit(jaxreg.Linear(family=family), x, y, **arguments)
    # Other modules compile the kernels of 20 resamples. A dispersion's interval needs more.
    indices = INDICES if family.nuisance_names else INDICES[:20]
    return jaxreg.bootstrap(fit, indices=indices), x, y, arguments


@parametrize_families(REFIT_FAMILIES.values())
def test_refit_equals_a_fresh_fit_to_the_same_resample(family):
    boot, x, y, arguments = replay_resamples(family)
    fit = boot.fit
    for draw_index, rows in enumerate(INDICES[:3]):
        row_arguments = {name: values[rows] for name, values in arguments.items()}
        fresh = jaxreg.fit(fit.model, x[rows], y[rows], **row_arguments)
        assert_allclose((boot.draws[draw_index] - fresh.params) / fit.stderr, 0, atol=1e-4)
        for name in fit.record.nuisance:
            assert_allclose(boot[name][draw_index], fresh[name], rtol=1e-4)


@parametrize_families(LINEAR_FAMILIES, DispersionFamily)
def test_dispersion_survives_saving_and_deriving(family, tmp_path):
    boot = replay_resamples(family)[0]
    fit = boot.fit
    jaxreg.save(boot, tmp_path / "boot.npz")
    for loaded in (jaxreg.load(tmp_path / "boot.npz"), jaxreg.load(tmp_path / "boot.npz", fit=fit)):
        assert loaded.fit["dispersion"] == fit["dispersion"] and loaded.fit.model == fit.model
        derived = loaded.derive(lambda p: 1 / (1 + p["dispersion"]))
        assert_allclose(derived.draws[:, 0], 1 / (1 + boot["dispersion"]))
        pd.testing.assert_frame_equal(loaded.summary(), boot.summary(), rtol=1e-9)


def test_subclass_of_poisson_with_another_distribution_cannot_use_its_sampler():
    class Overdispersed(jaxreg.families.Poisson):
        def make_distribution(self, params):
            return stats.nbinom(2, 2 / (2 + params.mean * params.sizes))

    with pytest.raises(TypeError, match="DistributionFamily"):
        Overdispersed().make_sampler(ResponseParams(np.ones((1, 3))))
