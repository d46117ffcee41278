"""Entropy beside input-parent information."""

import numpy as np
import pandas as pd

from routelens.plots.style import (
    COLUMN_WIDTH,
    AnyFigure,
    add_caption,
    by_iterations,
    canvas,
    figure_style,
    layer_legend,
    literal,
)

MEASURES = {"entropy": "normalised entropy", "information": "input-parent information"}


@figure_style()
def plot_entropy(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Lines against the iteration count for a sweep, or bars by layer for one count."""
    figure = _lines(table, figure) if table.layer.duplicated().any() else _bars(table, figure)
    add_caption(figure, caption)
    return figure


def _lines(table: pd.DataFrame, figure: AnyFigure | None) -> AnyFigure:
    figure = canvas(figure, COLUMN_WIDTH, 2.1 + 0.07 * table.layer.nunique())
    for axes, (column, label) in zip(figure.subplots(1, 2), MEASURES.items(), strict=True):
        by_iterations(axes, table, column)
        axes.set(ylabel=label, ylim=(-0.03, 1.03))
    layer_legend(figure, axes)
    return figure


def _bars(table: pd.DataFrame, figure: AnyFigure | None) -> AnyFigure:
    figure = canvas(figure, COLUMN_WIDTH, 1.4 + 0.32 * len(table))
    axes = figure.subplots()
    places = np.arange(len(table))
    for offset, hatch, (column, label) in zip((-0.2, 0.2), ("", "////"), MEASURES.items(), strict=True):
        bars = axes.barh(places + offset, table[column], 0.38, label=label, hatch=hatch, edgecolor="white", lw=0)
        axes.bar_label(bars, fmt="%.3f", padding=2, fontsize="small")
    axes.set_yticks(places, [literal(layer) for layer in table.layer])
    axes.set(xlim=(0, 1.15), xticks=np.linspace(0, 1, 6), ylabel="layer")
    axes.set_xlabel(f"nats / ln J (entropy summed over layers: {table.entropy_sum.iloc[0]:.3f})")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2, columnspacing=1)
    return figure
