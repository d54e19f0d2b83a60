"""What the JAX and the NumPy form of a user's simulator share."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from jaxtyping import UInt64

from jaxreg.data.functions import snapshot_function
from jaxreg.data.pickling import pickle_by_value
from jaxreg.studies.datasets import DataSets, DatasetSize
from jaxreg.studies.randomness import check_noise_varies
from jaxreg.studies.scenarios import Scenario


class Simulator(ABC):
    """A user's function that makes one data set, checked once for each scenario."""

    def __init__(self, simulate: Callable[..., object]) -> None:
        self._simulate = snapshot_function(simulate)
        self._sizes: dict[str, DatasetSize] = {}

    def __reduce__(self) -> tuple[object, ...]:
        # Pickle finds a function by its name, which refers to the original and not the snapshot.
        return _deserialize_simulator, (type(self), pickle_by_value(self._simulate))

    def measure_dataset(self, scenario: Scenario) -> DatasetSize:
        """Check what the function returns and where its randomness comes from, and measure it."""
        name = repr(scenario)
        if name not in self._sizes:
            size = self._check_and_measure(scenario)
            check_noise_varies(self._simulate, self.draw_datasets, scenario, size)
            self._sizes[name] = size
        return self._sizes[name]

    @abstractmethod
    def draw_datasets(self, scenario: Scenario, seeds: UInt64[np.ndarray, " m"]) -> DataSets:
        """Make one data set from each seed."""

    @abstractmethod
    def _check_and_measure(self, scenario: Scenario) -> DatasetSize:
        """Return the size of a data set, and raise if the function is not repeatable."""


def _deserialize_simulator(simulator_type: type[Simulator], payload: bytes) -> Simulator:
    return simulator_type(pickle.loads(payload))
