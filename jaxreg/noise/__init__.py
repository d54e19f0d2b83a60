"""Models of the noise, which ``noise=`` estimates together with the curve.

`Linear`, `Polynomial` and `Curve` take one of these, or a list of one variance model and one `AR`.
"""

from jaxreg.noise.autoregressive import AR
from jaxreg.noise.variances import Extra, LogLinear, Power

__all__ = ["AR", "Extra", "LogLinear", "Power"]


def __dir__() -> list[str]:
    return __all__
