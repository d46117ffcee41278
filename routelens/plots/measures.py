"""The further measures, by layer."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from routelens.plots.style import (
    PAGE_WIDTH,
    AnyFigure,
    add_caption,
    by_iterations,
    canvas,
    colour,
    figure_style,
    layer_legend,
    literal,
)

PANELS = {
    "t_score": "T-score",
    "d_score": "D-score",
    "dyr": "dynamics (dyr)",
    "active_rate": "share active",
    "dead_rate": "share dead",
    "steady": "share steady",
}


@figure_style()
def plot_measures(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Lines against the iteration count for a sweep, or bars by layer for one count."""
    if table.layer.duplicated().any():
        figure = canvas(figure, PAGE_WIDTH, 3.4 + 0.05 * table.layer.nunique())
        for axes, (column, label) in zip(figure.subplots(2, 3, sharex=True).flat, PANELS.items(), strict=True):
            by_iterations(axes, table, column)
            top = _top(table[column])
            axes.set(ylabel=label, ylim=(-0.03 * top, 1.03 * top))
        layer_legend(figure, axes)
    else:
        figure = canvas(figure, PAGE_WIDTH, 0.9 + 0.25 * len(table))
        grid = figure.subplots(1, len(PANELS), sharey=True)
        for axes, (column, label) in zip(grid, PANELS.items(), strict=True):
            _bars(axes, table[column])
            axes.set_xlabel(label)
        grid[0].set_yticks(range(len(table)), [literal(layer) for layer in table.layer])
        grid[0].set(ylabel="layer", ylim=(len(table) - 0.4, -0.6))
    add_caption(figure, caption)
    return figure


def _top(values: pd.Series) -> float:
    """1, unless a router's activations are unbounded."""
    return max(1.0, values.fillna(0).max())


def _bars(axes: Axes, values: pd.Series) -> None:
    bars = axes.barh(np.arange(len(values)), values.fillna(0), 0.6, color=colour(0))
    axes.bar_label(
        bars, ["none" if pd.isna(value) else f"{value:.3f}" for value in values], padding=2, fontsize="small"
    )
    axes.set(xlim=(0, 1.5 * _top(values)), xticks=np.array([0, 0.5, 1]) * np.ceil(_top(values)))
