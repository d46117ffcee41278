"""One photo in; its swapped image and its controls out."""

from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from routelens.data.images import UnreadableImage, read_image
from routelens.errors import InputError
from routelens.files import replacing
from routelens.parts.face_parts import PARTS, Pairing, format_pairs
from routelens.parts.landmarks import Face, FaceFinder
from routelens.parts.layout import file_digest, output_path
from routelens.parts.swap import Box, blank_parts, paste_donor, paste_in_place, swap_parts

JPEG_QUALITY = 95


@dataclass(frozen=True)
class Recipe:
    """All the choices that shape the output."""

    pairing: Pairing = field(default_factory=Pairing)
    seed: int = 0
    blend: bool = False
    controls: bool = True
    image_format: str = "jpg"


@dataclass(frozen=True)
class Donor:
    name: str
    digest: str
    parts: dict[str, np.ndarray]


@dataclass(frozen=True)
class PhotoResult:
    """What became of one photo. It was skipped if there is a `reason`."""

    source: str
    reason: str = ""
    pairs: str = ""
    donor: str = ""
    digest: str = ""
    face: list[int] = field(default_factory=list)  # x, y, width, height
    landmarks: list[list[int]] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # kind of image -> path relative to the output folder
    sizes: dict[str, int] = field(default_factory=dict)  # kind of image -> bytes written


class Unusable(Exception):
    """Why a photo is skipped."""


class PhotoSwapper:
    def __init__(self, source: Path, out: Path, recipe: Recipe, landmark_model: Path) -> None:
        self.source, self.out, self.recipe = source, out, recipe
        self.finder = FaceFinder(landmark_model)

    def swap(self, name: str, donor: Donor | None) -> PhotoResult:
        recipe = self.recipe
        pairs = recipe.pairing.draw(recipe.seed, name)
        parts = [part for pair in pairs for part in pair]
        try:
            image, face, boxes = self._locate(self.source / name, parts)
        except Unusable as why:
            return PhotoResult(name, reason=str(why))

        box_pairs = [(boxes[first], boxes[second]) for first, second in pairs]
        images = {"swapped": swap_parts(image, box_pairs, blend=recipe.blend)}
        if recipe.controls:
            images["intact"] = image
            images["in_place"] = paste_in_place(image, box_pairs, blend=recipe.blend)
            images["blanked"] = blank_parts(image, box_pairs, blend=recipe.blend)
        if donor:
            images["donor"] = paste_donor(image, box_pairs, [donor.parts[p] for p in parts], blend=recipe.blend)
        files = {kind: output_path(name, kind, recipe.image_format) for kind in images}
        for kind, pixels in images.items():
            self._write(pixels, self.out / files[kind])
        return PhotoResult(
            name,
            pairs=format_pairs(pairs),
            donor=donor.name if donor else "",
            digest=file_digest(self.source / name),
            face=list(face.box.clipped(image)),
            landmarks=face.landmarks.tolist(),
            files=files,
            sizes={kind: (self.out / file).stat().st_size for kind, file in files.items()},
        )

    def as_donor(self, folder: Path, name: str) -> Donor | None:
        try:
            image, _, boxes = self._locate(folder / name, list(PARTS))
        except Unusable:
            return None
        return Donor(name, file_digest(folder / name), {part: box.of(image).copy() for part, box in boxes.items()})

    def _locate(self, path: Path, parts: list[str]) -> tuple[np.ndarray, Face, dict[str, Box]]:
        try:
            image = read_image(path)
        except UnreadableImage as error:
            raise Unusable(f"unreadable: {error.reason}") from None
        face = self.finder.find(image)
        if face is None:
            raise Unusable("no face found")
        try:
            return image, face, {part: face.part(part).clipped(image) for part in parts}
        except InputError:
            raise Unusable("a part of the face lies outside the image") from None

    def _write(self, pixels: np.ndarray, path: Path) -> None:
        """Encoded from pixels alone, so that no EXIF data of the original can follow."""
        options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY] if self.recipe.image_format == "jpg" else []
        _, encoded = cv2.imencode(f".{self.recipe.image_format}", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)
        with replacing(path) as file:
            file.write(encoded.data)
