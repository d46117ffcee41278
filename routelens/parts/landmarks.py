"""The largest face of an image and its 68 landmarks, from dlib."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from routelens.data.download import cache_folder
from routelens.errors import InputError
from routelens.files import replacing
from routelens.parts.pairing import PARTS
from routelens.parts.swap import Box

# The detector sees faces from about 70 px wide. Its cost grows with the area, so it starts on a small copy.
SIDES = (112, 160, 256, 512, 1024, 2048)  # each copy has as many pixels as a square of this side
MAX_ENLARGEMENT = 2  # Venkataraman et al. upsample once
# The smallest window also fires on faces that are smaller than it, and a loose frame misplaces landmarks.
SMALLEST_WINDOW_TRIM = 0.92
SURE = 0.5  # a detection that scores less may be false or badly framed, so the next size is tried as well


@dataclass(frozen=True)
class Face:
    box: Box
    landmarks: np.ndarray  # int32 [68, (x, y)]

    def part(self, name: str) -> Box:
        """The tight box of a part, which may reach outside the image."""
        return Box(*cv2.boundingRect(self.landmarks[PARTS[name]]))


class FaceFinder:
    """Do not share one between threads, since dlib's detector then gives wrong results."""

    def __init__(self, landmark_model: Path) -> None:
        import dlib  # late, so that swap-parts runs on machines without it

        try:
            with landmark_model.open("rb"):
                self._predictor = dlib.shape_predictor(str(landmark_model))
        except RuntimeError:
            raise InputError(
                f"{landmark_model} is not a dlib landmark model; if it is a .bz2 archive, unpack it first"
            ) from None
        points = self._predictor(np.zeros((8, 8), np.uint8), dlib.rectangle(0, 0, 7, 7)).num_parts
        if points != 68:
            raise InputError(f"{landmark_model} gives {points} landmarks; the 68-landmark model is needed")
        self._detector = _face_detector()

    def find(self, image: np.ndarray) -> Face | None:
        """The largest face of an 8-bit RGB image. Landmarks are placed at the image's full size."""
        import dlib

        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        best_score, best = -np.inf, None
        for score, box in self._largest_at_each_size(grey):
            if score > best_score:
                best_score, best = score, box
            if score >= SURE:
                break
        if best is None:
            return None
        frame = dlib.rectangle(best.x, best.y, best.x + best.width - 1, best.y + best.height - 1)
        points = [(point.x, point.y) for point in self._predictor(grey, frame).parts()]
        return Face(best, np.array(points, dtype=np.int32))

    def _largest_at_each_size(self, grey: np.ndarray) -> Iterator[tuple[float, Box]]:
        for scale in sorted({min(side / grey.size**0.5, MAX_ENLARGEMENT) for side in SIDES}):
            rectangles, scores, _ = self._detector.run(_rescaled(grey, scale), 0)
            if scores:
                found, score = max(zip(rectangles, scores, strict=True), key=lambda d: (d[0].area(), d[1]))
                smallest = found.width() < self._detector.detection_window_width
                side = found.width() * (SMALLEST_WINDOW_TRIM if smallest else 1)
                left = found.left() + (found.width() - side) / 2
                top = found.top() + (found.height() - side) / 2
                yield score, Box(*(round(length / scale) for length in (left, top, side, side)))


def _face_detector() -> Any:
    """dlib takes a third of a second to unpack its detector, and a millisecond to read an unpacked copy."""
    import dlib

    cached = cache_folder() / f"face_detector_of_dlib_{dlib.__version__}.svm"
    with suppress(RuntimeError, TypeError):  # there is no whole copy, or dlib cannot spell its path
        return dlib.fhog_object_detector(str(cached))
    detector = dlib.get_frontal_face_detector()
    with suppress(OSError), replacing(cached, durable=True) as file:  # the cache may be read-only
        file.write(detector.__getstate__()[0])
    return detector


def _rescaled(grey: np.ndarray, scale: float) -> np.ndarray:
    """Halve the image, then take one bilinear step, since area averaging at any other ratio is slow."""
    while scale <= 0.5:
        grey, scale = cv2.resize(grey, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), 2 * scale
    return cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
