"""Changes of a batch of images that need no model. Each takes a strength, and a random generator for each image."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from routelens.data.transforms import warped

Generators = Sequence[np.random.Generator]
DIRECTIONS = ((1, 0), (-1, 0), (0, 1), (0, -1))  # right and down


class Change(NamedTuple):
    unit: str
    strengths: tuple[float, ...]
    apply: Callable[[Tensor, float, Generators], Tensor] | None = None  # an attack needs the model too
    needs_images: bool = True


def bounds(inputs: Tensor) -> tuple[Any, Any]:
    """The range that a changed input must stay in: 0 to 1 for an image, or its own if wider. Others have none."""
    if inputs.ndim != 4:
        return -torch.inf, torch.inf
    return inputs.amin((1, 2, 3), keepdim=True).clamp_max(0), inputs.amax((1, 2, 3), keepdim=True).clamp_min(1)


def directions(draws: Generators) -> np.ndarray:
    """[batch, (right, down)]: the way in which `shift` moves each image."""
    return np.array([DIRECTIONS[each.integers(4)] for each in draws])


def _signs(draws: Generators) -> np.ndarray:
    return np.array([each.choice([-1, 1]) for each in draws])


def _affine(images: Tensor, degrees: Any = 0, shear: Any = 0, stretch: Any = 1, pixels: Any = 0) -> Tensor:
    """Stretch, shear, rotate and shift, in that order. Each is one value, or one for each image."""
    radians, shear = (np.broadcast_to(each, len(images)) for each in (np.radians(degrees), shear))
    turn = np.array([[np.cos(radians), -np.sin(radians)], [np.sin(radians), np.cos(radians)]]).T
    slant = np.eye(2) + shear[:, None, None] * [[0, 1], [0, 0]]
    matrices = turn @ slant * np.broadcast_to(stretch, (len(images), 2))[:, None]
    back, shifts = images.new_tensor(np.linalg.inv(matrices)), images.new_tensor(pixels).expand(len(images), 2)
    background = bounds(images)[0]
    return warped(images - background, back, shifts) + background


def _mixed(images: Tensor, strength: float, draws: Generators) -> Tensor:
    """At strength 1: up to 20 degrees, a shear of 0.2, a stretch by a fifth, and a shift by 15% of the side."""
    amounts = strength * np.array([each.uniform(-1, 1, 6) for each in draws])
    pixels = 0.15 * amounts[:, 4:] * images.shape[:1:-1]
    return _affine(images, 20 * amounts[:, 0], 0.2 * amounts[:, 1], np.maximum(1 + 0.2 * amounts[:, 2:4], 0.01), pixels)


def _noisy(inputs: Tensor, deviation: float, draws: Generators) -> Tensor:
    noise = np.array([each.standard_normal(inputs.shape[1:], np.float32) for each in draws])
    return (inputs + deviation * inputs.new_tensor(noise)).clamp(*bounds(inputs))


def _occluded(images: Tensor, share: float, draws: Generators) -> Tensor:
    sides = np.array(images.shape[2:])
    size, hidden = np.round(sides * min(share, 1) ** 0.5).astype(int), torch.zeros_like(images, dtype=torch.bool)
    for mask, each in zip(hidden, draws, strict=True):
        top, left = (each.random(2) * (sides - size + 1)).astype(int)
        mask[:, top : top + size[0], left : left + size[1]] = True
    return torch.where(hidden, bounds(images)[0], images)


RADII = (0.01, 0.03, 0.1, 0.2)
CHANGES = {
    "rotation": Change("degrees", (15, 30, 45, 60), lambda x, by, draws: _affine(x, degrees=by * _signs(draws))),
    "shift": Change("pixels", (2, 4, 6, 8), lambda x, by, draws: _affine(x, pixels=by * directions(draws))),
    "scale": Change(
        "factor minus 1",
        (0.1, 0.25, 0.5, 1),
        lambda x, by, draws: _affine(x, stretch=float(1 + by) ** _signs(draws)[:, None]),
    ),
    "shear": Change("slope", (0.2, 0.4, 0.6, 0.8), lambda x, by, draws: _affine(x, shear=by * _signs(draws))),
    "affine": Change("share of the full mix", (0.25, 0.5, 0.75, 1), _mixed),
    "noise": Change("standard deviation", (0.1, 0.2, 0.4, 0.8), _noisy, needs_images=False),
    "occlusion": Change("share of the area", (0.05, 0.1, 0.2, 0.4), _occluded),
    "fgsm": Change("largest change", RADII, needs_images=False),
    "pgd": Change("largest change", RADII, needs_images=False),
}
