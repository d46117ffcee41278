"""Interchanging boxes of an image, and three controls that do the same damage without moving anything."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from routelens.errors import InputError

FEATHER = 0.25  # with blending, a patch fades in over this share of its shorter side
LUMA = np.array([0.299, 0.587, 0.114])


class Box(NamedTuple):
    """A rectangle in pixels. `x` and `y` are its top left corner."""

    x: int
    y: int
    width: int
    height: int

    def clipped(self, image: np.ndarray) -> "Box":
        """The part of the box that is inside the image."""
        left, top = max(self.x, 0), max(self.y, 0)
        right = min(self.x + self.width, image.shape[1])
        bottom = min(self.y + self.height, image.shape[0])
        if right <= left or bottom <= top:
            raise InputError(f"{self} holds no pixel of a {image.shape[1]}x{image.shape[0]} image")
        return Box(left, top, right - left, bottom - top)

    @classmethod
    def around(cls, boxes: Iterable["Box"]) -> "Box":
        """The smallest box that holds them all."""
        corners = [(box.x + dx, box.y + dy) for box in boxes for dx, dy in ((0, 0), (box.width - 1, box.height - 1))]
        return cls(*cv2.boundingRect(np.array(corners, np.int32)))

    def of(self, image: np.ndarray) -> np.ndarray:
        return image[self.y : self.y + self.height, self.x : self.x + self.width]


BoxPairs = Iterable[tuple[Sequence[int], Sequence[int]]]


def swap_parts(image: np.ndarray, pairs: BoxPairs, *, blend: bool = False) -> np.ndarray:
    """Make the contents of each pair of boxes in an image change places.

    Every patch is cut from the original image and resized bilinearly to its partner's box. Where boxes overlap, the
    one listed later is on top.

    - `image`: a NumPy array [row, column] or [row, column, channel].
    - `pairs`: pairs of boxes. A box is (x, y, width, height) in pixels, and is clipped at the image's edges.
    - `blend`: fade each patch into its surroundings.

    Returns a changed copy of the image.
    """
    return _paste(image, [(box, partner.of(image)) for box, partner in _both_ways(image, pairs)], blend)


def paste_in_place(image: np.ndarray, pairs: BoxPairs, *, blend: bool = False) -> np.ndarray:
    """The control for blur: resize each part to its partner's box and back, and leave it where it was."""
    patches = [(box, _fit(box.of(image), partner)) for box, partner in _both_ways(image, pairs)]
    return _paste(image, patches, blend)


def paste_donor(
    image: np.ndarray,
    pairs: BoxPairs,
    donor_parts: Sequence[np.ndarray],
    *,
    blend: bool = False,
    match_colour: bool = False,
) -> np.ndarray:
    """The control for seams: do what `paste_in_place` does, with the parts of another image.

    `donor_parts` holds one array of pixels for each box, in the order of the boxes in `pairs`. With `match_colour`,
    each is shifted to the mean colour of the part that it covers.
    """
    boxes = _both_ways(image, pairs)
    patches = [(box, _fit(part, partner)) for (box, partner), part in zip(boxes, donor_parts, strict=True)]
    if image.shape[2:] == (3,):  # colour on grey, or grey on colour, is a cue that no swapped face has
        grey = _is_grey(image)
        patches = [(box, _tinted(x, box.of(image)) if grey != _is_grey(x) else x) for box, x in patches]
    if match_colour:
        patches = [(box, _like(x, x - _mean_colour(x) + _mean_colour(box.of(image)))) for box, x in patches]
    return _paste(image, patches, blend)


def blank_parts(image: np.ndarray, pairs: BoxPairs, *, blend: bool = False) -> np.ndarray:
    """The control for missing parts: fill each box with its own mean colour."""
    means = [
        (box, cv2.resize(box.of(image), (1, 1), interpolation=cv2.INTER_AREA)) for box, _ in _both_ways(image, pairs)
    ]
    return _paste(image, means, blend)


def _mean_colour(pixels: np.ndarray) -> np.ndarray:
    """OpenCV sums a small patch several times as fast as NumPy does."""
    rows, columns, channels = np.atleast_3d(pixels).shape
    return np.array(cv2.sumElems(pixels))[:channels] / (rows * columns)


def _is_grey(pixels: np.ndarray) -> bool:
    """The first pixel settles it for most colour images."""
    return len(set(pixels[0, 0].tolist())) == 1 and bool((pixels == pixels[..., :1]).all())


def _tinted(patch: np.ndarray, like: np.ndarray) -> np.ndarray:
    """The brightness of `patch`, with the mean colour of `like`."""
    colour = _mean_colour(like)
    return _like(patch, (patch @ LUMA)[..., None] + (colour - colour @ LUMA))


def _like(patch: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` in the type of `patch`."""
    return (values.round().clip(0, 255) if patch.dtype == np.uint8 else values).astype(patch.dtype)


def _both_ways(image: np.ndarray, pairs: BoxPairs) -> list[tuple[Box, Box]]:
    """Each box, clipped, with its partner."""
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or image.shape[2:] > (4,):
        raise InputError("the image must be a NumPy array [row, column] or [row, column, channel], channels last")
    clipped = [[Box(*map(int, box)).clipped(image) for box in pair] for pair in pairs]
    return [way for first, second in clipped for way in ((first, second), (second, first))]


def _fit(patch: np.ndarray, box: Box) -> np.ndarray:
    return cv2.resize(patch, (box.width, box.height), interpolation=cv2.INTER_LINEAR)


def _paste(image: np.ndarray, patches: list[tuple[Box, np.ndarray]], blend: bool) -> np.ndarray:
    result = image.copy()
    for box, patch in patches:
        target = box.of(result)
        fitted = _fit(patch, box).reshape(target.shape)  # OpenCV drops a channel axis of length 1
        target[...] = _feathered(fitted, target) if blend else fitted
    return result


def _feathered(patch: np.ndarray, background: np.ndarray) -> np.ndarray:
    rows, columns = (np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5 for side in patch.shape[:2])
    opacity = np.minimum(np.minimum.outer(rows, columns) / (FEATHER * min(patch.shape[:2])), 1)
    if patch.ndim == 3:
        opacity = opacity[..., None]
    mixed = opacity * patch + (1 - opacity) * background
    return mixed.round() if np.issubdtype(patch.dtype, np.integer) else mixed
