"""The layout of a state."""

from dataclasses import dataclass

import numpy as np

from jaxreg.draws.quantities import AffineQuantity

NOISE_SD = "noise_sd"

SCALE_BOUNDS = np.array([0, np.inf])


@dataclass(frozen=True)
class StateLayout:
    """Named slices of a *state*: the vector that describes one fit or refit.

    A state holds the coordinates of the parameters, then the nuisance parameters. The first of
    those is always the sd of the working residuals, whether that is estimated or known.
    """

    coordinate_count: int
    nuisance_names: tuple[str, ...] = (NOISE_SD,)

    @property
    def size(self) -> int:
        """The length of a state."""
        return self.coordinate_count + len(self.nuisance_names)

    @property
    def coordinates(self) -> slice:
        """The entries that determine the parameters."""
        return slice(0, self.coordinate_count)

    @property
    def nuisance(self) -> slice:
        """The entries that `nuisance_names` name."""
        return slice(self.coordinate_count, self.size)

    @property
    def noise_index(self) -> int:
        """The index of the noise sd."""
        return self.coordinate_count

    @property
    def extra_nuisance(self) -> slice:
        """The nuisance parameters that follow the noise sd."""
        return slice(self.coordinate_count + 1, self.size)

    def get_index(self, name: str) -> int:
        """Return the index of the nuisance parameter `name`."""
        return self.coordinate_count + self.nuisance_names.index(name)

    def make_quantity(self, name: str) -> AffineQuantity:
        """Return the nuisance parameter `name`, as a function of a state."""
        index = self.get_index(name)
        return AffineQuantity(np.zeros((1, 1)), np.ones((1, 1, 1)), slice(index, index + 1))
