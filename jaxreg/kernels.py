"""Kernels for `jaxreg.GP`. Add and multiply them with ``+`` and ``*``.

A value given to a kernel is only a start for the optimizer, in the units of the data. Every kernel
also takes these keywords:

``fixed``
    Values that are not to be tuned, such as ``{"amplitude": 1}``.
``bounds``
    Such as ``{"length_scale": (0.1, None)}``.
``columns``
    The names or numbers of the columns of `x` that it reads. By default, all.
``name``
    The prefix of its hyperparameters, and the name of its component, in a sum or product.
"""

from jaxreg.models.gp.custom import Custom
from jaxreg.models.gp.kernel import Kernel
from jaxreg.models.gp.standard import (
    RBF,
    SHO,
    Constant,
    Linear,
    Matern,
    Periodic,
    RationalQuadratic,
)

__all__ = [
    "RBF",
    "SHO",
    "Constant",
    "Custom",
    "Kernel",
    "Linear",
    "Matern",
    "Periodic",
    "RationalQuadratic",
]
