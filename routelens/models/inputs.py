"""How stored images become a network's input. It travels with the weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from routelens.data.dataset import Dataset
from routelens.data.transforms import fitted, unit_range
from routelens.errors import InputError


@dataclass(frozen=True)
class Task:
    """The classes and inputs that a network is built for. A checkpoint stores it with the weights.

    - `classes`: the names of the classes, in the order of the scores.
    - `image_shape`: `(channels, rows, columns)` as the data set stores its images, or `(parts, features)` for scenes.
    - `size`: the side, in pixels, of the images that the first layer sees.
    - `fit`: how images are brought to that size: `"resize"`, or `"window"` to pad or crop about the centre.
    - `mean`, `std`: the values that normalise the pixels; one for all channels, or one for each.
    """

    classes: tuple[str, ...]
    image_shape: tuple[int, ...]
    size: int
    fit: str = "resize"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def channels(self) -> int:
        """The number of channels of an image."""
        return self.image_shape[0]

    @property
    def inputs(self) -> str:
        """What the network takes: `"images"` or `"sets of parts"`."""
        return "images" if len(self.image_shape) == 3 else "sets of parts"

    @property
    def window(self) -> int | None:
        """The side to which the network pads or crops its images, if it does not resize them."""
        return self.size if self.fit == "window" else None

    def tested_on(self, dataset: Dataset, rotate: float | None, shift: int | None) -> Dataset:
        """Return `dataset` with that rotation and shift. A shift may use all of the network's window."""
        canvas = self.window if shift and not dataset.moves.canvas else None
        return dataset.moved(rotate=rotate, shift=shift, canvas=canvas)

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise `InputError` unless the network takes a batch of this `shape`."""
        if self.inputs != "images":
            if len(shape) != 3 or shape[-1] != self.image_shape[-1] or not shape[1]:
                wanted = f"[batch, parts, {self.image_shape[-1]}]"
                raise InputError(f"the model takes sets of parts {wanted}, but these have shape {list(shape)}")
            return
        accepted = dict.fromkeys([self.image_shape, (self.channels, self.size, self.size)])
        if tuple(shape[1:]) not in accepted:
            wanted = " or ".join(f"[batch, {c}, {h}, {w}]" for c, h, w in accepted)
            raise InputError(f"the model takes images of shape {wanted}, but these have shape {list(shape)}")


class Prepare(nn.Module):
    """Takes uint8 images, or floats from 0 to 1; fits them to size and normalises them. Parts stay as they are."""

    mean: Tensor
    std: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.register_buffer("mean", torch.tensor(task.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(task.std).view(-1, 1, 1), persistent=False)

    def pixels(self, images: Tensor) -> Tensor:
        self.task.check(images.shape)
        return fitted(unit_range(images).to(self.mean.dtype), self.task.size, self.task.fit)

    def forward(self, images: Tensor) -> Tensor:
        if self.task.inputs != "images":
            self.task.check(images.shape)
            return images.to(self.mean.dtype)
        normalised = (self.pixels(images) - self.mean) / self.std
        return normalised.contiguous(memory_format=torch.channels_last)
