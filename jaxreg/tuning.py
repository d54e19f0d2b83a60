"""Every setting that differs between a CPU and an accelerator."""

import sys
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class Tuning:
    """The settings of one platform. None of them changes a result beyond rounding."""

    is_host: bool
    """Whether device memory is the host's, so that transfers are free and cores take chunks."""
    min_job_bytes: int
    """A job with less working memory than this, over all its elements, runs on the CPU."""
    relative_speed: int
    """How much more work a study gives to each call than on a CPU."""

    target_chunk_bytes: int
    """The working memory of a chunk, if the memory budget allows it."""
    max_chunk_size: int
    bootstrap_chunk_sizes: tuple[int, ...]
    """Limits on the chunks of a small bootstrap, where padding is computed and not skipped."""
    count_ratio: int
    """Counts of data sets or elements are padded to powers of this, to share compiled code."""
    max_draw_values: int
    """How many random values are drawn together. Counting rows is faster within the cache."""
    max_draw_size: int
    count_dtype: str
    """That of a unit's count in a resample, which never comes near 256."""
    transfer_size: int
    """How many adjacent replicates are drawn again, and copied to the host, to get one."""
    min_compaction_size: int
    """`iterate_batched` advances an eighth of a chunk at a time, but no fewer than this."""
    compacts_warm_starts: bool
    """Whether refits, whose step counts vary little, gain from `iterate_batched`."""

    table_values: int
    """The size of a block of the table of row products that Gram matrices are made from."""
    max_block_rows: int

    scans_band_rows: bool
    """Whether the sweep operator's matrices are processed a row at a time, or all at once."""
    gp_inverse_order: int
    """The largest Cholesky factor that is inverted directly, and not by block recursion."""
    gp_gradient_values: int
    """How many covariances are differentiated together, in the exact likelihood."""
    gp_sparse_rows: int
    """How many rows are processed together, in the sparse likelihood."""
    gp_scan_lanes: int
    """The most blocks of rows, over all data sets, that the state-space solver scans together."""
    gp_scan_values: int
    """The limit on the entries of one state matrix over all those blocks, which the cache sets."""
    gp_max_unblocked_rows: int
    """A series of up to this many rows is one block, whose scan compiles in a third of the time."""
    gp_prediction_sizes: tuple[int, ...]
    """The numbers of points that can be predicted together, in increasing order."""
    subchain_length: int
    """Fixed-length HMC makes each chain from subchains of this many draws, which run together.

    This setting changes the draws of a posterior, though not their distribution.
    """
    vectorizes_sums: bool = False
    """Whether sums over rows take two stages. `vectorize_sums` sets it for a long job."""


CPU_TUNING = Tuning(
    is_host=True,
    min_job_bytes=0,
    relative_speed=1,
    target_chunk_bytes=2**22,
    max_chunk_size=5000,
    bootstrap_chunk_sizes=(),
    count_ratio=4,
    max_draw_values=2**16,
    max_draw_size=500,
    count_dtype="uint8",
    transfer_size=_UNLIMITED,
    min_compaction_size=_UNLIMITED,
    compacts_warm_starts=False,
    table_values=2**16,
    max_block_rows=2048,
    scans_band_rows=True,
    gp_inverse_order=140,
    gp_gradient_values=2**18,
    gp_sparse_rows=2000,
    gp_scan_lanes=32,
    gp_scan_values=512,
    gp_max_unblocked_rows=2048,
    gp_prediction_sizes=(64, 512),
    subchain_length=_UNLIMITED,
)
# These follow from a card's architecture, and are not measured.
GPU_TUNING = Tuning(
    is_host=False,
    min_job_bytes=2**26,
    relative_speed=20,
    target_chunk_bytes=_UNLIMITED,
    max_chunk_size=100_000,
    bootstrap_chunk_sizes=(2500, 10_000),
    count_ratio=2,
    max_draw_values=_UNLIMITED,
    max_draw_size=_UNLIMITED,
    count_dtype="int32",
    transfer_size=250,
    min_compaction_size=2048,
    compacts_warm_starts=True,
    table_values=2**20,
    max_block_rows=8192,
    scans_band_rows=False,
    gp_inverse_order=1024,
    gp_gradient_values=2**22,
    gp_sparse_rows=16_000,
    gp_scan_lanes=16_384,
    gp_scan_values=_UNLIMITED,
    gp_max_unblocked_rows=0,
    gp_prediction_sizes=(64, 512, 4096),
    subchain_length=50,
)

_current_tuning = ContextVar("tuning", default=CPU_TUNING)


def get_tuning() -> Tuning:
    """Return the tuning of the kernel that is being traced."""
    return _current_tuning.get()


@contextmanager
def use_tuning(tuning: Tuning) -> Generator[None]:
    """Trace kernels for `tuning`, which must also be one of their static arguments."""
    token = _current_tuning.set(tuning)
    try:
        yield
    finally:
        _current_tuning.reset(token)
