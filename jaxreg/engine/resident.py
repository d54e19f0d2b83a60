"""An operand that many batches share, and that goes to an accelerator only once."""

import threading

import jax
import numpy as np

from jaxreg.engine.arrays import DeviceArray, run_where_stored, unwrap_arrays
from jaxreg.engine.devices import DeviceGroup
from jaxreg.numerics.stacks import PyTree, select_datasets

_upload_lock = threading.Lock()
_select_on_device = run_where_stored(select_datasets)


class ResidentStacks:
    """An operand for `ElementBatch`: NumPy stacks, which an accelerator keeps after first use.

    On a CPU, batches share compiled code whether or not the data sets share a stack.
    """

    def __init__(self, stacks: PyTree) -> None:
        self.stacks = stacks
        self._copies: dict[jax.Device, list[DeviceArray]] = {}

    def __reduce__(self) -> tuple[type, tuple[PyTree]]:
        return ResidentStacks, (self.stacks,)

    def gather_leaves(self, datasets: np.ndarray, device_group: DeviceGroup) -> list[PyTree]:
        """Return the leaves of `datasets`, on the device if `device_group` is one accelerator."""
        leaves = jax.tree.leaves(self.stacks)
        if device_group.tuning.is_host or len(device_group) > 1:
            # A single index gives a view, not a copy.
            index = slice(datasets[0], datasets[0] + 1) if len(datasets) == 1 else datasets
            return select_datasets(leaves, index)
        device = device_group.devices[0]
        with _upload_lock:
            if device not in self._copies:
                self._copies[device] = list(map(DeviceArray, device_group.replicate_inputs(leaves)))
        if all(len(leaf) == 1 for leaf in leaves):
            return unwrap_arrays(self._copies[device])
        return unwrap_arrays(_select_on_device(self._copies[device], datasets))
