"""What refits and splits need of an estimate with absorbed effects."""

from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxreg.models.absorbed.linearization import AbsorbedLinearization
from jaxreg.models.absorbed.row_refits import RefitDesign, RowRefits
from jaxreg.models.least_squares.estimate import LeastSquaresEstimate
from jaxreg.numerics.stacks import apply_matrices, select_datasets
from jaxreg.solvers.absorbed.fits import AbsorbedFits
from jaxreg.solvers.absorbed.selection import select_projection


class PanelPoints(NamedTuple):
    """Points at which to predict."""

    x: Float[np.ndarray, "datasets p m"]
    codes: Int[np.ndarray, "effects m"]


class PanelEstimate(LeastSquaresEstimate):
    """A state's coordinates are the slopes' step δ. The effects follow it, as they would refit."""

    fits: AbsorbedFits
    linearization: AbsorbedLinearization

    @abstractmethod
    def refit_rows(
        self,
        design: RefitDesign,
        dataset: int,
        counts: Float[np.ndarray, "refits n"] | None,
        noise: Float[np.ndarray, "refits n"] | None = None,
    ) -> RowRefits:
        """Refit one `dataset` with each row repeated `counts` times, or else with new `noise`."""

    @abstractmethod
    def convert_multipliers(self, multipliers: np.ndarray, noise_scale: np.ndarray) -> np.ndarray:
        """Return the `noise` of `refit_rows`, given a multiplier for each row."""

    def estimate_nuisance(self, refits: RowRefits, dataset: int) -> Float[np.ndarray, "refits k"]:
        """Return the entries of the refits' states that follow δ."""
        if self.is_noise_sd_estimated:
            return np.sqrt(refits.compute_variance())[:, None]
        return np.full((len(refits.steps), 1), self.noise_sd[dataset])

    @cached_property
    def row_gradients(self) -> Float[np.ndarray, "datasets p n"]:
        """The gradients in δ of the predictors of the fit's rows."""
        return self.solution.to_theta.mT @ self.solution.problem.x

    def build_refit_design(self, dataset: int) -> RefitDesign:
        """Return what the refits of one `dataset` share."""
        return RefitDesign(
            select_projection(self.fits.projection, [dataset]),
            select_datasets(self.row_gradients, [dataset]),
            self.data.groups,
            float(self.df[dataset]),
        )

    def split_points(self, x: Float[np.ndarray, "datasets d m"]) -> PanelPoints:
        """Separate the predictors in `x` from the level codes, which all data sets share."""
        count = len(self.names)
        codes = np.fmax.reduce(x[:, count:], axis=0)
        return PanelPoints(x[:, :count], self.fits.projection.levels.read_codes(codes))

    def find_known_points(self, points: PanelPoints) -> Bool[np.ndarray, "datasets m"]:
        """Flag the `points` at which the fit determines a finite sum of the effects."""
        return self.fits.projection.find_estimable(points.codes)

    def compute_unknown_predictor(self, points: PanelPoints) -> np.ndarray | float:
        """Return the predictor at `points` where `find_known_points` is false."""
        return np.nan

    def linearize_predictor(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fits = self.fits
        levels = fits.projection.levels
        points = self.split_points(x)
        predictor = apply_matrices(points.x.mT, self.params)
        predictor += levels.expand_coefficients(fits.effects, points.codes)
        within = points.x - levels.expand_coefficients(fits.x_effects, points.codes)
        if not (is_known := self.find_known_points(points)).all():
            limits = np.where(self.failed[:, None], np.nan, self.compute_unknown_predictor(points))
            predictor = np.where(is_known, predictor, limits)
            within = within * is_known[:, None]
        return predictor, within.mT @ self.solution.to_theta
