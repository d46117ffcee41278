"""What each intervention does to accuracy, and how many predictions it flips."""

import numpy as np
import pandas as pd

from routelens.plots.style import (
    COLUMN_WIDTH,
    AnyFigure,
    add_caption,
    canvas,
    figure_style,
    layer_legend,
    line_style,
    literal,
)

LABELS = {kind: kind for kind in ("identity", "uniform", "matched", "random", "frozen", "shuffled", "hardened")}
LABELS["matched"] = "uniform,\nmatched"


@figure_style()
def plot_interventions(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """A point for each layer and intervention, with the 95% interval of the change in accuracy."""
    layers = table.layer.nunique()
    kinds = [kind for kind in LABELS if kind in set(table.intervention)]
    figure = canvas(figure, COLUMN_WIDTH, 1.1 + len(kinds) * (0.2 + 0.06 * layers) + 0.06 * layers)
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    labelled = table.change.notna().any()
    for index, (layer, rows) in enumerate(table.groupby("layer", sort=False)):
        places = rows.intervention.map(kinds.index) + 0.8 * ((index + 0.5) / layers - 0.5)
        style = line_style(index) | {"linestyle": "none"}
        style |= {"markerfacecolor": "white"} if index >= 8 else {}  # the colours have run out
        left.hlines(places, 100 * rows.change_low, 100 * rows.change_high, color=style["color"], linewidth=0.8)
        left.plot(100 * rows.change if labelled else rows.score_change, places, **style)
        right.plot(100 * rows.flipped, places, label=literal(layer), **style)
    for axes in (left, right):
        axes.axvline(0, color="0.6", linewidth=0.6, zorder=0)
        for place in range(0, len(kinds), 2):
            axes.axhspan(place - 0.5, place + 0.5, color="0.95", linewidth=0, zorder=-1)
    left.set_yticks(np.arange(len(kinds)), [LABELS[kind] for kind in kinds])
    left.set(ylabel="links", ylim=(len(kinds) - 0.5, -0.5))
    left.set_xlabel("change in accuracy\n(points, 95% interval)" if labelled else "largest change\nin a class score")
    top = max(1.0, 100 * table.flipped.max())
    right.set(xlabel="predictions\nflipped (%)", xlim=(-0.08 * top, 1.1 * top))
    layer_legend(figure, right)
    add_caption(figure, caption)
    return figure
