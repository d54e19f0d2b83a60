"""Dispatch between result types and file kinds."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from jaxreg.bayes.result import Posterior
from jaxreg.bootstrapping.result import Bootstrap
from jaxreg.fitting.derived import Derived
from jaxreg.fitting.result import Fit
from jaxreg.fitting.significance import HypothesisTest
from jaxreg.hypothesis.result import BootstrapTest
from jaxreg.storage.bootstraps import pack_bootstrap, unpack_bootstrap
from jaxreg.storage.derived import pack_derived, unpack_derived
from jaxreg.storage.fits import pack_fit, unpack_fit
from jaxreg.storage.hypotheses import (
    pack_bootstrap_test,
    pack_test,
    unpack_bootstrap_test,
    unpack_test,
)
from jaxreg.storage.posteriors import pack_posterior, unpack_posterior
from jaxreg.storage.tables import pack_table, unpack_table
from jaxreg.storage.validations import (
    pack_selection,
    pack_validation,
    unpack_selection,
    unpack_validation,
)
from jaxreg.storage.values import Record
from jaxreg.validation.result import Validation
from jaxreg.validation.selection import Selection

_FIT_RESULT_CODECS: dict[
    str, tuple[type, Callable[..., Record], Callable[[Record, Fit], object]]
] = {
    "bootstrap": (Bootstrap, pack_bootstrap, unpack_bootstrap),
    "posterior": (Posterior, pack_posterior, unpack_posterior),
    "derived": (Derived, pack_derived, unpack_derived),
    "validation": (Validation, pack_validation, unpack_validation),
    "selection": (Selection, pack_selection, unpack_selection),
    "bootstrap test": (BootstrapTest, pack_bootstrap_test, unpack_bootstrap_test),
}
KINDS = (*_FIT_RESULT_CODECS, "test", "table")


def pack_result(result: object) -> tuple[str, Record]:
    """Return the file kind and the record of `result`."""
    for kind, (result_type, pack_contents, _) in _FIT_RESULT_CODECS.items():
        if isinstance(result, result_type):
            return kind, pack_contents(result) | {"fit": pack_fit(result.fit)}  # type: ignore[attr-defined]
    if isinstance(result, HypothesisTest):
        return "test", pack_test(result)
    if isinstance(result, pd.DataFrame | pd.Series):
        return "table", pack_table(result)
    if isinstance(result, Fit):
        raise TypeError(
            "A `Fit` cannot be saved, since its model may hold code. Keep the call that makes it, "
            "and save its `summary()`, or a result such as its bootstrap."
        )
    raise TypeError(
        "`result` must be a bootstrap, posterior, validation, selection, test, study or pandas "
        f"table, or a `Derived`; got {type(result).__name__}."
    )


def unpack_result(kind: str, record: Record, fit: Fit | None) -> Any:
    """Invert `pack_result`."""
    if kind == "test":
        return unpack_test(record)
    if kind == "table":
        return unpack_table(record)
    return _FIT_RESULT_CODECS[kind][2](record, unpack_fit(record["fit"], fit))
