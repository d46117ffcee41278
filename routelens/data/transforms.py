"""Sizing and augmentation, applied to a whole batch on its device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate, pad

from routelens.errors import InputError

DRAWS = 6  # uniform random numbers that one image's augmentation uses


def unit_range(images: Tensor) -> Tensor:
    """uint8 pixels as floats from 0 to 1. Floats are taken to be on that scale already."""
    if images.dtype == torch.uint8:
        return images / 255
    if not images.is_floating_point():
        raise InputError(f"images must be uint8, or floats from 0 to 1, not {images.dtype}")
    return images


def fitted(images: Tensor, size: int, fit: str) -> Tensor:
    """Images at `size` x `size`: resized, or with `fit="window"` padded with 0 or cropped about the centre."""
    rows, columns = images.shape[-2:]
    if rows == columns == size:
        return images
    if fit == "resize":
        return interpolate(images, (size, size), mode="bilinear", antialias=max(rows, columns) > size)
    return window(images, size, size)


def window(images: Tensor, rows: int, columns: int) -> Tensor:
    """Images padded with 0, or cropped, about their centre."""
    more_rows, more_columns = rows - images.shape[-2], columns - images.shape[-1]
    top, left = more_rows // 2, more_columns // 2
    return pad(images, (left, more_columns - left, top, more_rows - top))


def as_grey(images: Tensor) -> Tensor:
    """Images whose channels are all the same, with only one."""
    return images[:, :1].clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False  # left to right, half of the time
    shift: int = 0  # up to this many whole pixels along each axis
    rotate: float = 0.0  # up to this many degrees either way
    jitter: bool = False  # brightness by 1 ± 32/255 and contrast by 1 ± 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.rotate <= 180:
            raise InputError(f"rotate must be from 0 to 180 degrees, not {self.rotate}")
        if self.shift < 0:
            raise InputError(f"shift must be at least 0 pixels, not {self.shift}")

    def __call__(self, images: Tensor, draws: Tensor, size: int, fit: str) -> Tensor:
        """Augment and fit `images`, as `draws` [batch, DRAWS] from U(0, 1) decide."""
        flip, right, down, angle, brightness, contrast = draws.T
        # A window is cut after moving, so that a shift brings in real pixels where there are some.
        canvas = max(size, *images.shape[-2:]) if fit == "window" else size
        images = fitted(unit_range(images), canvas, fit)
        if self.flip:
            images = torch.where(flip.view(-1, 1, 1, 1) < 0.5, images.flip(-1), images)
        if self.shift or self.rotate:
            pixels = (torch.stack([right, down], 1) * (2 * self.shift + 1)).floor() - self.shift
            images = _moved(images, math.radians(self.rotate) * (2 * angle - 1), pixels)
        images = fitted(images, size, fit)
        if self.jitter:
            images = (images * (1 + 32 / 255 * (2 * brightness - 1)).view(-1, 1, 1, 1)).clamp(0, 1)
            grey = images.mean((1, 2, 3), keepdim=True)
            images = (grey + (0.5 + contrast).view(-1, 1, 1, 1) * (images - grey)).clamp(0, 1)
        return images


@dataclass(frozen=True)
class Moves:
    """How a data set's test images are rotated and shifted. It is done before any model resizes them."""

    rotate: float = 0.0
    shift: int = 0
    canvas: int = 0  # the side to which smaller images are padded first
    seed: int = 0

    def __post_init__(self) -> None:
        Augmentation(rotate=self.rotate, shift=self.shift)  # refuses what is out of range

    def __bool__(self) -> bool:
        return bool(self.rotate or self.shift or self.canvas)

    def __str__(self) -> str:
        turned, shifted = f"rotated by up to {self.rotate:g}°", f"shifted by up to {self.shift} px"
        return " and ".join([turned] * bool(self.rotate) + [shifted] * bool(self.shift))

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        rows, columns = (max(side, self.canvas) for side in images.shape[-2:])
        moved = Augmentation(rotate=self.rotate, shift=self.shift)(images, draws, max(rows, columns), "window")
        return window(moved, rows, columns)


def _moved(images: Tensor, radians: Tensor, pixels: Tensor) -> Tensor:
    """Rotate about the centre, then shift by `pixels` [batch, (right, down)]."""
    cos, sin = radians.cos(), radians.sin()
    return warped(images, torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2), pixels)


def warped(images: Tensor, back: Tensor, pixels: Tensor) -> Tensor:
    """Apply the inverse of the matrices `back` [batch, 2, 2] about the centre, then shift by `pixels` [batch, 2]."""
    rows, columns = images.shape[-2:]
    # affine_grid maps each output pixel back to its source, in units of half a side.
    if rows != columns:
        back = back * back.new_tensor([[1, rows / columns], [columns / rows, 1]])
    shifts = torch.stack([2 * pixels[:, 0] / columns, 2 * pixels[:, 1] / rows], 1)
    back = torch.cat([back, -back @ shifts.unsqueeze(-1)], 2)
    return grid_sample(images, affine_grid(back, list(images.shape), align_corners=False), align_corners=False)
