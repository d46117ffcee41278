"""One AND/OR derivation, with each child shown as its region of the image."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from routelens.analyses.mean_tree import ACTIVATION
from routelens.analyses.parse.derivation import Node
from routelens.drawing import (
    colour,
    literal,
)

# A tree is laid out in columns one unit wide, with y running down. These are distances below an AND node.
BARS, PICTURE, SIDE, LEVEL = 0.88, 0.9, 0.86, 2.35
BAR_HEIGHT = 0.24
INCHES_PER_COLUMN = 0.62
KEY = (
    "Circle (AND): a capsule's type, shaded by activation, and how many of the children that choose it are drawn. "
    "Picture (OR): a child's region and input number, under its links to all parents. Dashed: it prefers another."
)


def leaves(node: Node | None) -> int:
    return 1 if node is None else max(1, sum(leaves(child["source"]) for child in node["children"]))


def depth_of(node: Node | None) -> int:
    return 0 if node is None else 1 + max((depth_of(child["source"]) for child in node["children"]), default=0)


def draw_tree(axes: Axes, root: Node, image: np.ndarray, title: str, columns: float, depth: int) -> None:
    low, high = min(image.min(), 0), max(image.max(), 1)  # a model's own images may be normalised
    pixels = (image - low) / (high - low)
    pixels = pixels if pixels.shape[-1] == 3 else pixels.mean(-1, keepdims=True).repeat(3, -1)
    layers: dict[float, dict[str, None]] = {}
    left = (columns - 0.8 - leaves(root)) / 2
    _and_node(axes, root, pixels, left, 0, layers)
    for y, names in layers.items():
        text = literal(textwrap.fill(", ".join(names), 20))
        axes.text(-0.55, y + LEVEL / 2 - 0.2, text, rotation=90, ha="center", va="center", fontsize="small")
    axes.set_title(literal(textwrap.fill(title, 52)))
    axes.set(xlim=(-0.8, columns - 0.8), ylim=(depth * LEVEL - 0.3, -0.3), aspect="equal", anchor="N")
    axes.set_axis_off()


def _and_node(axes: Axes, node: Node, pixels: np.ndarray, left: float, y: float, layers: dict[float, Any]) -> None:
    """Draws `node` and all under it, from the column `left`."""
    x = left + leaves(node) / 2
    layers.setdefault(y, {})[node["layer"]] = None
    activation = min(node["activation"] or 0.0, 1.0)
    axes.plot(x, y, "o", markersize=13, color=ACTIVATION(activation), markeredgecolor="0.2", mew=0.6, zorder=3)
    axes.text(
        x, y + 0.01, node["output"], ha="center", va="center", fontsize="small", color="w" if activation > 0.6 else "k"
    )
    count = f"{len(node['children'])} of {node['chosen_by']}" if node["chosen_by"] else "none"
    axes.text(x + 0.23, y - 0.05, count, va="center", fontsize="x-small", color="0.3")
    for child in node["children"]:
        middle = left + leaves(child["source"]) / 2
        line = {"lw": 0.3 + 1.7 * child["link"], "ls": "-" if node["chosen_by"] else "--", "solid_capstyle": "butt"}
        axes.plot([x, middle], [y, y + BARS - BAR_HEIGHT - 0.21], color="0.35", **line)
        _or_node(axes, child, node["output"], pixels, middle, y)
        if child["source"]:
            axes.plot([middle] * 2, [y + PICTURE + SIDE + 0.22, y + LEVEL], ":", color="0.35", lw=0.8)
            _and_node(axes, child["source"], pixels, left, y + LEVEL, layers)
        left += leaves(child["source"])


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
