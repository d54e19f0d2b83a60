"""A progress bar that appears only after a run has lasted `DELAY_SECONDS`."""

__lazy_modules__ = ["tqdm"]

import sys
import time

from tqdm import tqdm

DELAY_SECONDS = 2.0


class Progress:
    """Counts refits. ``show=None`` draws the bar in terminals and notebooks, not in logs."""

    def __init__(self, total: int, show: bool | None, unit: str = "refits") -> None:
        is_interactive = "ipykernel" in sys.modules or (
            sys.stderr is not None and sys.stderr.isatty()
        )
        self._show = is_interactive if show is None else show
        self._total = total
        self._unit = unit
        self._start_time = time.monotonic()
        self._bar: tqdm | None = None

    def update(self, finished_count: int) -> None:
        """Record that `finished_count` refits have finished in total."""
        if self._bar is not None:
            self._bar.update(finished_count - self._bar.n)
        elif (
            self._show
            and finished_count < self._total
            and time.monotonic() - self._start_time > DELAY_SECONDS
        ):
            # The text bar works in notebooks too, and needs no widgets there.
            self._bar = tqdm(
                total=self._total,
                initial=finished_count,
                unit=f" {self._unit}",
                unit_scale=True,
                leave=False,
            )

    def close(self) -> None:
        """Remove the bar."""
        if self._bar is not None:
            self._bar.close()
