"""What the samplers share: their inputs, their seeds, and running chains a segment at a time.

A segment is one engine call. Its length is an argument, so the compiled code is the same for any
number of draws, and the chains' states stay on the device between segments.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt64

from jaxreg.bayes.priors import ProperPriors
from jaxreg.bayes.target import TargetData, TargetDensity
from jaxreg.engine.arrays import fetch_arrays
from jaxreg.engine.elements import ElementBatch, ElementCost
from jaxreg.engine.program import Kernel
from jaxreg.engine.progress import Progress
from jaxreg.engine.random import compute_splitmix, get_dataset_stream
from jaxreg.engine.run import map_batched
from jaxreg.numerics.stacks import PyTree

STATISTICS = ("diverging", "energy", "lp", "n_steps", "acceptance_rate", "step_size")
UNEVALUATED_POTENTIAL = 1e30
"""The potential of a new chain. It is so high that the first proposal is accepted."""
BYTES_PER_VALUE = 128
"""An upper estimate of the memory that a gradient needs for each value that it computes with."""
# Segments are short enough for the progress bar and for Ctrl-C, however costly the model.
_MAX_SEGMENT_VALUES = 2**23
_MIN_SEGMENT_LENGTH = 10
_MAX_SEGMENT_LENGTH = 200
# On a CPU, one call takes as many elements as have this many values, to amortize its overhead.
_VALUES_PER_CALL = 2**13
_MAX_ELEMENTS_PER_CALL = 128

type TargetOperand = tuple[TargetData, ProperPriors]


class ChainSettings(NamedTuple):
    """The arguments of `posterior`. `draw_count` and `warmup` are for each chain."""

    chain_count: int
    draw_count: int
    warmup: int
    progress: bool | None


class ChainDraws(NamedTuple):
    """Draws, and the sampler's `STATISTICS` at each."""

    values: Float[Any, "*chains draws size"]
    statistics: Float[Any, "*chains draws 6"]

    def store_segment(
        self, datasets: np.ndarray, draws: slice, segment: Self, subchain_length: int = 0
    ) -> None:
        """Copy the first draws of `segment` to the range `draws` of the chains of `datasets`.

        The chains of `segment` are on one axis. If each has several subchains, `draws` is the range
        within a subchain.
        """
        for output, block in zip(self, fetch_arrays(segment), strict=True):
            subchains = block.reshape(len(datasets), output.shape[1], -1, *block.shape[1:])
            for index in range(subchains.shape[2]):
                destination = output[:, :, index * subchain_length :][:, :, draws]
                destination[datasets] = subchains[:, :, index, : destination.shape[2]]


@dataclass(frozen=True, eq=False)
class SamplingProblem:
    """A stack of posteriors, and the indices of the `datasets` to sample."""

    target: TargetDensity
    data: TargetData
    user_priors: ProperPriors
    value_count: int
    """About how many values one gradient computes with."""
    datasets: Int[np.ndarray, " count"]
    key: np.ndarray
    attempt: int

    @property
    def size(self) -> int:
        """The dimension of a position."""
        return self.whitened_size + self.target.latent_size

    @property
    def whitened_size(self) -> int:
        """The dimension of a position without its latent values."""
        return len(self.target.has_bounds)

    @property
    def is_stacked(self) -> bool:
        """Whether `data` has several data sets. Otherwise there are few elements to batch."""
        return len(self.data.prior_location) > 1

    @property
    def segment_length(self) -> int:
        """The most draws that one segment may take."""
        length = _MAX_SEGMENT_VALUES // self.value_count
        return min(max(length, _MIN_SEGMENT_LENGTH), _MAX_SEGMENT_LENGTH)

    @property
    def chain_bytes(self) -> int:
        """The working memory of one chain."""
        record_bytes = 8 * self.segment_length * (self.size + len(STATISTICS))
        return BYTES_PER_VALUE * self.value_count + 24 * self.whitened_size**2 + 3 * record_bytes

    def make_batch(self, elements: PyTree, group_size: int = 1) -> ElementBatch:
        """Return a batch whose operand is a `TargetOperand`.

        `elements` has an equal number of rows for each of `datasets`. A CPU vectorizes over
        `group_size` of them.
        """
        count = max(map(len, jax.tree.leaves(elements)))
        call_size = 1
        if self.is_stacked:
            call_size = min(_VALUES_PER_CALL // self.value_count, _MAX_ELEMENTS_PER_CALL)
        # A power of 2, so that nearby sizes of data share their code.
        group_count = 2 ** (max(call_size // group_size, 1).bit_length() - 1)
        cost = ElementCost(
            self.chain_bytes, group_size, group_count, "quick compilation", is_slow=group_size == 1
        )
        datasets = np.repeat(self.datasets, count // len(self.datasets))
        return ElementBatch(make_operand(self.data, self.user_priors), elements, cost, datasets)

    def derive_seeds(self, chain_count: int) -> UInt64[np.ndarray, " elements"]:
        """Return a seed for each chain of each of `datasets`.

        It depends only on `key`, `attempt`, the data set's stream and the chain's index.
        """
        keys, streams = get_dataset_stream(self.key, self.datasets)  # type: ignore[type-var]
        seeds = np.zeros(len(self.datasets), np.uint64)
        for word in (keys[..., 0], keys[..., 1], self.attempt, streams):
            seeds = derive_seed(seeds, np.broadcast_to(word, seeds.shape))
        return derive_seed(seeds[:, None], np.arange(chain_count)).ravel()


def make_operand(data: TargetData, user_priors: ProperPriors) -> TargetOperand:
    """Return the stacks that a kernel takes. All data sets share `user_priors`."""
    return data, jax.tree.map(lambda leaf: leaf[None], user_priors)


def derive_seed(seeds: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return an independent seed for each pair of `seeds` and `indices`, which broadcast."""
    # The complement keeps these counters apart from those of a seed's own random numbers.
    return compute_splitmix(seeds, ~indices.astype(np.uint64))


def draw_initial_positions(seeds: np.ndarray, size: int, radius: float) -> np.ndarray:
    """Return a position for each of `seeds`, with each coordinate uniform within `radius` of 0.

    Dispersed starts let R-hat detect non-convergence.
    """
    words = compute_splitmix(seeds[:, None], np.arange(size, dtype=np.uint64) + 2**61)
    return radius * (words * 2.0**-63 - 1)


class SegmentRunner:
    """Holds `chains`, and advances them by ``kernel(operand, (chain, control))``.

    The kernel returns the chain's new state, and the `ChainDraws` of the segment. `control` has a
    `length`, and those of all the segments sum to `total_length`.
    """

    def __init__(
        self,
        problem: SamplingProblem,
        kernel: Kernel,
        chains: PyTree,
        total_length: int,
        progress: bool | None,
        group_size: int = 1,
    ) -> None:
        self.chains = chains
        self._kernel = kernel
        self._batch = problem.make_batch(chains, group_size)
        self._chain_count = self._batch.grid.shape[1]
        self._progress = Progress(total_length * self._chain_count, progress, "draws")
        self._finished_count = 0

    def run_segment(self, control: PyTree) -> ChainDraws:
        """Advance every chain under the scalars in `control`, and leave the draws on the device."""
        shared_control = jax.tree.map(lambda value: np.array([value]), control)
        self._batch = self._batch.with_elements((self.chains, shared_control))
        self.chains, draws = map_batched(self._kernel, self._batch)
        self._finished_count += control.length * self._chain_count
        self._progress.update(self._finished_count)
        return draws

    def close(self) -> None:
        """Remove the progress bar."""
        self._progress.close()


@jax.custom_batching.custom_vmap
def unbatch_control[Control](control: Control) -> Control:
    """Return `control`, which is equal for all chains, without a batch axis under `jax.vmap`.

    A loop with a batched trip count would copy every draw of the segment at each iteration.
    """
    return control


@unbatch_control.def_vmap
def _select_first_control(size: int, batched: list[PyTree], control: PyTree) -> PyTree:
    def select_first(leaf: Array, is_batched: bool) -> Array:
        return leaf[0] if is_batched else leaf

    return jax.tree.map(select_first, control, batched[0]), jax.tree.map(lambda _: False, control)
