"""What a model's decoder draws from its class capsules, and Sabour et al.'s figure of each pose dimension."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.capture.adapter import LINKS, OUTPUTS, POSES, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.capture.decoding import Decode, as_images, decoder_of
from routelens.capture.opening import Model, adapter_for
from routelens.data.transforms import fitted, unit_range
from routelens.devices import in_float64
from routelens.drawing import COLUMN_WIDTH, AnyFigure
from routelens.errors import InputError, NotApplicable

OFFSETS = torch.linspace(-0.25, 0.25, 11)  # Sabour et al.'s changes of one pose dimension
SHOWN = len(OFFSETS)  # examples, so that both parts of the figure are as wide


@register_analysis("reconstructions")
class Reconstructions(Analysis):
    """What does the decoder draw from the winning class capsule, and what does each of its dimensions encode?

    To show what a dimension encodes, it is changed by -0.25 to 0.25 while the others stay fixed, as in Figure 4 of
    Sabour et al.
    """

    title = "Reconstructions"
    needs = frozenset([LINKS, OUTPUTS, POSES])
    keys = ()
    columns = {"images": "", "squared_error": "mean squared error of a pixel"}
    headline = ("squared_error",)
    one_count = True
    in_report = False

    def __init__(self, example: int = 0, decode: Decode | None = None) -> None:
        """`example` picks which of the images shown has its pose varied, counting from 0."""
        if not isinstance(example, int) or not 0 <= example < SHOWN:
            raise InputError(
                f"example picks one of the {SHOWN} images shown, so it must be from 0 to {SHOWN - 1}, not {example!r}"
            )
        self.example, self.decode = example, decode
        self.images, self.error = 0, 0.0
        self.shown: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # the image, its reconstruction and its variations

    def start(self, model: Adapter, iterations: int | None) -> None:
        model.live()

    def update(self, batch: CapturedBatch) -> None:
        each = _Decoded(batch, self.decode)
        if ((each.drawn >= 0) & (each.drawn <= 1)).all() and ((each.images - 0.5).abs() > 0.6).any():
            raise NotApplicable(
                "the decoder draws from 0 to 1, but the images are normalised; give them from 0 to 1, and normalise "
                "them in routelens.adapt(model, prepare=...)"
            )
        for row in np.argsort(batch.examples)[:SHOWN]:
            if len(self.shown) < SHOWN or batch.examples[row] < max(self.shown):
                self._show({int(batch.examples[row]): (each.images[row], each.drawn[row], each.sheet(row))})
        self.images += len(batch)
        self.error += float(in_float64(each.drawn - each.images).square().mean((1, 2, 3)).sum())

    def merge(self, other: Self) -> None:
        self.images, self.error = self.images + other.images, self.error + other.error
        self._show(other.shown)

    def _show(self, more: dict[int, tuple[Tensor, Tensor, Tensor]]) -> None:
        self.shown = dict(sorted((self.shown | more).items())[:SHOWN])

    @property
    def sheet(self) -> Tensor:
        """The varied reconstructions of the chosen example: [dimension, offset, channels, rows, columns]."""
        return [*self.shown.values()][min(self.example, len(self.shown) - 1)][2]

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([(self.images, self.error / self.images)], columns=list(self.columns))

    def details(self) -> dict[str, pd.DataFrame]:
        change = (self.sheet[:, -1] - self.sheet[:, 0]).abs().mean((1, 2, 3))
        return {"pose_dimensions": pd.DataFrame({"dimension": range(len(change)), "pixel_change": change.tolist()})}

    def summary(self, table: pd.DataFrame) -> str:
        return f"The root mean square error of a reconstructed pixel is {table.squared_error.iloc[0] ** 0.5:.3f}."

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        return COLUMN_WIDTH, 1.2 + 0.25 * (2 + len(self.sheet))

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        top, bottom = figure.subplots(2, height_ratios=[2, len(self.sheet)])
        pairs = torch.stack([torch.stack(each[:2]) for each in self.shown.values()], 1)
        _tiles(top, pairs, ["input", "drawn"], {})
        _tiles(bottom, self.sheet, list(map(str, range(len(self.sheet)))), {0: "−0.25", 5: "0", 10: "+0.25"})
        bottom.set(xlabel="added to that dimension", ylabel="dimension of the pose")


class _Decoded:
    """One batch's reconstructions (`drawn`), and its `images` at the same size."""

    def __init__(self, batch: CapturedBatch, decode: Decode | None) -> None:
        self.model, self.data, poses = batch.model.live(), batch.data, [*batch.trace.values()][-1].poses
        self.decode, self.winners = decode or decoder_of(self.model.module), batch.scores.argmax(-1)
        images = batch.data.images
        if images is None or poses is None or poses.shape[1:-1].numel() != batch.scores.shape[-1]:
            raise NotApplicable("a reconstruction needs images, and a last routed layer with a capsule for each class")
        self.poses, self.images = poses.flatten(1, -2), unit_range(images)
        self.drawn = self._draw(self.poses, self.winners)
        if self.drawn.shape != images.shape:
            self.images = fitted(
                self.images, self.drawn.shape[-1], self.model.task.fit if self.model.task else "resize"
            )

    def sheet(self, row: int) -> Tensor:
        """[dimension, offset, channels, rows, columns]: that example, with one dimension of its winner changed."""
        dim, winner = self.poses.shape[-1], self.winners[row]
        varied = self.poses[row].repeat(dim, len(OFFSETS), 1, 1)
        varied[:, :, winner] += (torch.eye(dim)[:, None] * OFFSETS[:, None]).to(varied)
        return self._draw(varied.flatten(0, 1), winner.expand(dim * len(OFFSETS))).unflatten(0, varied.shape[:2])

    def _draw(self, poses: Tensor, classes: Tensor) -> Tensor:
        with self.model.running(self.data):
            return as_images(self.decode(poses, classes), self.images)


def _tiles(axes: Axes, images: Tensor, rows: list[str], columns: dict[int, str]) -> None:
    """`images` [row, column, channels, height, width] as one picture."""
    picture = images.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).clamp(0, 1).float().cpu()
    picture = picture if picture.shape[-1] == 3 else picture.mean(-1)
    axes.imshow(
        picture.numpy(), cmap="gray", vmin=0, vmax=1, extent=(-0.5, images.shape[1] - 0.5, len(rows) - 0.5, -0.5)
    )
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xticks(list(columns), list(columns.values()))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def reconstruct(model: Model, images: Any, decode: Decode | None = None) -> Tensor:
    """Draw each image again from its winning class capsule, with the model's decoder.

    - `model`: a capsule network with a decoder.
    - `images`: one batch, or any `batches` that `analyze` takes.
    - `decode`: a function `decode(poses, classes)` that returns images. Give it if the decoder is not found, or if it
      takes something other than masked poses.

    Returns the reconstructions as a tensor `[images, channels, rows, columns]`.
    """
    runs = adapter_for(model).live().captured(images, {None: Reconstructions.needs})
    return torch.cat([_Decoded(run, decode).drawn for run in runs])
