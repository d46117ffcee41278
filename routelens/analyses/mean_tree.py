"""The parse tree of a whole data set: where each input goes on average."""

from __future__ import annotations

import math
from typing import Any, Self

import pandas as pd
from matplotlib.ticker import MaxNLocator

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.figures import draw_saved
from routelens.analyses.runner import analyze
from routelens.analyses.sums import SumsByLayer, long_table
from routelens.capture.adapter import LINKS, OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.drawing import PAGE_WIDTH, AnyFigure, literal
from routelens.iterations import Counts
from routelens.routing.maths import shares

MOST_SPREAD = 0.5  # the standard deviation of a link that is 0 on half of the images and 1 on the rest


@register_analysis("mean-tree")
class MeanTree(Analysis):
    """The mean link between each child and each parent, and how much it varies between images.

    Each cell is one child and one parent, averaged over all images and positions. The scales are absolute, so a blank
    map means that no child has a usual parent, or that no link varies. A strong link that never varies is fixed
    wiring.
    """

    title = "Mean tree"
    file_name = "mean_tree"
    needs = frozenset([LINKS, OUTPUTS])
    keys = ("layer", "iterations", "input", "output")
    headline = ("std",)

    def __init__(self) -> None:
        self.layers = SumsByLayer()

    def update(self, batch: CapturedBatch) -> None:
        for name, layer in batch.trace.items():
            self.layers[name].add_moments("links", shares(layer.links[-1]), layer)
            if layer.activations is not None:
                self.layers[name].add_moments("activations", layer.activations)

    def merge(self, other: Self) -> None:
        self.layers.merge(other.layers)

    def table(self) -> pd.DataFrame:
        tables = []
        for name, sums in self.layers.items():
            mean = sums.mean("links")
            activation = (
                sums.mean("activations").unsqueeze(-2).expand_as(mean) if "activations" in sums else mean * math.nan
            )
            values = {"mean": mean, "std": sums.std("links"), "activation": activation}
            over_positions = {key: each.reshape(-1, *mean.shape[-2:]).mean(0) for key, each in values.items()}
            tables.append(long_table(name, ["input", "output"], over_positions))
        return pd.concat(tables)

    def overview(self, table: pd.DataFrame) -> pd.DataFrame:
        """Each layer's means."""
        names = [name for name in table if name not in ("input", "output", "mean", "std", "activation")]
        return table.groupby(names, sort=False, as_index=False)[["mean", "std", "activation"]].mean()

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        return PAGE_WIDTH, 0.9 + 1.1 * table.layer.nunique()

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        """For each layer, a map of the mean links beside one of their spread. Neither scale adapts to the values."""
        layers = last_count(table).groupby("layer", sort=False)
        grid = figure.subplots(layers.ngroups, 2, squeeze=False)
        for (left, right), (name, rows) in zip(grid, layers, strict=True):
            mean, spread = (rows.pivot(index="output", columns="input", values=each) for each in ("mean", "std"))
            uniform, look = 1 / max(len(mean), 2), {"vmin": 0, "aspect": "auto", "interpolation": "none"}
            left.imshow((mean - uniform) / (1 - uniform), cmap="Blues", vmax=1, **look)
            right.imshow(spread, cmap="Oranges", vmax=MOST_SPREAD, **look)
            strongest = f"mean links up to {mean.max(axis=None):.3f} (uniform: {1 / len(mean):.3f})"
            left.set_title(f"{literal(name)}: {strongest}", fontsize="small", loc="left")
            right.set_title(f"standard deviations up to {spread.max(axis=None):.3f}", fontsize="small", loc="left")
            left.set_ylabel("parent")
            for axis in (left.xaxis, left.yaxis, right.xaxis, right.yaxis):
                axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        for axes in grid[-1]:
            axes.set_xlabel("child")
        means, _ = (
            figure.colorbar(
                column[0].images[0],
                ax=column,
                location="bottom",
                label=label,
                shrink=0.7,
                aspect=30,
                pad=0.1 / len(grid),
            )
            for column, label in zip(grid.T, ("mean link", "standard deviation over images"), strict=True)
        )
        means.set_ticks([0, 1], labels=["uniform or less", "certain"])


def last_count(table: pd.DataFrame) -> pd.DataFrame:
    """Each layer's rows at its highest iteration count."""
    return table[table.iterations == table.groupby("layer").iterations.transform("max")]


def mean_tree(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Measure the mean link between each child and each parent, and its standard deviation over images.

    The arguments are those of `analyze`. In a convolutional layer, the positions are averaged.

    Returns a table with a row for each layer, child (`input`) and parent (`output`).
    """
    return analyze(model, batches, "mean-tree", iters, by=by, **options)["mean-tree"].table


def plot_mean_tree(mean: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw the table of `mean_tree` as maps of child by parent, on a scale from uniform to certain.

    - `mean`: the table. Several that were stacked get a panel each.
    - `caption`: a line above the figure.
    - `figure`: a figure or subfigure of your own to draw on.

    Returns the figure.
    """
    return draw_saved(MeanTree(), mean, caption, figure)
