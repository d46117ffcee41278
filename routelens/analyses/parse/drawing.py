"""One AND/OR derivation, with each child shown as its region of the image."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from routelens.analyses.parse.derivation import Node
from routelens.drawing import colour, layer_title, literal

# A tree is laid out in columns one unit wide, with y running down. These are distances below a parent.
BARS, PICTURE, SIDE, LEVEL = 1.3, 1.36, 0.86, 2.85
BAR_HEIGHT = 0.5  # of a link of 1
IMAGE = 1.5  # the side of the image itself, which stands above the root
INCHES_PER_COLUMN = 0.62
KEY = (
    "Circle: a parent, and how many of the children that choose it are drawn. Picture: a child, with a box around the "
    "region that it responds to. Bars: its links to all parents, in a frame from 0 to 1, with this parent's in orange. "
    "Dashed: the child prefers another parent."
)


def leaves(node: Node | None) -> int:
    return 1 if node is None else max(1, sum(leaves(child["source"]) for child in node["children"]))


def depth_of(node: Node | None) -> int:
    return 0 if node is None else 1 + max((depth_of(child["source"]) for child in node["children"]), default=0)


@dataclass
class TreeDrawing:
    axes: Axes
    pixels: np.ndarray  # [row, column, 3]
    means: Mapping[tuple[str, int, int], float]  # over all images, by layer, child and parent
    layers: dict[float, dict[str, None]] = field(default_factory=dict)  # the names of those at each height

    def draw(self, root: Node, title: str, columns: float, depth: int) -> None:
        left = (columns - 0.8 - leaves(root)) / 2
        self._picture(left + leaves(root) / 2, -IMAGE - 0.3, IMAGE, None)
        self._parent(root, left, 0)
        for y, names in self.layers.items():
            text = textwrap.fill(layer_title(*names), 24)
            self.axes.text(-0.45, y + LEVEL / 2, text, rotation=90, ha="center", va="center", fontsize="small")
        self.axes.set_title(literal(textwrap.fill(title, int(7 * columns))))
        self.axes.set(xlim=(-0.8, columns - 0.8), ylim=(depth * LEVEL - 0.3, -IMAGE - 0.3), aspect="equal", anchor="N")
        self.axes.set_axis_off()

    def _parent(self, node: Node, left: float, y: float) -> None:
        """Draws `node` and all under it, from the column `left`."""
        axes, x = self.axes, left + leaves(node) / 2
        self.layers.setdefault(y, {})[node["layer"]] = None
        axes.plot(x, y, "o", markersize=13, color="w", markeredgecolor="0.2", mew=0.6, zorder=3)
        axes.text(x, y + 0.01, node["output"], ha="center", va="center", fontsize="small")
        count = f"{len(node['children'])} of {node['chosen_by']}" if node["chosen_by"] else "none"
        axes.text(x + 0.23, y - 0.05, count, va="center", fontsize="x-small", color="0.3")
        for child in node["children"]:
            middle = left + leaves(child["source"]) / 2
            line = {"lw": 0.2 + 2 * child["link"], "ls": "-" if node["chosen_by"] else "--", "solid_capstyle": "butt"}
            axes.plot([x, middle], [y, y + BARS - BAR_HEIGHT - 0.38], color="0.35", **line)
            self._child(child, node, middle, y)
            if child["source"]:
                axes.plot([middle] * 2, [y + PICTURE + SIDE + 0.22, y + LEVEL], ":", color="0.35", lw=0.8)
                self._parent(child["source"], left, y + LEVEL)
            left += leaves(child["source"])

    def _child(self, node: Node, parent: Node, x: float, y: float) -> None:
        axes, links, chosen = self.axes, np.array(node["alternatives"]), parent["output"]
        edges, floor = np.linspace(x - SIDE / 2, x + SIDE / 2, len(links) + 1), y + BARS
        heights = floor - BAR_HEIGHT * links
        axes.add_patch(Rectangle((edges[0], floor), SIDE, -BAR_HEIGHT, fill=False, color="0.75", lw=0.4))
        axes.stairs(heights, edges, baseline=floor, fill=True, color="0.6")
        axes.stairs(heights[[chosen]], edges[[chosen, chosen + 1]], baseline=floor, fill=True, color=colour(1))
        mean = self.means.get((parent["layer"], node["input"], chosen))
        words = f"link {node['link']:.2f}" + ("" if mean is None else f"\nmean {mean:.2f}")
        axes.text(x, floor - BAR_HEIGHT - 0.02, words, ha="center", va="bottom", fontsize="x-small")
        axes.text(x, y + PICTURE + SIDE + 0.04, f"child {node['input']}", ha="center", va="top", fontsize="x-small")
        self._picture(x, y + PICTURE, SIDE, node["region"])

    def _picture(self, x: float, top: float, side: float, region: list[int] | None) -> None:
        rows, columns = self.pixels.shape[:2]
        scale = side / max(rows, columns)
        left = x - scale * columns / 2
        self.axes.imshow(self.pixels, extent=(left, left + scale * columns, top + scale * rows, top))
        if region:
            column, row, width, height = (scale * each for each in region)
            self.axes.add_patch(Rectangle((left + column, top + row), width, height, fill=False, color=colour(3), lw=1))
