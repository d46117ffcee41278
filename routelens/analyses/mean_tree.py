"""The parse tree of a whole data set: where each input goes on average."""

from __future__ import annotations

import math
import textwrap
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.figures import draw_saved
from routelens.analyses.runner import analyze
from routelens.analyses.sums import SumsByLayer, long_table
from routelens.capture.adapter import LINKS, OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.drawing import (
    COLUMN_WIDTH,
    AnyFigure,
    literal,
)
from routelens.iterations import Counts
from routelens.routing.maths import shares

ACTIVATION = colormaps["Blues"]


@register_analysis("mean-tree")
class MeanTree(Analysis):
    """The mean and spread over images of the link between each pair of types.

    A link that hardly varies between images is fixed wiring.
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
        return COLUMN_WIDTH, 1.7 + 0.55 * table.layer.nunique()

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        """A band for each layer, with a line from each input to its strongest parent on average."""
        axes = figure.subplots()
        mean = table[table.iterations == table.groupby("layer").iterations.transform("max")]
        spread = Normalize(0, max(0.01, mean["std"].max()))
        for level, (_, band) in enumerate(mean.groupby("layer", sort=False)):
            strongest = band[band["mean"] == band.groupby("input")["mean"].transform("max")]
            strongest = strongest.drop_duplicates("input", keep=False)  # a tie is no parent
            inputs, outputs = band.input.nunique(), band.output.nunique()
            # Hundreds of inputs are readable only when grouped by parent.
            places = strongest.input if inputs <= 32 else strongest.output.rank(method="first") - 1
            lines = [
                [((place + 0.5) / inputs, level + 0.1), ((output + 0.5) / outputs, level + 1)]
                for place, output in zip(places, strongest.output, strict=True)
            ]
            widths = (0.4 + 2.2 * strongest["mean"]) * min(1, (32 / inputs) ** 0.5)
            edges = LineCollection(lines, linewidths=widths, array=strongest["std"], cmap="copper", norm=spread)
            axes.add_collection(edges)
            activations = band.groupby("output").activation.first().fillna(0).clip(upper=1)
            places = (activations.index + 0.5) / outputs
            size = min(10, 150 / outputs) ** 2
            axes.scatter(
                places, [level + 1] * outputs, size, ACTIVATION(activations), edgecolors="0.2", lw=0.4, zorder=3
            )
            for place, (output, activation) in zip(places, activations.items(), strict=True) if outputs <= 16 else ():
                ink = "w" if activation > 0.6 else "k"
                axes.text(place, level + 1, output, ha="center", va="center_baseline", fontsize="x-small", color=ink)
        layers = mean.layer.unique()
        names = [literal(textwrap.fill(layer.replace(".", ". "), 12)) for layer in layers]
        axes.set_yticks(np.arange(len(layers)) + 0.55, names, rotation=90, va="center")
        axes.set(xlim=(-0.02, 1.02), ylim=(0.05, len(layers) + 0.15), xticks=[])
        axes.set_xlabel("each input, joined to its strongest mean parent\n(line width: mean link)", fontsize="small")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        key = figure.colorbar(edges, ax=axes, location="bottom", aspect=40, shrink=0.7, pad=0.02)
        key.set_label("standard deviation of the link over images", fontsize="small")


def mean_tree(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """The mean and spread over images of the link between each pair of types, averaged over positions.

    The arguments are those of `analyze`.
    """
    return analyze(model, batches, "mean-tree", iters, by=by, **options)["mean-tree"].table


def plot_mean_tree(mean: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Each input, joined to its strongest parent on average. Stacked tables get a panel each."""
    return draw_saved(MeanTree(), mean, caption, figure)
