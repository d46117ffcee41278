"""Matched stimuli: equal tiles of an object's parts on grey, once in their places and once permuted."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import pdist, squareform

from routelens.errors import InputError
from routelens.parts.pairing import PARTS, kinds_of
from routelens.parts.swap import Box

SIDE, GREY = 128, 128
MARGIN = 9  # pixels that stay empty, since many models crop a sixteenth from each side
FARTHEST = SIDE // 4  # pixels that the tiles are moved, along each axis
GAP = 2  # between tiles, so that no 3×3 filter sees two of them
SMALLEST = 6  # pixels of a tile's side
EXTENTS = (0.3, 0.5)  # the share of the side that the tiles may span; otherwise the photo is framed anew
PLACEMENTS = ("fixed", "moved")


@dataclass(frozen=True)
class Layout:
    """Where the tiles of one photo lie."""

    frame: Box  # the square of the photo that fills the stimulus; it may reach outside the photo
    parts: list[str]
    corners: np.ndarray  # [part, (x, y)] in the stimulus
    tile: int  # the side of every tile

    def framed(self, photo: np.ndarray) -> np.ndarray:
        """The photo at the stimuli's size and place."""
        square = Image.new("RGB", self.frame[2:], (GREY,) * 3)
        square.paste(Image.fromarray(photo), (-self.frame.x, -self.frame.y))
        return np.asarray(square.resize((SIDE, SIDE), Image.Resampling.BILINEAR))

    def stimuli(self, framed: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
        """For each placement, the right and the wrong image, [2, row, column, channel]."""
        tiles = [framed[y : y + self.tile, x : x + self.tile] for x, y in self.corners]
        wrong = self._permutation(random)
        shift = self._shift(random)
        pairs = {placement: np.full((2, SIDE, SIDE, 3), GREY, np.uint8) for placement in PLACEMENTS}
        for pair, corners in zip(pairs.values(), (self.corners, self.corners + shift), strict=True):
            for place, (x, y) in enumerate(corners):
                pair[:, y : y + self.tile, x : x + self.tile] = tiles[place], tiles[wrong[place]]
        return pairs

    def _shift(self, random: np.random.Generator) -> np.ndarray:
        """At least half a tile along one axis. After less, a template would still find each part in its place."""
        room = MARGIN - self.corners.min(0), SIDE - MARGIN - self.tile - self.corners.max(0)
        least, most = limits = np.clip(room, -FARTHEST, FARTHEST)
        while True:
            shift = random.integers(least, most, endpoint=True)
            if abs(shift).max() >= min(self.tile / 2, abs(limits).max()):
                return shift

    def _permutation(self, random: np.random.Generator) -> np.ndarray:
        """As many tiles as possible go to the place of another kind of part."""
        kinds = np.array(list(kinds_of(self.parts).values()))
        noise = random.random((len(kinds),) * 2) / len(kinds)
        return linear_sum_assignment((kinds[:, None] == kinds) + noise)[1]


def lay_out(boxes: Mapping[str, Box], shape: tuple[int, ...], chosen: Collection[str] = ()) -> Layout:
    """Tiles for the `chosen` parts, or for all, in a photo of that `shape`. Parts that crowd others are left out."""
    centres = {part: (box.x + box.width / 2, box.y + box.height / 2) for part, box in boxes.items()}
    if boxes.keys() == PARTS.keys():  # a brow lies on its eye's tile, and the bridge of the nose between the eyes
        centres["nose"] = centres["nose"][0], boxes["nose"].y + 0.7 * boxes["nose"].height
        chosen = chosen or [part for part in PARTS if "brow" not in part]
    parts, kinds = sorted(part for part in boxes if not chosen or part in chosen), kinds_of(boxes)
    while len({kinds[part] for part in parts}) > 1:
        points = np.array([centres[part] for part in parts])
        apart = squareform(pdist(points, "chebyshev")) + np.diag([np.inf] * len(parts))
        # A tile is as large as the parts are, but small parts of a large object take their surroundings along.
        wanted = max(fmean(max(boxes[part][2:]) for part in parts), np.ptp(points, axis=0).max() / 4)
        frame = _frame(points, min(wanted, apart.min()), shape)
        scale = SIDE / frame.width
        middles = ((points - frame[:2]) * scale).round().astype(int)
        tile = min(round(wanted * scale), int(pdist(middles, "chebyshev").min()) - GAP)
        if tile >= SMALLEST:
            return Layout(frame, parts, middles - tile // 2, tile)
        closest = np.flatnonzero(apart.min(1) == apart.min())
        parts.remove(min((parts[index] for index in closest), key=lambda part: max(boxes[part][2:])))
    raise InputError("it has no two parts of different kinds that lie far enough apart for tiles")


def _frame(points: np.ndarray, tile: float, shape: tuple[int, ...]) -> Box:
    """The whole photo, as a model was trained on it, if that leaves the tiles large enough and room to move."""
    low, high = points.min(0) - tile / 2, points.max(0) + tile / 2
    extent, side = max((high - low).max(), 1), max(shape[:2])
    corner = (np.array(shape[1::-1]) - side) // 2
    room = min((low - corner).min(), (corner + side - high).min()) * SIDE / side
    if not (EXTENTS[0] <= extent / side <= EXTENTS[1] and room > MARGIN + 1):
        side = round(extent / np.mean(EXTENTS))
        corner = ((low + high - side) / 2).round()
    return Box(int(corner[0]), int(corner[1]), side, side)
