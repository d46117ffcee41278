"""Each slot's mask on the image, for Slot Attention and Soft MoE."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from matplotlib.colors import ListedColormap, to_rgb
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.runner import analyze
from routelens.analyses.words import counted
from routelens.capture.adapter import LINKS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.data.transforms import unit_range
from routelens.drawing import TINTS, AnyFigure, as_rgb, layer_title
from routelens.errors import InputError, NotApplicable, unknown
from routelens.routing.maths import shares

MOST_DRAWN = 8
OPACITY = 0.8  # of a mask that is 1
INCHES = 0.68  # for each picture


class MaskedImage(NamedTuple):
    pixels: np.ndarray  # [row, column, 3], from 0 to 1
    masks: dict[str, np.ndarray]  # by layer, [slot, row, column]; they sum to 1 over the slots


@register_analysis("slots")
class SlotMasks(Analysis):
    """Which part of the image does each slot take?

    A slot's mask shows the share of each token's links that goes to that slot in the last iteration, drawn where the
    token lies in the image. The first few images are shown, and they need not be typical.
    """

    title = "Slots"
    needs = frozenset([LINKS])
    keys = ("image", "layer", "slot")
    columns = {
        "area": "the mean of the slot's mask",
        "won": "share of the tokens whose strongest slot it is",
        "x": "the mask's centre, from 0 (left) to 1 (right)",
        "y": "the same from top to bottom",
    }
    headline = ("won",)
    one_count = True

    def __init__(self, examples: int = 4, layer: str | None = None, grid: tuple[int, int] | None = None) -> None:
        """The options are described under `slots`."""
        if not isinstance(examples, int) or examples < 1:
            raise InputError(f"examples must be a whole number of at least 1, not {examples!r}")
        if grid is not None and (np.shape(grid) != (2,) or not all(isinstance(x, int) and x > 0 for x in grid)):
            raise InputError(f"write grid as (rows, columns), not {grid!r}")
        self.examples, self.layer, self.grid = examples, layer, grid
        self.images: dict[int, MaskedImage] = {}

    def start(self, model: Adapter, iterations: int | None) -> None:
        model.live()  # a saved trace has no images

    def update(self, batch: CapturedBatch) -> None:
        layers = {name: layer.links[-1] for name, layer in batch.trace.items() if layer.kind == "slots"}
        if not layers:
            raise NotApplicable("the model has no layer of slots")
        if self.layer is not None and self.layer not in layers:
            raise unknown("layer of slots", self.layer, layers)
        if (images := batch.data.images) is None:
            raise NotApplicable("slots are drawn on images [batch, channels, rows, columns], and the batches have none")
        for row, example in enumerate(batch.examples[: self.examples - len(self.images)].tolist()):
            masks = {name: self._masks(batch, name, links[row], images.shape[2:]) for name, links in layers.items()}
            pixels = unit_range(images[row]).float().permute(1, 2, 0).numpy(force=True).copy()
            self.images[example] = MaskedImage(as_rgb(pixels), masks)

    def _masks(self, batch: CapturedBatch, name: str, links: Tensor, size: torch.Size) -> np.ndarray:
        tokens = shares(links.flatten(0, -2))
        rows, columns = self.grid or _grid_of(len(tokens), *size)
        others = len(tokens) - rows * columns
        # A class token and four registers are the most that a guess allows for.
        if others < 0 or (not self.grid and others > min(5, columns - 1)):
            raise NotApplicable(
                f"the {len(tokens)} tokens of layer {name!r} do not fill a grid over the image; "
                "name it with --option grid=ROWS,COLUMNS"
            )
        if others:
            batch.model.note(
                f"Of the {len(tokens)} tokens of layer {name!r}, the last {rows}x{columns} are taken to be the image's."
            )
        return tokens[others:].T.unflatten(1, (rows, columns)).numpy(force=True)

    def merge(self, other: Self) -> None:
        self.images = dict([*self.images.items(), *other.images.items()][: self.examples])

    def table(self) -> pd.DataFrame:
        return pd.concat(
            pd.DataFrame({"image": example, "layer": name, **_rows(masks)})
            for example, image in self.images.items()
            for name, masks in image.masks.items()
        )

    def summary(self, table: pd.DataFrame) -> str:
        rows = table[table.layer == self._shown]
        used = (rows.won > 0).groupby(rows.image).sum().mean()
        strongest = np.mean([image.masks[self._shown].max(0).mean() for image in self.images.values()])
        slots = rows.slot.nunique()
        return (
            f"In layer '{self._shown}', {used:.1f} of {slots} slots are the strongest somewhere in an image. A token "
            f"gives {strongest:.0%} of its links to its strongest slot (uniform is {1 / slots:.0%}). Both are means "
            f"over {counted(len(self.images), 'image')}."
        )

    @property
    def _shown(self) -> str:
        return self.layer or [*next(iter(self.images.values())).masks][-1]

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        slots = min(MOST_DRAWN, table.slot[table.layer == self._shown].nunique())
        return 0.2 + INCHES * (slots + 2), 0.7 + (INCHES + 0.14) * len(self.images)

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        """A row for each image: itself, the strongest slot at each place, and each slot's mask."""
        count = min(MOST_DRAWN, table.slot[table.layer == self._shown].nunique())
        grid = figure.subplots(len(self.images), count + 2, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        colours = ListedColormap([*TINTS[:count], "white"])
        for row, (example, (pixels, by_layer)) in zip(grid, self.images.items(), strict=True):
            masks = by_layer[self._shown]
            drawn = np.sort(np.argsort(-masks.sum((1, 2)), kind="stable")[:count])
            place = {"extent": (0, pixels.shape[1], pixels.shape[0], 0), "interpolation": "nearest"}
            winners = np.full(len(masks), count)
            winners[drawn] = np.arange(count)
            for axes in row:
                axes.imshow(pixels, alpha=1 if axes is row[0] else 0.35, **place)
                axes.spines[:].set(visible=True, color="0.7", linewidth=0.5)
            row[1].imshow(winners[masks.argmax(0)], cmap=colours, vmin=-0.5, vmax=count + 0.5, alpha=OPACITY, **place)
            for number, (axes, slot) in enumerate(zip(row[2:], drawn, strict=True)):
                tint = np.broadcast_to(to_rgb(TINTS[number]), (*masks.shape[1:], 3))
                axes.imshow(np.dstack([tint, OPACITY * masks[slot]]), **place)
            for axes, title in zip(row, [f"image {example}", "strongest", *(f"slot {x}" for x in drawn)], strict=True):
                axes.set_title(title, fontsize="small", pad=2)
        which = f"; the {count} largest of {len(masks)} slots" * (count < len(masks))
        layers = f", one of {table.layer.nunique()} with slots" * (table.layer.nunique() > 1)
        figure.supxlabel(f"{layer_title(self._shown)}{layers}{which}", fontsize="small", color="0.3")


def slots(model: Model, batches: Any = None, **options: Any) -> pd.DataFrame:
    """Measure each slot's mask on the first few images, for Slot Attention and Soft MoE.

    - `model`, `batches`: as for `analyze`.
    - `examples=4`: how many images to use.
    - `layer=`: the layer to draw and summarise; by default, the last that has slots.
    - `grid=`: the `(rows, columns)` over which the tokens run, row by row, after any others such as a class token. By
      default, it is guessed from the image's shape.

    Returns a DataFrame with a row for each image, layer and slot: the mask's `area`, its centre (`x`, `y`), and the
    share of tokens for which it is the strongest slot (`won`).
    """
    return analyze(model, batches, "slots", **options)["slots"].table


def _grid_of(tokens: int, height: int, width: int) -> tuple[int, int]:
    """The largest grid with the image's proportions that the tokens can fill."""
    rows = max(1, math.isqrt(tokens * height // width))
    return rows, round(rows * width / height)


def _rows(masks: np.ndarray) -> dict[str, np.ndarray]:
    count, rows, columns = masks.shape
    area = masks.mean((1, 2))
    return {
        "slot": np.arange(count),
        "area": area,
        "won": np.bincount(masks.argmax(0).ravel(), minlength=count) / (rows * columns),
        "x": (masks.mean(1) * (np.arange(columns) + 0.5) / columns).mean(1) / area,
        "y": (masks.mean(2) * (np.arange(rows) + 0.5) / rows).mean(1) / area,
    }
