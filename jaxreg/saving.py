"""`save` and `load`."""

__lazy_modules__ = ["jaxreg.storage.results"]

import os
from typing import Any

import numpy as np

from jaxreg.fitting.result import Fit, check_fit
from jaxreg.storage import files
from jaxreg.storage.files import FormatError, PathLike
from jaxreg.storage.results import KINDS, pack_result, unpack_result
from jaxreg.storage.values import decode_value, encode_value
from jaxreg.studies.loading import load_store
from jaxreg.studies.result import Study
from jaxreg.studies.study_record import StudyRecord


def save(result: object, path: PathLike) -> None:
    """Write a result or a pandas table to one file, which holds no pickle and no code.

    The file is an ``.npz`` archive, named exactly `path`. It replaces an earlier file of jaxreg's
    only once it is complete, and never replaces any other file. It holds the fit's `y`, but not
    its `x`. Saving a bootstrap first computes its default intervals.

    Examples
    --------
    >>> import jaxreg, tempfile
    >>> fit = jaxreg.fit(jaxreg.Linear(), "income", "food", data=jaxreg.datasets.engel())
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     jaxreg.save(jaxreg.bootstrap(fit, seed=0), f"{directory}/engel.npz")
    ...     boot = jaxreg.load(f"{directory}/engel.npz")
    >>> print(boot.names, boot.draws.shape)
    ('intercept', 'income') (9999, 2)
    """
    path = _read_path(path)
    if os.path.exists(path) and (not os.path.isfile(path) or files.is_foreign(path)):
        raise FileExistsError(
            f"{path!r} exists, and is not a file that jaxreg saved. Choose another name, or "
            "remove it first."
        )
    arrays: dict[str, np.ndarray] = {}
    if isinstance(result, Study):
        kind = "study"
        record, arrays = result.record.serialize()
    else:
        kind, record = pack_result(result)
    files.write_archive(path, kind, encode_value(record, arrays), arrays)


def load(path: PathLike, *, fit: Fit | None = None) -> Any:
    """Read what `save` wrote. Nothing is refitted or sampled, and no code in the file is run.

    Parameters
    ----------
    path
        A file; or the `store` directory of a study, which gives the `Study` of all the
        replications in it, whether or not it is complete.
    fit
        The fit that the result came from, computed again; any other raises. Without it a result
        has its draws, scores and default intervals, and whatever follows from those alone.
        Predictions, and intervals that refit, need it.
    """
    path = _read_path(path)
    if fit is not None:
        check_fit(fit)
    if os.path.isdir(path):
        if fit is not None:
            raise ValueError(f"{path!r} is a directory, and a study has no use for `fit`.")
        return load_store(path)
    kind, header, arrays = files.read_any(path)
    if kind.startswith("study "):
        raise FormatError(f"{path!r} is one file of a study's store. Load its directory.")
    if kind not in (*KINDS, "study"):
        raise FormatError(
            f"{path!r} holds a {kind!r}, which this version of jaxreg cannot load as a result."
        )
    if fit is not None and "fit" not in header:
        raise ValueError(f"{path!r} holds a {kind}, which has no use for `fit`. Leave it out.")
    record = decode_value(header, arrays)
    if kind == "study":
        return Study(StudyRecord.deserialize(record, arrays))
    return unpack_result(kind, record, fit)


def _read_path(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a file's name or a `Path`; got {type(path).__name__}.")
    return os.path.expanduser(path)
