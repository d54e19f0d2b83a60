"""pandas tables and series as plain values and arrays, with their labels, dtypes and notes."""

from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.reports import get_summary_type
from jaxreg.storage.values import Record, convert_label

type _PackedColumn = np.ndarray | list[object] | Record


def pack_table(table: pd.DataFrame | pd.Series) -> Record:
    """Describe a table, a column at a time."""
    attrs = dict(table.attrs)
    if isinstance(attrs.get("statistics"), dict):
        attrs["statistics"] = {
            key: convert_label(value) for key, value in attrs["statistics"].items()
        }
    record = {"index": pack_index(table.index), "attrs": attrs}
    if isinstance(table, pd.Series):
        return record | {
            "form": "series",
            "name": convert_label(table.name),
            "data": [_pack_column(table)],
        }
    return record | {
        "form": "summary" if isinstance(table, get_summary_type()) else "frame",
        "columns": pack_index(table.columns),
        "data": [_pack_column(column) for _, column in table.items()],
    }


def unpack_table(record: Record) -> Any:
    """Return a new table, which shares nothing with the record."""
    index = unpack_index(record["index"])
    columns = [_unpack_column(column) for column in record["data"]]
    if record["form"] == "series":
        table = columns[0].set_axis(index).rename(None)
        table.name = record["name"]
    else:
        table = pd.DataFrame(dict(enumerate(columns)), index=range(len(index)))
        table.index = index
        table.columns = unpack_index(record["columns"])
        table = get_summary_type()(table) if record["form"] == "summary" else table
    table.attrs = deepcopy(record["attrs"])
    return table


def pack_index(index: pd.Index) -> Record:
    """Describe the labels and names of `index`."""
    record: Record = {"names": [convert_label(name) for name in index.names]}
    if isinstance(index, pd.MultiIndex):
        levels = [pack_index(level) for level in index.levels]
        return record | {"levels": levels, "codes": [np.asarray(codes) for codes in index.codes]}
    if isinstance(index, pd.RangeIndex):
        return record | {"range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        # A custom calendar cannot be reconstructed from its frequency string.
        has_frequency_string = pd.tseries.frequencies.to_offset(index.freqstr) == index.freq
        record["frequency"] = index.freqstr if has_frequency_string else None
    return record | {"labels": _pack_column(index)}


def unpack_index(record: Record) -> pd.Index:
    """Invert `pack_index`."""
    names = record["names"]
    if "levels" in record:
        levels: list[Any] = [unpack_index(level) for level in record["levels"]]
        return pd.MultiIndex(levels, record["codes"], names=names, verify_integrity=False)
    if "range" in record:
        return pd.RangeIndex(*record["range"], name=names[0])
    labels = _unpack_column(record["labels"])
    index = pd.Index(labels.array, dtype=labels.dtype, name=names[0], tupleize_cols=False)
    if record.get("frequency"):
        index_type = pd.DatetimeIndex if isinstance(index, pd.DatetimeIndex) else pd.TimedeltaIndex
        return index_type(index, freq=record["frequency"])
    return index


def _pack_column(column: pd.Series | pd.Index) -> _PackedColumn:
    """Return `column` as a NumPy array if its dtype allows, otherwise as a list or as codes."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = pack_index(dtype.categories)
        codes = np.asarray(column.array.codes)
        return {"categories": categories, "ordered": bool(dtype.ordered), "codes": codes}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"zone": str(dtype.tz), "utc": column.array.tz_convert(None).to_numpy()}
    if not isinstance(dtype, np.dtype):
        codes, values = column.array.factorize()
        return {"dtype": str(dtype), "values": list(values), "codes": codes}
    if not dtype.hasobject:
        return column.to_numpy()
    return (
        [convert_label(label) for label in column] if isinstance(column, pd.Index) else list(column)
    )


def _unpack_column(record: _PackedColumn) -> pd.Series:
    if isinstance(record, np.ndarray):
        return pd.Series(record, copy=True)
    if isinstance(record, list):
        return pd.Series(np.fromiter(record, object, len(record)), dtype=object)
    if "categories" in record:
        categories = unpack_index(record["categories"])
        return pd.Series(pd.Categorical.from_codes(record["codes"], categories, record["ordered"]))
    if "zone" in record:
        return pd.Series(record["utc"]).dt.tz_localize("UTC").dt.tz_convert(record["zone"])
    values = pd.Series(record["values"], dtype=record["dtype"])
    return values.reindex(record["codes"]).reset_index(drop=True)
