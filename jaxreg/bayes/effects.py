"""Draws of a posterior's marginal effects."""

from functools import partial

import numpy as np
from jaxtyping import Float

from jaxreg.bayes.simulation import Simulation
from jaxreg.data.columns import get_names_by_text, is_table
from jaxreg.draws.quantities import AffineQuantity
from jaxreg.effects.contrasts import EffectPlan
from jaxreg.effects.features import Features
from jaxreg.effects.inputs import Inputs
from jaxreg.effects.latent import LatentEffects
from jaxreg.effects.pointwise import DrawFunction, RowShifts
from jaxreg.estimates.bayesian import BayesianModel
from jaxreg.estimates.estimate import Estimate, LatentEstimate
from jaxreg.numerics.stacks import compute_norm

# A linear function is exact at any distance, and a long step leaves no rounding error.
_LONG_STEP = 2.0**20


def draw_effects(
    simulation: Simulation, estimate: Estimate, plan: EffectPlan
) -> Float[np.ndarray, "datasets k draws"]:
    """Return the effects in `plan` under each draw, averaged over the population of groups."""
    if isinstance(estimate, LatentEstimate):
        states = np.dstack([simulation.states, simulation.scales.noise_sd]).mT
        return LatentEffects.from_plan(estimate, plan).draw_effects(states, simulation.key)
    model = simulation.model
    link = model.family.link_function
    if model.is_linear and (link.is_identity or not model.group_count):
        make_predictor = partial(_make_linear_predictor, simulation)
        features = Features(plan, make_predictor, estimate.model.is_affine_in_x)
        steps = simulation.states - model.state[:, None]
        return features.build_effects(link).evaluate(steps.mT)
    shifts = RowShifts.from_plan(estimate, plan)
    shape = (*simulation.points.shape[:2], 1)
    return shifts.sum_changes(partial(_make_mean_function, simulation, plan.inputs), shape)[
        ..., 0
    ].mT


def _make_linear_predictor(simulation: Simulation, x: np.ndarray) -> AffineQuantity:
    """Return the predictor at `x`, as a function of the state less the fit's."""
    model = simulation.model
    size = model.state.shape[-1]
    steps = _LONG_STEP * np.ptp(simulation.states, axis=1)[:, None]
    steps = np.where(steps > 0, steps, _LONG_STEP)
    states = model.state[:, None] + np.eye(size + 1, size, -1) * steps
    values = np.asarray(model.compute_predictor(x, states, model.noise_sd[:, None])[0])
    return AffineQuantity(values[:, 0], (values[:, 1:] - values[:, :1]).mT / steps, slice(0, size))


def _make_mean_function(
    simulation: Simulation, inputs: Inputs, values: np.ndarray, rows: slice
) -> DrawFunction:
    """Return the mean response over all groups, where `rows` have these `values`."""
    model = simulation.model
    link = model.family.link_function
    scales = simulation.scales
    points = inputs.encode_values(values)
    columns = None
    if model.group_count and not link.is_identity:
        columns = model.read_group_terms(_build_term_table(model, inputs, values, rows), points)

    def compute_means(draws: slice) -> np.ndarray:
        arguments = points.values, simulation.states[:, draws], scales.noise_sd[:, draws]
        predictor = np.asarray(model.compute_predictor(*arguments)[0])
        if columns is None:
            return link.compute_mean(predictor)[:, :, None]
        sd = compute_norm(columns.mT[:, None] @ simulation.group_root[:, draws])
        return link.compute_marginal_mean(predictor, sd)[:, :, None]

    return compute_means


def _build_term_table(
    model: BayesianModel, inputs: Inputs, values: np.ndarray, rows: slice
) -> dict[str, np.ndarray]:
    """Return the columns that the group effects may read. Those of `inputs` have `values`."""
    data = model.data
    names = get_names_by_text(data.table) if is_table(data.table) else {}
    table = {
        text: np.asarray(data.table[name])[..., data.kept][..., rows]
        for text, name in names.items()
        if text in model.group_formula and text not in inputs.names
    }
    shape = (len(values), -1) if len(values) > 1 else -1
    return table | {
        name: np.asarray(column).reshape(shape)
        for name, column in inputs.build_table(values).items()
    }
