"""Saving and loading tests of hypotheses."""

from contextlib import suppress

import numpy as np

from jaxreg.data.restrictions import Restrictions
from jaxreg.estimates.record import NeedsFitError
from jaxreg.fitting.result import Fit
from jaxreg.fitting.significance import HypothesisRecord, HypothesisTest
from jaxreg.hypothesis.result import BootstrapTest, BootstrapTestRequest
from jaxreg.numerics.stack_axes import StackAxes
from jaxreg.storage.fits import pack_axes, unpack_axes
from jaxreg.storage.values import Record


def pack_test(test: HypothesisTest) -> Record:
    """Describe a test."""
    stacking = test.record.stacked
    return test.record._asdict() | {
        "methods": test.record.methods.tolist(),
        "stacked": bool(stacking),
        "axes": pack_axes(stacking) if isinstance(stacking, StackAxes) else None,
    }


def unpack_test(record: Record) -> HypothesisTest:
    """Invert `pack_test`."""
    fields = {name: record[name] for name in HypothesisRecord._fields}
    fields["methods"] = np.array(record["methods"])
    fields["stacked"] = unpack_axes(record["axes"]) or record["stacked"]
    return HypothesisTest(HypothesisRecord(**fields))


def pack_bootstrap_test(test: BootstrapTest) -> Record:
    """Describe a bootstrap test, with its default interval and any other that it has computed."""
    if test.n_restrictions == 1:
        with suppress(NeedsFitError):
            test.interval()
    request = test.request
    return pack_test(test) | {
        "request": request._asdict() | {"restrictions": request.restrictions._asdict()},
        "resample_counts": test.resample_counts,
        "enumerated": test.enumerated,
        "intervals": test.limits_by_level,
    }


def unpack_bootstrap_test(record: Record, fit: Fit) -> BootstrapTest:
    """Invert `pack_bootstrap_test`."""
    fields = {name: record["request"][name] for name in BootstrapTestRequest._fields}
    fields["restrictions"] = Restrictions(**fields["restrictions"])
    return BootstrapTest(
        unpack_test(record).record,
        fit,
        BootstrapTestRequest(**fields),
        record["resample_counts"],
        record["enumerated"],
        dict(record["intervals"]),
    )
