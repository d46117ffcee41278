"""Histograms of the links, above the shares at each end and the movement at each step."""

import numpy as np
import pandas as pd
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap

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

PANELS = {
    "near_zero": "links < 0.01",
    "near_one": "links ≥ 0.99",
    "step": "step in $c$",
    "log_step": r"step in $\ln c$",
}


def polarization_summary(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each histogram."""
    return table.drop(columns=["bin_low", "bin_high", "count"]).drop_duplicates(["layer", "iterations"])


@figure_style()
def plot_polarization(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """The histograms of each layer, above the shares at each end and the size of each step."""
    layers, counts = table.layer.unique(), np.sort(table.iterations.unique())
    columns = 1 if len(layers) <= 2 else 2
    rows = -(-len(layers) // columns)
    heights = [0.6 + rows * (1.2 if len(layers) == 1 else 0.85), 2.1]
    figure = canvas(figure, COLUMN_WIDTH, sum(heights) + 0.35 + 0.06 * len(layers))
    add_caption(figure, caption)
    upper, lower = figure.subfigures(2, height_ratios=heights, squeeze=False).flat

    colours = ListedColormap(colormaps[rcParams["image.cmap"]](np.linspace(0.08, 1, len(counts))))
    grid = upper.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, layer in zip(grid, layers, strict=False):
        _histograms(axes, table[table.layer == layer], dict(zip(counts, colours.colors, strict=True)))  # type: ignore[arg-type]
        axes.set_title(f"layer: {literal(layer)}" if len(layers) == 1 else literal(layer), pad=2)
    # Logarithmic, since links near 0 outnumber all the others.
    grid[0].set(yscale="log", xlim=(-0.01, 1.01), ylim=(0.7, 3 * table["count"].max()))
    grid[0].minorticks_off()
    if len(grid) > len(layers):
        grid[-1].set_visible(False)
        grid[-1 - columns].tick_params(labelbottom=True)
    upper.supxlabel("link strength $c_{ij}$")
    upper.supylabel("number of links")
    scale = ScalarMappable(BoundaryNorm(np.arange(len(counts) + 1) - 0.5, len(counts)), colours)
    key = upper.colorbar(scale, ax=grid, label="iterations", aspect=18 * rows, pad=0.02)
    shown = np.arange(len(counts))[:: -(-len(counts) // 10)]
    key.set_ticks(shown.tolist(), labels=[str(count) for count in counts[shown]])
    key.minorticks_off()

    summary = polarization_summary(table)
    for axes, (column, label) in zip(lower.subplots(2, 2, sharex=True).flat, PANELS.items(), strict=True):
        by_iterations(axes, summary, column)
        axes.set_ylabel(label)
        highest = summary[column].max() if summary[column].max() > 0 else 0.01
        axes.set_ylim(-0.05 * highest, 1.08 * highest)
        if column.startswith("near"):
            axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
            axes.set_xlabel("")
    layer_legend(figure, axes)
    return figure


def _histograms(axes: Axes, table: pd.DataFrame, colours: dict[int, object]) -> None:
    for count, bins in table.groupby("iterations"):
        edges = [*bins.bin_low, bins.bin_high.iloc[-1]]
        axes.stairs(bins["count"], edges, color=colours[count], linewidth=0.9, zorder=2 + 1 / count)
