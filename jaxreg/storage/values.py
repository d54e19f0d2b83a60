"""Nested values as strict JSON, with each array stored separately under its key path.

A type that JSON lacks is an object whose ``"$"`` names the type. Loading builds only those types.
"""

__lazy_modules__ = ["pandas"]

import datetime
import math
from collections.abc import Callable, Hashable, Mapping
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

Record = dict[str, Any]

_TAG = "$"
_BUILDERS: dict[str, Callable[[Any], object]] = {
    "dict": dict,
    "tuple": tuple,
    "jax": jnp.asarray,
    "float": float,
    "complex": complex,
    "decimal": Decimal,
    "bytes": bytes.fromhex,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
}


def encode_value(value: object, arrays: dict[str, np.ndarray], path: str = "") -> Any:
    """Return a value as JSON, and add its arrays to `arrays`."""

    def encode_child(child: object, key: str | int) -> Any:
        return encode_value(child, arrays, f"{path}/{key}" if path else str(key))

    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays[path] = value
        return _add_tag("array", path)
    if isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            words = np.asarray(jax.random.key_data(value)).tolist()
            return _add_tag("key", [str(jax.random.key_impl(value)), words])
        return _add_tag("jax", encode_child(np.asarray(value), "values"))
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key.isascii() and key.isidentifier() for key in value):
            return {key: encode_child(child, key) for key, child in value.items()}
        return _add_tag("dict", encode_child([list(pair) for pair in value.items()], "items"))
    if isinstance(value, list | tuple):
        children = [encode_child(child, index) for index, child in enumerate(value)]
        return children if isinstance(value, list) else _add_tag("tuple", children)
    return _encode_scalar(value)


def decode_value(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Invert `encode_value`."""
    if isinstance(value, list):
        return [decode_value(child, arrays) for child in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode_value(child, arrays) for key, child in value.items()}
    tag = value[_TAG]
    content = decode_value(value["value"], arrays)
    if tag == "array":
        return arrays[content]
    if tag == "key":
        return jax.random.wrap_key_data(jnp.array(content[1], np.uint32), impl=content[0])
    return _BUILDERS[tag](content) if tag in _BUILDERS else _decode_pandas_scalar(tag, content)


def convert_label(value: Hashable) -> Hashable:
    """Return the label `value` if it can be serialized, and otherwise its `str`."""
    if isinstance(value, tuple):
        return tuple(map(convert_label, value))
    try:
        encode_value(value, {})
    except TypeError:
        return str(value)
    return value


def _add_tag(tag: str, content: object) -> Record:
    return {_TAG: tag, "value": content}


def _encode_scalar(value: Any) -> object:
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else _add_tag("float", str(value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, complex | Decimal):
        return _add_tag("complex" if isinstance(value, complex) else "decimal", str(value))
    if isinstance(value, bytes):
        return _add_tag("bytes", value.hex())
    if type(value) in (datetime.date, datetime.time):
        return _add_tag(type(value).__name__, value.isoformat())

    if value is pd.NA:
        return _add_tag("NA", None)
    if isinstance(value, datetime.datetime | np.datetime64):
        timestamp = pd.Timestamp(value)
        # The ISO text has only the UTC offset, so the zone's name is saved too.
        return _add_tag(
            "timestamp", [timestamp.isoformat(), getattr(timestamp.tzinfo, "key", None)]
        )
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return _add_tag("timedelta", pd.Timedelta(value).isoformat())
    if isinstance(value, pd.Period):
        return _add_tag("period", [value.ordinal, value.freqstr])
    if isinstance(value, pd.Interval):
        return _add_tag(
            "interval", [_encode_scalar(value.left), _encode_scalar(value.right), value.closed]
        )
    raise TypeError(
        f"A value of type {type(value).__name__} cannot be saved without pickle: {value!r}. "
        "Turn it into numbers or text."
    )


def _decode_pandas_scalar(tag: str, content: Any) -> object:
    builders: dict[str, Callable[[], object]] = {
        "NA": lambda: pd.NA,
        "timestamp": lambda: pd.Timestamp(content[0], tz=content[1]),
        "timedelta": lambda: pd.Timedelta(content),
        "period": lambda: pd.Period(ordinal=content[0], freq=content[1]),
        "interval": lambda: pd.Interval(*content),
    }
    return builders[tag]()
