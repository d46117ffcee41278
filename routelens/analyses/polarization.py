"""Paik et al.'s Figure 2: do the links go to 0 and 1 as routing iterates?"""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap
from torch import Tensor
from torch.nn.functional import max_pool1d

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.figures import draw_saved
from routelens.analyses.runner import analyze
from routelens.analyses.sums import Sums, SumsByLayer, taking_part
from routelens.analyses.words import counted
from routelens.capture.adapter import LINKS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.devices import in_float64
from routelens.drawing import (
    COLUMN_WIDTH,
    AnyFigure,
    by_iterations,
    layer_legend,
    layer_title,
    literal,
)
from routelens.iterations import Counts

NEAR = 0.01  # a link below this is near 0, and one above 1 − NEAR is near 1
FINE_BINS = 100  # every threshold is an edge of these, so one count serves the histogram and the shares
BINS = 50
PANELS = {
    "near_zero": "links < 0.01",
    "near_one": "links ≥ 0.99",
    "step": "step in $c$",
    "log_step": r"step in $\ln c$",
}


@register_analysis("polarization")
class Polarization(Analysis):
    """Do the links go to 0 and 1 as routing iterates? (Paik et al., Figure 2)

    This gives a histogram of the links (coupling coefficients) for each layer and iteration count, and measures whether
    they have stopped moving.
    """

    title = "Polarization"
    needs = frozenset([LINKS])
    keys = ("layer", "iterations", "bin_low")
    columns = {
        "near_zero": "share of links below 0.01",
        "above_half": "share of links at 0.5 or more",
        "near_one": "share of links at 0.99 or more",
        "step": "a child's largest change of a link in the last iteration, on average",
        "log_step": "the same for the logarithm of the link",
    }
    headline = ("near_zero", "near_one", "step")
    sweeps = True

    def __init__(self) -> None:
        self.layers = SumsByLayer()

    def update(self, batch: CapturedBatch) -> None:
        for name, layer in batch.trace.items():
            links, *previous = layer.links[:-3:-1]
            counts = _histogram(links)
            if counts[0] and (included := taking_part(links)) is not None:
                links, *previous = (each[included[..., 0]] for each in (links, *previous))
                counts = _histogram(links)
            self.layers[name].add(counts=counts, **(_movement(links, previous[0]) if previous else {}))

    def merge(self, other: Self) -> None:
        self.layers.merge(other.layers)

    def table(self) -> pd.DataFrame:
        return pd.concat(pd.DataFrame({"layer": name, **_rows(sums)}) for name, sums in self.layers.items())

    def overview(self, table: pd.DataFrame) -> pd.DataFrame:
        """One row for each histogram."""
        return table[table.bin_low == 0].drop(columns=["bin_low", "bin_high", "count"])

    def summary(self, table: pd.DataFrame) -> str:
        rows = self.overview(table).drop_duplicates("layer", keep="last")
        if rows.iterations.max() == 1 and ((table["count"] > 0).groupby(table.layer).sum() == 1).all():
            return "With one iteration the links are all equal, so no routing took place."
        last = rows.sort_values("log_step", na_position="first").iloc[-1]  # the layer that moves most
        if last.iterations == 1:
            motion = "there is no earlier iteration to compare with"
        elif last.log_step < 1e-3:
            motion = "the links have stopped moving"
        elif last.step < 1e-3 and last.above_half == 0:
            motion = "the links hardly move"
        elif last.step < 1e-3:
            motion = "the links hardly move, but only because they are saturated: their logits still grow"
        else:
            motion = f"the links still move by {last.step:.2g} per iteration"
        if len(rows) == 1:
            return (
                f"With {counted(last.iterations, 'iteration')}, {last.near_zero:.1%} of the links of layer "
                f"'{last.layer}' are near 0 (below 0.01), {last.above_half:.1%} are at least 0.5, and "
                f"{last.near_one:.1%} are near 1 (0.99 or more). At that point {motion}."
            )
        ends = "; ".join(f"{row.near_zero:.1%} and {row.near_one:.1%} in '{row.layer}'" for row in rows.itertuples())
        return (
            f"With {counted(rows.iterations.max(), 'iteration')}, the shares of links near 0 (below 0.01) and near 1 "
            f"(0.99 or more) are {ends}. In layer '{last.layer}', which moves most, {motion}."
        )

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        layers = table.layer.nunique()
        return COLUMN_WIDTH, sum(_layout(layers)[2]) + 0.35 + 0.06 * layers

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        layers, counts = table.layer.unique(), np.sort(table.iterations.unique())
        rows, columns, heights = _layout(len(layers))
        upper, lower = figure.subfigures(2, height_ratios=heights, squeeze=False).flat

        colours = ListedColormap(colormaps[rcParams["image.cmap"]](np.linspace(0.08, 1, len(counts))))
        grid = upper.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
        for axes, layer in zip(grid, layers, strict=False):
            _stairs(axes, table[table.layer == layer], dict(zip(counts, colours.colors, strict=True)))  # type: ignore[arg-type]
            axes.set_title(layer_title(layer) if len(layers) == 1 else literal(layer), pad=2)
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

        summary = self.overview(table)
        for axes, (column, label) in zip(lower.subplots(2, 2, sharex=True).flat, PANELS.items(), strict=True):
            by_iterations(axes, summary, column)
            axes.set_ylabel(label)
            highest = summary[column].max() if summary[column].max() > 0 else 0.01
            axes.set_ylim(-0.05 * highest, 1.08 * highest)
            if column.startswith("near"):
                axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
                axes.set_xlabel("")
        layer_legend(figure, axes)


def polarization(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Make histograms of the final links, to see whether they go to 0 and 1 as routing iterates.

    The arguments are those of `analyze`. Give several counts, such as `iters="1..10"`, to see the trend.

    Returns a DataFrame with a row for each layer, iteration count and bin (`bin_low`, `bin_high`, `count`). Every row
    also has its histogram's shares of links `near_zero`, `above_half` and `near_one`, and the size of the last
    iteration's change in the links (`step`) and in their logarithms (`log_step`).
    """
    return analyze(model, batches, "polarization", iters, by=by, **options)["polarization"].table


def plot_polarization(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw a table from `polarization`: each layer's histograms, and below them the trends over the iterations.

    - `table`: the table, or several joined with `pd.concat`, which get a panel each.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    return draw_saved(Polarization(), table, caption, figure)


def _histogram(links: Tensor) -> Tensor:
    # Links above 1, which only unnormalised routers have, fall in the last bin.
    bins = (links * FINE_BINS).clamp_(0, FINE_BINS - 1).to(torch.uint8)
    return torch.bincount(bins.as_strided((bins.numel(),), (1,)), minlength=FINE_BINS)


def _movement(links: Tensor, previous: Tensor) -> dict[str, Any]:
    floor = torch.finfo(torch.float32).tiny
    larger, smaller = torch.maximum(links, previous), torch.minimum(links, previous)
    step = in_float64(_row_maxima(larger - smaller)).sum()
    log_step = in_float64(_row_maxima(larger.clamp_min_(floor).div_(smaller.clamp_min_(floor))).log()).sum()
    return {"step": step, "log_step": log_step, "moved": links.numel() // links.shape[-1]}


def _row_maxima(values: Tensor) -> Tensor:
    """The maxima over the last axis, in any shape. On a CPU, pooling takes a third of the time of `amax`."""
    if values.is_cpu and values.is_contiguous() and values.ndim > 2:
        return max_pool1d(values.view(-1, values.shape[-2] * values.shape[-1]), values.shape[-1])
    return values.amax(-1)


def _rows(sums: Sums) -> dict[str, Any]:
    counts, near = sums["counts"].long().numpy(force=True), round(NEAR * FINE_BINS)
    total = max(counts.sum(), 1)
    return {
        "bin_low": np.arange(BINS) / BINS,
        "bin_high": np.arange(1, BINS + 1) / BINS,
        "count": counts.reshape(BINS, -1).sum(1),
        "near_zero": counts[:near].sum() / total,
        "above_half": counts[FINE_BINS // 2 :].sum() / total,
        "near_one": counts[-near:].sum() / total,
        **{name: float(sums[name] / sums["moved"]) if name in sums else math.nan for name in ("step", "log_step")},
    }


def _layout(layers: int) -> tuple[int, int, list[float]]:
    """The rows and columns of histograms, and the heights of the figure's upper and lower part."""
    columns = 1 if layers <= 2 else 2
    rows = -(-layers // columns)
    return rows, columns, [0.6 + rows * (1.2 if layers == 1 else 0.85), 2.1]


def _stairs(axes: Axes, table: pd.DataFrame, colours: dict[int, object]) -> None:
    for count, bins in table.groupby("iterations"):
        edges = [*bins.bin_low, bins.bin_high.iloc[-1]]
        axes.stairs(bins["count"], edges, color=colours[count], linewidth=0.9, zorder=2 + 1 / count)
