"""A noise model bound to the rows of a fit: its arrays, and its algebra on the device."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxreg.engine.padding import pad_rows
from jaxreg.noise.autoregressive import AR
from jaxreg.noise.base import NoiseModel, VarianceInputs, VarianceModel
from jaxreg.noise.series import Timeline
from jaxreg.numerics.stacks import get_namespace


class NoiseRows(NamedTuple):
    """The rows of one data set, on the device."""

    mean: Float[Array, " n"]
    """Less `NoiseDesign.y_offset`."""
    sqrt_weights: Float[Array, " n"]
    is_observed: Array
    mean_floor: Array | None = None
    """If set, the variance sees ``hypot(mean, mean_floor)``, which is never 0."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class NoiseDesign:
    """A pytree of stacks on the host, and one data set's in a kernel.

    Its coordinates and values are those of `variance`, followed by those of `correlation`.
    """

    variance: VarianceModel = field(metadata={"static": True})
    correlation: AR | None = field(metadata={"static": True})
    is_sd_known: bool = field(metadata={"static": True})
    constant: Float[Any, " 1"]
    y_offset: Float[Any, " 1"]
    """What was subtracted from `y` before the search."""
    terms: Float[Any, "k n"] | None
    timeline: Timeline | None

    @property
    def order(self) -> int:
        """The number of autoregressive lags."""
        return 0 if self.correlation is None else self.correlation.order

    def pad_rows(self) -> Self:
        """Extend every array to the padded number of rows."""
        timeline = None if self.timeline is None else self.timeline.pad_rows()
        return replace(self, terms=pad_rows(self.terms), timeline=timeline)

    def list_parts(self, count: int) -> list[tuple[NoiseModel, slice]]:
        """Return each model with its entries among `count` coordinates."""
        boundary = count - self.order
        parts: list[tuple[NoiseModel, slice]] = [(self.variance, slice(0, boundary))]
        if self.correlation is not None:
            parts.append((self.correlation, slice(boundary, count)))
        return parts

    def get_coordinate_bounds(self, count: int) -> Float[np.ndarray, "2 count"]:
        """Return the lower and the upper bounds of `count` coordinates."""
        bounds = np.empty((count, 2))
        for model, entries in self.list_parts(count):
            bounds[entries] = model.coordinate_bounds
        return bounds.T

    def to_values[Values: (np.ndarray, Array)](self, coordinates: Values) -> Values:
        """Map `coordinates`, which have as many axes as `constant`, to values."""
        parts = self.list_parts(coordinates.shape[-1])
        blocks = [model.to_values(coordinates[..., part], self.constant) for model, part in parts]
        return get_namespace(coordinates).concatenate(blocks, axis=-1)

    def to_coordinates[Values: (np.ndarray, Array)](self, values: Values) -> Values:
        """Invert `to_values`. Values outside the model's range give NaN."""
        parts = self.list_parts(values.shape[-1])
        blocks = [model.to_coordinates(values[..., part], self.constant) for model, part in parts]
        return get_namespace(values).concatenate(blocks, axis=-1)

    # On the host. The *nuisance* is the log noise sd, followed by the coordinates.

    @np.errstate(all="ignore")
    def to_nuisance(self, values: Float[np.ndarray, "datasets draws m"]) -> np.ndarray:
        """Map `values`, which are the noise sd and the noise's values, to the nuisance."""
        coordinates = replace(self, constant=self.constant[:, None]).to_coordinates(values[..., 1:])
        return np.concatenate([np.log(values[..., :1]), coordinates], axis=-1)

    @np.errstate(all="ignore")
    def from_nuisance(self, nuisance: Float[np.ndarray, "datasets draws m"]) -> np.ndarray:
        """Invert `to_nuisance`, after `clip_nuisance`."""
        coordinates = self.clip_nuisance(nuisance)[..., 1:]
        values = replace(self, constant=self.constant[:, None]).to_values(coordinates)
        return np.concatenate([np.exp(nuisance[..., :1]), values], axis=-1)

    def clip_nuisance(self, nuisance: Float[np.ndarray, "... m"]) -> np.ndarray:
        """Clip the coordinates in `nuisance` to their bounds."""
        coordinates = np.clip(
            nuisance[..., 1:], *self.get_coordinate_bounds(nuisance.shape[-1] - 1)
        )
        return np.concatenate([nuisance[..., :1], coordinates], axis=-1)

    # On the device. Each sd is relative to the noise sd, and an unobserved row gets 0.

    def compute_log_sd(self, rows: NoiseRows, coordinates: Array) -> Float[Array, " n"]:
        """Return each row's marginal log sd."""
        mean = jnp.where(rows.is_observed, rows.mean + self.y_offset, 1)
        if rows.mean_floor is not None:
            mean = jnp.sqrt(mean**2 + rows.mean_floor**2)
        sqrt_weights = jnp.where(rows.is_observed, rows.sqrt_weights, 1)
        inputs = VarianceInputs(mean, sqrt_weights**2, self.terms, self.constant)
        log_factors = self.variance.compute_log_factors(self._split(coordinates)[0], inputs)
        return jnp.where(rows.is_observed, log_factors - jnp.log(sqrt_weights), 0)

    def whiten(
        self, errors: Float[Array, "... n"], rows: NoiseRows, coordinates: Array
    ) -> tuple[Float[Array, "... n"], Float[Array, " n"]]:
        """Make `errors` independent and even. Also return each row's log sd, given earlier rows."""
        log_sd = self.compute_log_sd(rows, coordinates)
        errors = _mask_rows(errors, rows) * jnp.broadcast_to(jnp.exp(-log_sd), errors.shape)
        if self.timeline is None:
            return errors, log_sd
        errors, log_ratio = self.timeline.whiten(
            errors, rows.is_observed, self._split(coordinates)[1]
        )
        return _mask_rows(errors, rows), log_sd + _mask_rows(log_ratio, rows)

    def unwhiten(self, noise: Float[Array, " n"], rows: NoiseRows, coordinates: Array) -> Array:
        """Invert `whiten`."""
        if self.timeline is not None:
            noise = self.timeline.correlate(noise, rows.is_observed, self._split(coordinates)[1])
        return _mask_rows(noise, rows) * jnp.exp(self.compute_log_sd(rows, coordinates))

    def condition_on_other_rows(
        self, errors: Float[Array, " n"], rows: NoiseRows, coordinates: Array
    ) -> tuple[Array, Array]:
        """As `whiten`, but with each row conditional on the later rows too."""
        errors, log_sd = replace(self, timeline=None).whiten(errors, rows, coordinates)
        if self.timeline is None:
            return errors, log_sd
        errors, log_ratio = self.timeline.condition_on_other_rows(
            errors, rows.is_observed, self._split(coordinates)[1]
        )
        return _mask_rows(errors, rows), log_sd + _mask_rows(log_ratio, rows)

    def _split(self, coordinates: Array) -> tuple[Array, Array]:
        boundary = len(coordinates) - self.order
        return coordinates[:boundary], coordinates[boundary:]


def _mask_rows(values: Array, rows: NoiseRows) -> Array:
    return jnp.where(jnp.broadcast_to(rows.is_observed, values.shape), values, 0)
