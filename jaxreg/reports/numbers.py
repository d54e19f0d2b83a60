"""Formatting of single numbers for tables, notes and plot labels."""

import math

# The number of significant digits that a float64 always preserves.
_MAX_DIGITS = 15
_EXACT_DIGITS = 12
# Scientific notation is used where fixed notation would need more zeros than these.
_MAX_LEADING_ZEROS = 4
_MAX_TRAILING_ZEROS = 4
_MIN_P_VALUE = 1e-16


def format_estimate(value: float, error: float) -> str:
    """Round `value` at the second significant digit of `error`.

    An `error` of 0 means that `value` is exact. A NaN or infinite one is treated as unknown.

    Examples
    --------
    >>> format_estimate(2459000.519874, 0.00041), format_estimate(1.2345e-10, 3e-12)
    ('2459000.51987', '1.234e-10')
    """
    if error == 0:
        return format_number(value, _EXACT_DIGITS)
    if not (math.isfinite(value) and math.isfinite(error)):
        return format_number(value, 6)
    exponent = _get_exponent(max(abs(value), error), _MAX_DIGITS)
    decimals = min(1 - _get_exponent(error, 2), _MAX_DIGITS - 1 - exponent)
    # The error decides, so that an estimate and its limits usually share one notation.
    is_tiny = (
        _get_exponent(error, 2) < -1 - _MAX_LEADING_ZEROS and exponent < 1 - _MAX_LEADING_ZEROS
    )
    if not is_tiny and decimals >= -_MAX_TRAILING_ZEROS:
        return f"{round(value, decimals):z.{max(decimals, 0)}f}"
    rounded = round(value, decimals)
    exponent = _get_exponent(max(abs(rounded), error), _MAX_DIGITS)
    exponent = max(exponent, 1 - decimals)
    mantissa, _, rounded_exponent = f"{rounded:.{_MAX_DIGITS}e}".partition("e")
    scaled = float(f"{mantissa}e{int(rounded_exponent) - exponent}")
    return f"{scaled:z.{exponent + decimals}f}e{exponent:+03d}"


def get_reporting_precision(error: float) -> float:
    """Return the `error` for `format_estimate` that follows the Particle Data Group's rule.

    An error keeps two digits if they are below 35.5, and otherwise one.
    """
    if not 0 < error < math.inf:
        return error
    return error if error < 3.55 * 10.0 ** _get_exponent(error, 2) else 10 * error


def format_measurement(value: float, error: float) -> str:
    """Format `value` with its `error`, as a paper does.

    Examples
    --------
    >>> format_measurement(2903.1234, 0.613), format_measurement(1.2351e-10, 1.26e-12)
    ('2903.1 ± 0.6', '(1.235 ± 0.013)e-10')
    """
    text = format_estimate(value, get_reporting_precision(error))
    if not (math.isfinite(value) and 0 < error < math.inf):
        return text
    mantissa, marker, exponent = text.partition("e")
    rounded = round(error, 1 - _get_exponent(get_reporting_precision(error), 2))
    decimals = len(mantissa.partition(".")[2])
    pair = f"{mantissa} ± {rounded / 10.0 ** int(exponent or 0):.{decimals}f}"
    return f"({pair})e{exponent}" if marker else pair


def format_number(value: float, digits: int = 4) -> str:
    """Format a number of unknown error with at least `digits` significant digits.

    The integer part is never rounded, and a fraction such as R² is not rounded up to 1.

    Examples
    --------
    >>> format_number(2459000.52), format_number(0.9999987), format_number(0.25)
    ('2459000.5', '0.9999987', '0.25')
    """
    if math.isnan(value):
        return "NaN"
    if 0.9 < value < 1:
        digits = max(digits, min(1 - _get_exponent(1 - value, 2), _EXACT_DIGITS))
    elif 1 < abs(value) < 10.0**_EXACT_DIGITS:
        digits = max(digits, _get_exponent(value, _MAX_DIGITS) + 2)
    return f"{value:z.{digits}g}"


def format_p_value(p_value: float) -> str:
    """Format a p-value with two significant digits, or as an upper bound if it is negligible."""
    if p_value < _MIN_P_VALUE:
        return f"<{_MIN_P_VALUE:g}"
    if p_value < 1e-4:
        return f"{p_value:.1e}"
    return format_estimate(p_value, min(p_value, 0.1))


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, which is never rounded to 0% or 100%."""
    return f"{format_estimate(100 * fraction, 100 * min(fraction, 1 - fraction))}%"


def _get_exponent(value: float, digits: int) -> int:
    """Return the decimal exponent of `value` after rounding it to `digits` significant digits."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])
