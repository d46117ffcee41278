"""AND/OR derivations, with each child shown as its region of the image, and the mean tree of a data set."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import FigureBase
from matplotlib.patches import Rectangle

from routelens.plots.style import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    AnyFigure,
    add_caption,
    canvas,
    colour,
    figure_style,
    literal,
)

if TYPE_CHECKING:
    from routelens.analyses.parse_tree import Node, ParseTree

# A tree is laid out in columns one unit wide, with y running down. These are distances below an AND node.
BARS, PICTURE, SIDE, LEVEL = 0.88, 0.9, 0.86, 2.35
BAR_HEIGHT = 0.24
INCHES_PER_COLUMN = 0.62
ACTIVATION = colormaps["Blues"]
KEY = (
    "Circle (AND): a capsule's type, shaded by activation, and how many of the children that choose it are drawn. "
    "Picture (OR): a child's region and input number, under its links to all parents. Dashed: it prefers another."
)


@figure_style()
def plot_parse_trees(
    trees: Sequence[ParseTree], mean: pd.DataFrame | None = None, caption: str = "", *, figure: AnyFigure | None = None
) -> AnyFigure:
    """The trees side by side. The `mean` tree, which `caption` describes, goes beside one tree or under several."""
    columns = max(4, *(_leaves(tree.root) for tree in trees)) + 0.8
    depth = max(_depth(tree.root) for tree in trees)
    tree_width = INCHES_PER_COLUMN * columns * (1 if len(trees) == 1 else 0.83)
    height = 0.65 + tree_width / columns * LEVEL * depth
    beside = mean is not None and len(trees) == 1
    under = 0.0 if mean is None or beside else _mean_height(mean)
    width = tree_width * len(trees) + (PAGE_WIDTH - 4.2 if beside else 0)
    height = max(height, _mean_height(mean)) if beside else height
    figure = canvas(figure, width, height + under + 0.35)
    upper: FigureBase = figure
    if mean is not None:
        if beside:
            upper, rest = figure.subfigures(1, 2, width_ratios=[tree_width, width - tree_width], squeeze=False).flat
        else:
            upper, rest = figure.subfigures(2, 1, height_ratios=[height, under], squeeze=False).flat
        _mean_tree(rest, mean, textwrap.fill(f"Mean tree. {caption}".strip(), 44 if beside else 100))
    for axes, tree in zip(upper.subplots(1, len(trees), squeeze=False).flat, trees, strict=True):
        _tree(axes, tree, columns, depth)
    upper.supxlabel(textwrap.fill(KEY, int(19 * tree_width * len(trees))), fontsize="x-small", color="0.3")
    return figure


@figure_style()
def plot_mean_tree(mean: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    figure = canvas(figure, COLUMN_WIDTH, _mean_height(mean))
    _mean_tree(figure, mean, "")
    add_caption(figure, caption)
    return figure


def _leaves(node: Node | None) -> int:
    return 1 if node is None else max(1, sum(_leaves(child["source"]) for child in node["children"]))


def _depth(node: Node | None) -> int:
    return 0 if node is None else 1 + max((_depth(child["source"]) for child in node["children"]), default=0)


def _tree(axes: Axes, tree: ParseTree, columns: float, depth: int) -> None:
    low, high = min(tree.image.min(), 0), max(tree.image.max(), 1)  # a model's own images may be normalised
    pixels = (tree.image - low) / (high - low)
    pixels = pixels if pixels.shape[-1] == 3 else pixels.mean(-1, keepdims=True).repeat(3, -1)
    layers: dict[float, dict[str, None]] = {}
    left = (columns - 0.8 - _leaves(tree.root)) / 2
    _and_node(axes, tree.root, pixels, left, 0, layers)
    for y, names in layers.items():
        text = literal(textwrap.fill(", ".join(names), 20))
        axes.text(-0.55, y + LEVEL / 2 - 0.2, text, rotation=90, ha="center", va="center", fontsize="small")
    verdict = "" if tree.predicted == tree.label else f" (predicted: {tree.predicted})"
    title = f"{tree.title}{': ' if tree.title else ''}class {tree.label}, score {tree.score:.3f}{verdict}"
    axes.set_title(literal(textwrap.fill(title, 52)))
    axes.set(xlim=(-0.8, columns - 0.8), ylim=(depth * LEVEL - 0.3, -0.3), aspect="equal", anchor="N")
    axes.set_axis_off()


def _and_node(axes: Axes, node: Node, pixels: np.ndarray, left: float, y: float, layers: dict[float, Any]) -> None:
    """Draws `node` and all under it, from the column `left`."""
    x = left + _leaves(node) / 2
    layers.setdefault(y, {})[node["layer"]] = None
    activation = min(node["activation"] or 0.0, 1.0)
    axes.plot(x, y, "o", markersize=13, color=ACTIVATION(activation), markeredgecolor="0.2", mew=0.6, zorder=3)
    axes.text(
        x, y + 0.01, node["output"], ha="center", va="center", fontsize="small", color="w" if activation > 0.6 else "k"
    )
    count = f"{len(node['children'])} of {node['chosen_by']}" if node["chosen_by"] else "none"
    axes.text(x + 0.23, y - 0.05, count, va="center", fontsize="x-small", color="0.3")
    for child in node["children"]:
        middle = left + _leaves(child["source"]) / 2
        line = {"lw": 0.3 + 1.7 * child["link"], "ls": "-" if node["chosen_by"] else "--", "solid_capstyle": "butt"}
        axes.plot([x, middle], [y, y + BARS - BAR_HEIGHT - 0.21], color="0.35", **line)
        _or_node(axes, child, node["output"], pixels, middle, y)
        if child["source"]:
            axes.plot([middle] * 2, [y + PICTURE + SIDE + 0.22, y + LEVEL], ":", color="0.35", lw=0.8)
            _and_node(axes, child["source"], pixels, left, y + LEVEL, layers)
        left += _leaves(child["source"])


def _or_node(axes: Axes, node: Node, parent: int, pixels: np.ndarray, x: float, y: float) -> None:
    left, top = x - SIDE / 2, y + PICTURE
    links = np.array(node["alternatives"])
    edges, floor = np.linspace(left, left + SIDE, len(links) + 1), y + BARS
    heights = floor - BAR_HEIGHT * links / links.max()
    axes.stairs(heights, edges, baseline=floor, fill=True, color="0.7")
    axes.stairs(heights[[parent]], edges[[parent, parent + 1]], baseline=floor, fill=True, color=colour(1))
    axes.text(x, floor - BAR_HEIGHT, f"{node['link']:.2f}", ha="center", va="bottom", fontsize="x-small")
    axes.text(x, top + SIDE + 0.04, node["input"], ha="center", va="top", fontsize="x-small")

    scale = SIDE / max(pixels.shape[:2])
    shown = pixels
    if node["region"]:
        column, row, width, height = node["region"]
        inside = np.s_[row : row + height, column : column + width]
        shown = 0.45 + 0.45 * pixels
        shown[inside] = pixels[inside]
        corner = (left + scale * column, top + scale * row)
        axes.add_patch(Rectangle(corner, scale * width, scale * height, fill=False, color=colour(3), lw=0.8))
    axes.imshow(shown, extent=(left, left + scale * shown.shape[1], top + scale * shown.shape[0], top))


def _mean_height(mean: pd.DataFrame) -> float:
    return 1.7 + 0.55 * mean.layer.nunique()


def _mean_tree(figure: FigureBase, mean: pd.DataFrame, title: str) -> None:
    """A band for each layer, with a line from each input to its strongest parent on average."""
    axes = figure.subplots()
    mean = mean[mean.iterations == mean.groupby("layer").iterations.transform("max")]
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
        axes.scatter(places, [level + 1] * outputs, size, ACTIVATION(activations), edgecolors="0.2", lw=0.4, zorder=3)
        for place, (output, activation) in zip(places, activations.items(), strict=True) if outputs <= 16 else ():
            ink = "w" if activation > 0.6 else "k"
            axes.text(place, level + 1, output, ha="center", va="center_baseline", fontsize="x-small", color=ink)
    layers = mean.layer.unique()
    names = [literal(textwrap.fill(layer.replace(".", ". "), 12)) for layer in layers]
    axes.set_yticks(np.arange(len(layers)) + 0.55, names, rotation=90, va="center")
    axes.set(xlim=(-0.02, 1.02), ylim=(0.05, len(layers) + 0.15), xticks=[])
    axes.set_xlabel("each input, joined to its strongest mean parent\n(line width: mean link)", fontsize="small")
    axes.set_title(literal(title))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    key = figure.colorbar(edges, ax=axes, location="bottom", aspect=40, shrink=0.7, pad=0.02)
    key.set_label("standard deviation of the link over images", fontsize="small")
