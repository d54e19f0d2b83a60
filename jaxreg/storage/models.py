"""Models as their types and settings. Code, such as a curve or a kernel, is never saved."""

from contextlib import suppress
from dataclasses import fields
from typing import Any

import numpy as np

from jaxreg import families, noise
from jaxreg.estimates.estimate import Model
from jaxreg.families import Family
from jaxreg.models.linear import Linear, Polynomial
from jaxreg.models.radial import RadialBasis
from jaxreg.noise.base import NoiseModel
from jaxreg.storage.values import Record, encode_value

_TYPES_BY_NAME = {
    kind.__name__: kind
    for kind in (
        Linear,
        Polynomial,
        RadialBasis,
        *(getattr(families, name) for name in families.__all__),
        *(getattr(noise, name) for name in noise.__all__),
    )
}
# Two fits that differ only in these settings are treated as equal.
_IGNORED_SETTINGS = ("formula", "start", "restarts")


def describe_model(model: Model | Family | NoiseModel) -> Record:
    """Return a model's type and settings, except those that are code, such as a function."""
    settings: Record = {}
    for name, value in ((field.name, getattr(model, field.name)) for field in fields(model)):
        if name == "noise":
            # A model without one is described as it was before this setting existed.
            if value is not None:
                models = value if isinstance(value, tuple) else (value,)
                settings[name] = list(map(describe_model, models))
            continue
        with suppress(TypeError):
            value = describe_model(value) if isinstance(value, Family) else value
            encode_value(value, {})
            settings[name] = value
    return {"type": type(model).__name__, "text": repr(model), "settings": settings}


def build_model(description: Record) -> Any:
    """Return the model of `description` or, if the model contains code, its saved `repr`."""
    if description["type"] not in _TYPES_BY_NAME:
        return description["text"]
    settings = dict(description["settings"])
    if "noise" in settings:
        settings["noise"] = list(map(build_model, settings["noise"]))
    if "family" in settings:
        settings["family"] = build_model(settings["family"])
        if isinstance(settings["family"], str):
            return description["text"]
    return _TYPES_BY_NAME[description["type"]](**settings)


def has_same_settings(saved: Record, actual: Record) -> bool:
    """Compare the settings that both have, since a later version may add some."""
    shared = (saved["settings"].keys() & actual["settings"].keys()) - set(_IGNORED_SETTINGS)
    if actual["settings"].get("link") is not None and "link" not in shared:
        # Release 0.1.0 had no `link` for `Gaussian`.
        return False
    if _list_noise_texts(saved) != _list_noise_texts(actual):
        return False
    shared -= {"noise"}
    return saved["type"] == actual["type"] and all(
        has_same_settings(saved["settings"][name], actual["settings"][name])
        if name == "family"
        else _is_equal(saved["settings"][name], actual["settings"][name])
        for name in shared
    )


def _list_noise_texts(description: Record) -> list[str]:
    return [model["text"] for model in description["settings"].get("noise", ())]


def _is_equal(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_equal(first[k], second[k]) for k in first)
    return np.array_equal(np.asarray(first, object), np.asarray(second, object))
