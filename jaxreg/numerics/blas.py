"""Limiting BLAS to one thread during jaxreg's computations.

After a product, OpenBLAS's threads spin for about a tenth of a second. They save a mid-sized
product far less than that, and take cores from the refits that come next.
"""

import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from typing import Protocol

from threadpoolctl import ThreadpoolController

# In multiplications: below this range BLAS uses one thread anyway, and above it threads help.
_LIMITED_WORK_RANGE = (2**13, 2**29)


class _ThreadLimit(Protocol):
    def restore_original_limits(self) -> None: ...


_lock = threading.Lock()
_limits: list[_ThreadLimit | None] = []


@cache
def _find_blas_libraries(scipy_loaded: bool) -> ThreadpoolController:
    # SciPy loads a second copy of BLAS, which JAX's factorisations use.
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads(multiplication_count: int = _LIMITED_WORK_RANGE[0]) -> Generator[None]:
    """Limit BLAS to one thread for a mid-sized job. The last caller to exit restores the count."""
    if not _LIMITED_WORK_RANGE[0] <= multiplication_count < _LIMITED_WORK_RANGE[1]:
        yield
        return
    with _lock:
        _limits.append(
            None if _limits else _find_blas_libraries("scipy.linalg" in sys.modules).limit(limits=1)
        )
    try:
        yield
    finally:
        with _lock:
            if (limit := _limits.pop()) is not None:
                limit.restore_original_limits()
