"""The parse tree of single images: which children make up the capsule of a class, level by level."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.mean_tree import MeanTree, last_count
from routelens.analyses.parse.derivation import Derivation, Node
from routelens.analyses.parse.drawing import IMAGE, INCHES_PER_COLUMN, KEY, LEVEL, TreeDrawing, depth_of, leaves
from routelens.analyses.parse.scene import PANEL, SCENE_KEY, SceneParse, draw_scenes
from routelens.analyses.parse.truth import true_parents
from routelens.capture.adapter import LINKS, OUTPUTS, STEPS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.capture.live import LiveModel
from routelens.capture.opening import adapter_for
from routelens.capture.scores import answers
from routelens.capture.sensitivity import Sensitivity
from routelens.data.batch import Batch
from routelens.data.batches import Batches
from routelens.data.scenes import are_scenes
from routelens.drawing import PAGE_WIDTH, AnyFigure, add_caption, as_rgb, canvas, figure_style, png_bytes
from routelens.errors import InputError, NotApplicable, unknown

REGION = ["x", "y", "width", "height"]
COLUMNS = ["depth", "layer", "position", "output", "input", "chosen", "link", "support", *REGION]


@dataclass
class ParseTree:
    """The parse tree of one image, as `parse_tree` returns it. A notebook draws it.

    - `label`, `score`: the class at the root, and the model's score for it.
    - `predicted`: the class that the model predicts.
    - `root`: the tree as nested dicts, as in `parse_tree.json`.
    - `image`, `title`: the input, and what it is called.
    """

    root: Node = field(repr=False)  # plain values, ready for JSON
    image: np.ndarray = field(repr=False)  # [row, column, channel]; or a scene's [part, feature]
    label: str  # the class that is derived
    score: float
    predicted: str
    title: str = ""
    scene: SceneParse | None = field(default=None, repr=False)  # if it is of a scene, which is then drawn in its place

    def table(self) -> pd.DataFrame:
        """A row for each child in the tree, level by level."""
        rows, level, depth = [], [self.root], 1
        while level:
            for node in level:
                for child in node["children"]:
                    region = dict(zip(REGION, child["region"] or [None] * 4, strict=True))
                    where = {"depth": depth, "layer": node["layer"], "position": str(tuple(node["position"]))}
                    link = {key: child[key] for key in ("input", "link", "support")}
                    rows.append(where | {"output": node["output"], "chosen": node["chosen_by"] > 0} | link | region)
            level = [child["source"] for node in level for child in node["children"] if child["source"]]
            depth += 1
        return pd.DataFrame(rows, columns=COLUMNS)

    def as_dict(self) -> dict[str, Any]:
        """The tree as plain values, as in `parse_tree.json`."""
        names = {"image": self.title, "class": self.label, "score": self.score, "predicted": self.predicted}
        return names | {"root": self.root}

    @property
    def heading(self) -> str:
        """The title of its drawing."""
        verdict = "" if self.predicted == self.label else f" (predicted: {self.predicted})"
        return f"{self.title}{': ' if self.title else ''}class {self.label}, score {self.score:.3f}{verdict}"

    @property
    def summary(self) -> str:
        """What the tree shows, in words."""
        root, subject = self.root, self.title or "the image"
        if self.scene:
            return self.scene.summary(self.title or "the scene")
        if not root["children"]:
            return f"In {subject}, no child prefers one parent to the others, so there is no tree."
        if not root["chosen_by"]:
            return (
                f"In {subject}, no child chooses the capsule of class {self.label}, which scores {self.score:.3f}. "
                "The children that add most to it are drawn dashed."
            )
        links = [child["link"] for child in root["children"]]
        mean = sum(links) / len(links)
        doubt = " Most of their signal goes to other parents, so the tree says little." if mean < 0.5 else ""
        return (
            f"In {subject}, the capsule of class {self.label} gets the strongest link of {root['chosen_by']:,} of "
            f"{root['inputs']:,} children. Those in the tree have a mean link of {mean:.2f}, where uniform is "
            f"{1 / root['outputs']:.2f}.{doubt}"
        )

    def _repr_png_(self) -> bytes:
        return png_bytes(plot_parse_trees([self]), dpi=130)


@register_analysis("parse-tree")
class ParseTrees(Analysis):
    """Which parts of an image make up the capsule of its class.

    A parse tree assigns each child to the parent that gets its strongest link, and keeps the children that add most
    to the class score. It is of one example, which need not be typical.
    """

    title = "Parse tree"
    file_name = "parse_tree"
    needs = frozenset([LINKS, OUTPUTS])
    keys = ("image", "layer")
    columns = {
        "depth": "the level, with 1 under the root",
        "output": "the parent",
        "input": "the child",
        "link": "their link, rescaled so that the child's links add up to 1",
        "support": "to first order, what the score would lose without that link",
    }
    headline = ("link", "support")
    one_count = True

    def __init__(
        self,
        images: Mapping[str, Tensor | Batches] | None = None,
        label: int | str | None = None,
        width: int = 6,
        one_class: bool = False,
    ) -> None:
        """`images` are given by title; without them, the first example is taken.

        Each tree derives `label`, or else its image's predicted class, or with `one_class` the first image's.
        """
        self.images, self.label, self.width, self.one_class = images, label, width, one_class
        self.trees: list[ParseTree] = []

    def start(self, model: Adapter, iterations: int | None) -> None:
        model.live()

    def update(self, batch: CapturedBatch) -> None:
        if self.trees:
            return
        model = batch.model.live()
        given = {title: _batch_of(model, image) for title, image in (self.images or {}).items()}
        first = f"{'scene' if are_scenes(batch.data.tensor) else 'image'} {batch.examples[0]}"
        for title, one in (given or {first: batch.data.take(torch.tensor([0]))}).items():
            label = self.trees[0].label if self.trees and self.one_class else self.label
            self.trees.append(_derive(model, one, batch.iterations, label, self.width, title))

    def merge(self, other: Self) -> None:
        """The trees of the first batches stand."""

    def table(self) -> pd.DataFrame:
        return pd.concat([tree.table().assign(image=tree.title) for tree in self.trees])[["image", *COLUMNS]]

    def texts(self) -> dict[str, str]:
        return {"parse_tree.json": json.dumps([tree.as_dict() for tree in self.trees], indent=1)} if self.trees else {}

    def summary(self, table: pd.DataFrame) -> str:
        return " ".join(tree.summary for tree in self.trees)

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        _, _, width, height = _layout(self.trees)
        return width, height + 0.55

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        plot_parse_trees(self.trees, figure=figure)


def parse_tree(
    model: nn.Module, image: Tensor | Batches, *, label: int | str | None = None, width: int = 6, title: str = ""
) -> ParseTree:
    """Find the parts of one image that make up the capsule of a class, level by level.

    - `image`: a tensor [channels, rows, columns], or a scene. `Batches(dataset, rows=[row])` in its place brings the
      true parents with it.
    - `label`: the class at the root, by name or number. The default is the predicted class.
    - `width`: the most children in a level.
    - `title`: what to call the image.

    Returns a `ParseTree`.
    """
    live = adapter_for(model).live()
    return _derive(live, _batch_of(live, image), None, label, width, title)


def _batch_of(model: LiveModel, image: Tensor | Batches) -> Batch:
    if isinstance(image, Batches):
        return next(model.batches(image)).take(torch.tensor([0]))
    image = torch.as_tensor(image)
    if image.ndim > 1 and are_scenes(scenes := image.reshape(-1, *image.shape[-2:])) and len(scenes) == 1:
        return next(model.batches([scenes]))
    if image.ndim not in (3, 4) or (image.ndim == 4 and len(image) != 1):
        raise InputError(f"a parse tree needs one image [channels, rows, columns], not shape {list(image.shape)}")
    return next(model.batches([image.reshape(1, *image.shape[-3:])]))


def _derive(
    model: LiveModel, one: Batch, iterations: int | None, label: int | str | None, width: int, title: str
) -> ParseTree:
    if width < 1:
        raise InputError(f"width must be at least 1, not {width}")
    with torch.inference_mode(False), torch.enable_grad():
        sensitivity = Sensitivity(model, one, iterations)
        scores = sensitivity.scores.detach()
        if not scores.isfinite().all():
            raise InputError("the model's scores are not finite: look for NaN in the image and weights")
        classes = model.classes.names or tuple(map(str, range(len(scores))))
        predicted = int(scores.argmax())
        number = predicted if label is None else _class_number(label, classes)
        root = Derivation(sensitivity, number).grow(width)
    image, scene = sensitivity.image[0].float().numpy(force=True), None
    if image.ndim == 2:
        scene = _scene_parse(model.observed(sensitivity.twice, iterations, {LINKS, STEPS}), image, classes)
    else:
        image = image.transpose(1, 2, 0)
    return ParseTree(root, image, classes[number], float(scores[number]), classes[predicted], title, scene)


def _scene_parse(run: CapturedBatch, parts: np.ndarray, classes: tuple[str, ...]) -> SceneParse:
    """Its levels are the layer that routes the parts, the layer that routes that one's outputs, and so on."""
    steps, inputs = {}, len(parts)
    for name, layer in run.trace.items():
        if layer.links[-1].shape[1:-1] == (inputs,):
            steps[name], inputs = layer.couplings[:, 0].float().numpy(force=True), layer.links[-1].shape[-1]
    if not steps:
        raise NotApplicable(f"no layer routes the scene's {len(parts)} parts one by one, so there is no parse to draw")
    sizes = [each.shape[-1] for each in steps.values()]
    # Outputs are named where the classes are those of every level in turn.
    known = iter(classes if sum(sizes) == len(classes) else ())
    names = [[next(known, str(output)) for output in range(size)] for size in sizes]
    truth = true_parents(run) if run.parents is not None else {}
    parents = [truth[name][0].numpy(force=True) for name in takewhile(truth.__contains__, steps)]
    answer = answers(run.scores[:1], torch.zeros_like(run.scores[:1], dtype=torch.bool))[0].split("+")
    return SceneParse(parts, [*steps.values()], names, parents, [classes[int(n)] for n in answer if n.isdecimal()])


def _class_number(label: int | str, classes: tuple[str, ...]) -> int:
    numbers = {str(number): number for number in range(len(classes))}
    names = numbers | ({name: number for number, name in enumerate(classes)} if isinstance(label, str) else {})
    if str(label) not in names:
        raise unknown("class", str(label), classes)
    return names[str(label)]


def _layout(trees: Sequence[ParseTree]) -> tuple[float, int, float, float]:
    """The columns and levels that each tree gets, and the width and height of them all, in inches."""
    if scenes := [tree.scene for tree in trees if tree.scene]:
        panels = max(len(scene.panels) for scene in scenes)
        return panels, 1, PANEL * max(panels, 3), (PANEL + 0.05) * len(scenes)
    columns = max(4, *(leaves(tree.root) for tree in trees)) + 0.8
    depth = max(depth_of(tree.root) for tree in trees)
    unit = INCHES_PER_COLUMN * (1 if len(trees) == 1 else 0.83)
    return columns, depth, unit * columns * len(trees), 0.45 + unit * (IMAGE + LEVEL * depth)


@figure_style()
def plot_parse_trees(
    trees: Sequence[ParseTree], mean: pd.DataFrame | None = None, caption: str = "", *, figure: AnyFigure | None = None
) -> AnyFigure:
    """Draw parse trees side by side.

    - `trees`: what `parse_tree` returns, for each image.
    - `mean`: the table of `mean_tree`. It is drawn below, and each child is labelled with its mean link.
    - `caption`: describes the data of `mean`.
    - `figure`: a figure or subfigure of your own to draw on.

    Returns the figure.
    """
    columns, depth, width, height = _layout(trees)
    means = {}
    if mean is None:
        upper = figure = canvas(figure, width, height + 0.35)
    else:
        width, tall = max(width, PAGE_WIDTH), MeanTree().figure_size(mean)[1]
        figure = canvas(figure, width, height + tall + 0.35)
        upper, lower = figure.subfigures(2, 1, height_ratios=[height + 0.35, tall], squeeze=False).flat
        MeanTree().plot(mean, lower)
        add_caption(lower, f"Mean tree. {caption}".strip())
        means = last_count(mean).set_index(["layer", "input", "output"])["mean"].to_dict()
    if scenes := [tree.scene for tree in trees if tree.scene]:
        draw_scenes(upper, scenes, [tree.title for tree in trees])
    else:
        for axes, tree in zip(upper.subplots(1, len(trees), squeeze=False).flat, trees, strict=True):
            TreeDrawing(axes, as_rgb(tree.image), means).draw(tree.root, tree.heading, columns, depth)
    upper.supxlabel(textwrap.fill(SCENE_KEY if scenes else KEY, int(19 * width)), fontsize="x-small", color="0.3")
    return figure
