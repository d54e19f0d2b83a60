"""The sweep's figure: jaxreg's time against the fastest peer's."""

from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.sweep.cases import SECTIONS
from benchmarks.sweep.results import TARGET_SPEEDUP, Results, get_fastest_peer
from benchmarks.timing import format_duration
from jaxreg.plots.canvas import COLORS, INK

_PANEL_TITLES = {"repeat": "Repeat calls, at every size", "first": "First calls, at the usual size"}


def plot_results(results: Results, path: Path) -> None:
    figure = Figure((10, 5.6), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    limits = np.array([1e-5, 200])
    for ax, (call, title) in zip(panels, _PANEL_TITLES.items(), strict=True):
        styles = zip(SECTIONS.items(), cycle(COLORS), "osD^v<>XP*h", strict=False)
        for (section, cases), color, marker in styles:
            names = {case.name for case in cases}
            times = [
                (get_fastest_peer(record)[1], record[call])
                for name, record in results.iter_successful_records()
                if name in names and (call == "repeat" or record["axis"] == "usual")
            ]
            x, y = np.reshape(times, (-1, 2)).T
            ax.scatter(x, y, 22, color, marker, alpha=0.75, linewidths=0, label=section)
        ax.loglog(limits, limits, color=INK, linewidth=0.8, label="Level with the peer")
        ax.plot(
            limits,
            limits / TARGET_SPEEDUP,
            "--",
            color=INK,
            linewidth=0.8,
            label=f"{TARGET_SPEEDUP} times as fast",
        )
        ax.text(0.97, 0.03, "jaxreg ahead", ha="right", transform=ax.transAxes)
        ax.text(0.03, 0.95, "jaxreg behind", transform=ax.transAxes)
        ax.set(xlim=limits, ylim=limits, title=title, xlabel="fastest peer, repeat call")
    for axis in (panels[0].xaxis, panels[0].yaxis):
        axis.set_major_formatter(FuncFormatter(lambda seconds, _: format_duration(seconds)))
    panels[0].set_ylabel("jaxreg")
    legend_entries = panels[0].get_legend_handles_labels()
    figure.legend(
        *legend_entries, loc="outside lower center", ncols=4, frameon=False, fontsize="small"
    )
    figure.savefig(path, dpi=100)
