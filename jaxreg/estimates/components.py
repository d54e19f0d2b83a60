"""Analytic bands for one term of a curve."""

from jaxreg.estimates.delta_method import LinearizedQuantities
from jaxreg.estimates.estimate import Estimate
from jaxreg.estimates.linearized import LinearizedEstimate
from jaxreg.predictions.bands import AnalyticBands
from jaxreg.predictions.components import build_component_prediction
from jaxreg.predictions.new_rows import NewRows
from jaxreg.predictions.result import Prediction


def predict_component(estimate: Estimate, kind: str | None, name: str, rows: NewRows) -> Prediction:
    """Return the term `name` at `rows`, with errors from this `kind` of covariance."""
    assert isinstance(estimate, LinearizedEstimate)
    quantity = estimate.make_component_quantity(name, rows.points.values)
    term = LinearizedQuantities.from_quantity(estimate, quantity, ())
    sd = term.compute_stderr(kind)
    bands = AnalyticBands(
        term.values,
        sd,
        term.compute_df(kind),
        estimate.rank,
        estimate.uncertainty.noise_error,
        estimate.make_response_model(rows, estimate.state),
    )
    return build_component_prediction(term.values, sd, bands, estimate.data.stacking)
