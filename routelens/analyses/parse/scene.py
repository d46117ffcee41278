"""A scene's parse, drawn on the scene itself: the grouping at each iteration, beside the true one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb, to_rgba

from routelens.data.scenes import POSE
from routelens.drawing import TINTS, AnyFigure, literal

MOST_ITERATIONS = 4  # panels; of a longer run, the first few and the last are drawn
PANEL = 1.75  # inches
KIND_MARKERS, LEVEL_MARKERS = "os^DvP", "os"
SCENE_KEY = (
    "Small shape: a part of that kind, with its direction, in the colour of its likeliest parent, or white for none. "
    "Line: a link, as strong as it is dark. Lettered: a parent, at the mean place of its children."
)


@dataclass(repr=False)
class SceneParse:
    """Each list has an entry for each level, from the parts up."""

    parts: np.ndarray  # [part, feature]
    steps: list[np.ndarray]  # links [iteration, inputs, outputs]
    names: list[list[str]]  # of the outputs
    parents: list[np.ndarray]  # [inputs], as far up as they are known
    answer: list[str]  # the classes that the model finds present

    @property
    def panels(self) -> dict[str, list[np.ndarray]]:
        """The links of each level, by the title of their panel."""
        last = max(map(len, self.steps))
        counts = [*range(1, min(last, MOST_ITERATIONS)), last]
        panels = {f"iteration {count}": [each[:count][-1] for each in self.steps] for count in counts}
        true = [each[:, None] == np.arange(len(names)) for each, names in zip(self.parents, self.names, strict=False)]
        return panels | ({"true parse": [each.astype(float) for each in true]} if true else {})

    def summary(self, subject: str) -> str:
        found = f"In {subject}, the model finds {', '.join(self.answer) or 'nothing'}"
        if not self.parents:
            return f"{found}."
        right = likeliest_parents(self.steps[0][-1]) == self.parents[0]
        return f"{found}, and {right.sum()} of the {len(right)} parts choose their true parent, or rightly none."


def draw_scenes(figure: AnyFigure, scenes: list[SceneParse], titles: list[str]) -> None:
    """A row of panels for each scene."""
    grid = figure.subplots(len(scenes), max(len(scene.panels) for scene in scenes), squeeze=False)
    for row, scene, title in zip(grid, scenes, titles, strict=True):
        low, high = scene.parts[:, :2].min(0), scene.parts[:, :2].max(0)
        (x, y), reach = (low + high) / 2, 0.6 * (high - low).max() + 0.1
        for axes, (name, levels) in zip(row, scene.panels.items(), strict=False):
            _draw_panel(axes, scene, levels, reach)
            axes.set(title=name, xlim=(x - reach, x + reach), ylim=(y - reach, y + reach), aspect="equal")
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color="0.8")
        for unused in row[len(scene.panels) :]:
            unused.set_visible(False)
        found = f"model finds {', '.join(scene.answer) or 'nothing'}"
        row[0].set_ylabel(literal(f"{title}\n{found}".strip()), fontsize="small")


def _draw_panel(axes: Axes, scene: SceneParse, levels: list[np.ndarray], reach: float) -> None:
    places, shown = scene.parts[:, :2], np.ones(len(scene.parts), bool)
    for level, (links, names) in enumerate(zip(levels, scene.names, strict=False)):
        links = links / np.maximum(links.sum(1, keepdims=True), 1) * shown[:, None]
        chosen = likeliest_parents(links)
        inks = [TINTS[output % len(TINTS)] if level == 0 else "0.25" for output in range(len(names))]
        if level == 0:
            _draw_parts(axes, scene.parts, [inks[each] if each >= 0 else "w" for each in chosen], reach)
        # Squared weights keep a parent among its own children, however many faint links it has besides.
        weights = links**2 + 1e-12
        centres = weights.T @ places / weights.sum(0)[:, None]
        inputs, outputs = np.nonzero(links > 0.02)
        lines = list(np.stack([places[inputs], centres[outputs]], 1))
        colours = [to_rgba(inks[j], float(links[i, j])) for i, j in zip(inputs, outputs, strict=True)]
        axes.add_collection(LineCollection(lines, colors=colours, linewidths=1.3, zorder=1))
        places, shown = centres, np.isin(np.arange(len(names)), chosen)
        for output in np.flatnonzero(shown):
            look: dict[str, Any] = {
                "color": inks[output],
                "markeredgecolor": "w",
                "mew": 0.5,
                "markersize": 9 + 2 * level,
            }
            axes.plot(*places[output], LEVEL_MARKERS[level % 2], zorder=4 + 2 * level, **look)
            (x, y), name = places[output], literal(names[output])
            ink = "k" if sum(to_rgb(inks[output])) > 1.9 else "w"
            axes.text(x, y, name, ha="center", va="center_baseline", size=6, color=ink, zorder=5 + 2 * level)


def likeliest_parents(links: np.ndarray) -> np.ndarray:
    """-1 where the strongest links tie, or where what the links lack of 1, the chance of no parent, is as strong."""
    choices = np.hstack([1 - links.sum(1, keepdims=True), links])
    second, best = np.sort(choices, 1)[:, -2:].T
    return np.where(best - second > 1e-6, choices.argmax(1) - 1, -1)


def _draw_parts(axes: Axes, parts: np.ndarray, inks: list[str], reach: float) -> None:
    for part, ink in zip(parts, inks, strict=True):
        place, tip = part[:2], part[:2] + 0.11 * reach * part[2:POSE]
        axes.plot(*np.stack([place, tip], 1), color="0.2", lw=0.6, zorder=2)
        marker = KIND_MARKERS[part[POSE:].argmax()]
        axes.plot(*place, marker, color=ink, markeredgecolor="0.2", mew=0.5, markersize=4.5, zorder=3)
