"""Values that a model names beside its parameters, such as tied parameters and peaks' areas."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from jaxreg.data.functions import FunctionHolder, snapshot_function

type DerivingFunction = Callable[[dict[str, Any]], Any]


class ImpliedValues(ABC):
    """Named functions of a model's free parameters."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """All their names."""

    @property
    @abstractmethod
    def peak_names(self) -> tuple[str, ...]:
        """Those of `names` that are the area or the full width of a peak."""

    @abstractmethod
    def compute_values(self, names: Sequence[str], params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values called `names`, given the free `params` as numbers or arrays."""


@dataclass(frozen=True)
class ExtendedFunction(FunctionHolder):
    """A function for ``derive``, whose dict also answers to the names of `implied`."""

    function: DerivingFunction
    implied: ImpliedValues

    def __call__(self, params: dict[str, Any]) -> Any:
        return self.function(_ExtendedParams(params, self.implied))

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", "")

    def take_snapshot(self) -> Self:
        return replace(self, function=snapshot_function(self.function))


class _ExtendedParams(dict[str, Any]):
    def __init__(self, params: dict[str, Any], implied: ImpliedValues) -> None:
        super().__init__(params)
        self._params = params
        self._implied = implied

    def __missing__(self, name: str) -> Any:
        if name not in self._implied.names:
            return self._params[name]
        return self._implied.compute_values([name], self._params)[name]
