"""A bar chart of moefuse beside its peers."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from moefuse.bench.peers import Result

_COLORS = {"moefuse": "#0b7a53", "floor": "#d0d0d0"}
_PEER_COLOR = "#7b8794"


def draw(results: Sequence[Result], title: str, path: Path) -> None:
    """A panel for each result, as their times may be far apart."""
    bars = [len(result.timings) for result in results]
    figure = Figure(figsize=(7, 0.4 + 0.24 * sum(bars) + 0.42 * len(bars)), layout="constrained")
    figure.suptitle(title, fontsize=9)
    panels = figure.subplots(len(results), squeeze=False, height_ratios=bars)[:, 0]
    for panel, result in zip(panels, results, strict=True):
        names, times = list(result.timings), [own.milliseconds for own in result.timings.values()]
        drawn = panel.barh(names, times, color=[_COLORS.get(name, _PEER_COLOR) for name in names])
        panel.bar_label(drawn, fmt="{:.3g} ms", padding=3, fontsize=9)
        panel.set_title(f"{result.shape}, {result.setting}", loc="left", fontsize=9)
        panel.set(xlim=(0, 1.15 * max(times)), xticks=[])
        panel.invert_yaxis()
        panel.tick_params(labelsize=9, length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
