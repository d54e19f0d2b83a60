"""The prediction of one term of a curve, which has no observations of its own."""

from typing import NoReturn

import numpy as np

from jaxreg.numerics.stack_axes import Stacking
from jaxreg.predictions.bands import Bands
from jaxreg.predictions.result import ConstantArray, Prediction


def build_component_prediction(
    mean: np.ndarray, sd: np.ndarray, bands: Bands, stacking: Stacking
) -> Prediction:
    """Return a prediction with confidence `bands`, and no prediction band."""
    return Prediction(mean, ConstantArray(sd), _raise_no_noise, bands, stacking)


def _raise_no_noise() -> NoReturn:
    raise ValueError(
        "A component is not observed alone, so it has no prediction band or `observed_sd`. Use "
        "`confidence_band`, or `predict` for the whole curve."
    )
