"""Building `LinearEffects`: a model's features, with their slopes and their values by level."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jaxreg.data.settings import check_size
from jaxreg.draws.quantities import AffineQuantity
from jaxreg.effects.contrasts import Contrast, EffectPlan
from jaxreg.effects.inputs import Rows
from jaxreg.effects.linear import CategoryTerms, EffectRows, LinearEffects, SlopeTerms
from jaxreg.families.links import Link

# A linear function is exact at any distance, and a long step leaves no rounding error.
_LONG_STEP = 2.0**20


@dataclass(frozen=True, eq=False)
class Features:
    """The first feature is 1. The others are the centered design if the predictor is affine in
    that, and otherwise the predictor at a state of 0 and its derivatives in the state.
    """

    plan: EffectPlan
    make_predictor: Callable[[np.ndarray], AffineQuantity]
    is_affine_in_x: bool
    offset: AffineQuantity | None = None
    """What each row's predictor has beyond `make_predictor`. Its terms are the last features."""

    def build_effects(self, link: Link) -> LinearEffects | AffineQuantity:
        """Return the effects on the mean that `link` gives."""
        plan = self.plan
        weights = plan.inputs.weights[:, None]
        moments = [weights]
        terms: list[tuple[int, int, int]] = []
        categories = []
        moment_count = 1
        for contrast in plan.contrasts:
            if contrast.levels is not None:
                categories.append(self._build_category(contrast))
                continue
            indices = self._find_changed(contrast.column)
            if self.is_affine_in_x and plan.inputs.roles[contrast.column].is_untransformed:
                terms.append((contrast.first_output, int(indices[0]), 0))
                continue
            moments.append(weights * self._compute_slopes(contrast.column, indices))
            for index in indices.tolist():
                terms.append((contrast.first_output, index, moment_count))
                moment_count += 1
        outputs, feature_indices, moment_indices = np.array(terms, int).reshape(-1, 3).T
        matrix = (np.arange(len(plan.names))[:, None] == outputs).astype(float)
        features = self._values
        coefficients = self._build_coefficients()
        if (offset := self.offset) is not None:
            features = _join_stacks([features, offset.base[:, None], offset.matrix.mT])
            identity = np.eye(1 + offset.matrix.shape[-1])[None]
            base = _join_stacks([coefficients.base, identity[..., 0]])
            coefficients = replace(
                coefficients,
                base=base,
                matrix=_join_stacks([coefficients.matrix, identity[..., 1:]]),
            )
        return LinearEffects(
            coefficients,
            link,
            EffectRows(features, _join_stacks(moments), tuple(rows for _, rows in categories)),
            SlopeTerms(matrix, feature_indices, moment_indices),
            tuple(terms for terms, _ in categories),
        ).simplify()

    @cached_property
    def _center(self) -> Float[np.ndarray, "datasets d 1"]:
        return self.plan.inputs.design.mean(axis=-1, keepdims=True)

    @cached_property
    def _values(self) -> Float[np.ndarray, "datasets q n"]:
        return self._compute_features(self.plan.inputs.design)

    def _compute_features(self, x: Float[np.ndarray, "datasets d m"]) -> np.ndarray:
        ones = np.ones((1, 1, x.shape[-1]))
        if not self.is_affine_in_x:
            predictor = self.make_predictor(x)
            return _join_stacks([ones, predictor.base[:, None] * ones, predictor.matrix.mT])
        features = _join_stacks([ones, x])
        features[:, 1:] -= self._center
        return features

    def _build_coefficients(self) -> AffineQuantity:
        center = self._center
        if not self.is_affine_in_x:
            predictor = self.make_predictor(center)
            identity = np.eye(2 + predictor.matrix.shape[-1])[None]
            return AffineQuantity(identity[..., 1], identity[..., 2:], predictor.state_slice)
        design = self.plan.inputs.design
        magnitudes = np.maximum(design.max(axis=-1), -design.min(axis=-1))[..., None]
        steps = _LONG_STEP * np.where(magnitudes > 0, magnitudes, 1)
        d = center.shape[1]
        predictor = self.make_predictor(center + steps * np.eye(d, d + 1, 1))

        def convert_to_slopes(values: np.ndarray) -> np.ndarray:
            return _join_stacks([values[:, :1], (values[:, 1:] - values[:, :1]) / steps])

        base = convert_to_slopes(predictor.base[..., None] + np.zeros((d + 1, 1)))[..., 0]
        return AffineQuantity(base, convert_to_slopes(predictor.matrix), predictor.state_slice)

    def _find_changed(self, column: str) -> Int[np.ndarray, " changed"]:
        """Return the indices of the features that depend on `column`."""
        if not self.is_affine_in_x:
            return np.arange(1, self._values.shape[1])
        return 1 + np.array(self.plan.inputs.roles[column].design_indices, int)

    def _encode_changed(self, column: str, values: np.ndarray | float, rows: Rows) -> np.ndarray:
        """Return the features that depend on `column`, where it has these `values` in `rows`."""
        inputs = self.plan.inputs
        x = inputs.encode_rows({column: values}, rows).values
        indices = self._find_changed(column)
        if not self.is_affine_in_x:
            return self._compute_features(x)[:, indices]
        return x[:, indices - 1] - self._center[:, indices - 1]

    def _compute_slopes(self, column: str, indices: np.ndarray) -> np.ndarray:
        inputs = self.plan.inputs
        if not self.is_affine_in_x:
            # The state's coordinates have one scale, and a small feature may be all rounding error.
            sizes = self._values[:, indices].std(axis=-1, keepdims=True)
            sizes[:, 1:] = sizes[:, 1:].max(axis=1, keepdims=True)
            return self.plan.differentiate_column(
                column,
                lambda values, rows: self._encode_changed(column, values, rows),
                self._values[:, indices],
                sizes=sizes,
            ).slopes
        # The design is not centered here, so that its rounding error can be told from its size.
        slopes = self.plan.differentiate_column(
            column,
            lambda values, rows: inputs.encode_rows({column: values}, rows).values[:, indices - 1],
            inputs.design[:, indices - 1],
        ).slopes
        if not slopes.any():
            raise ValueError(
                f"The formula changes with {column!r} only in steps, so its slope is 0. Make the "
                "step a Boolean or categorical column of the table, or name the other columns in "
                "`predictors`."
            )
        return slopes

    def _build_category(
        self, contrast: Contrast
    ) -> tuple[CategoryTerms, Float[np.ndarray, "datasets levels j n"]]:
        assert contrast.levels is not None
        column = contrast.column
        codes = np.array(list(contrast.levels.values()))
        indices = self._find_changed(column)
        matrix = contrast.build_level_matrix(len(self.plan.names))
        dataset_count, _, row_count = self._values.shape
        role = self.plan.inputs.roles[column]
        if self.is_affine_in_x and role.is_untransformed:
            constants = codes[:, None] - self._center[:, indices - 1]
        else:
            constants = np.array(self._encode_changed(column, codes, np.zeros(len(codes), int)).mT)
        blocks = []
        if not (self.is_affine_in_x and role.is_additive):
            for level, code in enumerate(codes):
                features = self._encode_changed(column, code, slice(None))
                is_varying = (features != features[..., :1]).any(axis=(0, 2))
                constants[:, level, is_varying] = 0
                blocks.append((indices[is_varying], features[:, is_varying]))
                check_size(
                    len(codes) * blocks[-1][1].size,
                    f"The effects of {column!r}",
                    "Name the other columns in `predictors`.",
                )
        width = max((len(varying) for varying, _ in blocks), default=0)
        varying_indices = np.zeros((len(codes), width), int)
        rows = np.zeros((dataset_count, len(codes), width, row_count))
        for level, (varying, features) in enumerate(blocks):
            varying_indices[level, : len(varying)] = varying
            rows[:, level, : len(varying)] = features
        return CategoryTerms(matrix, indices, constants, varying_indices), rows


def _join_stacks(blocks: list[np.ndarray]) -> np.ndarray:
    """Join stacks along their second axis, although some may be shared by all data sets."""
    count = max(map(len, blocks))
    return np.concatenate([np.broadcast_to(b, (count, *b.shape[1:])) for b in blocks], axis=1)
