"""One photo in; its swapped image and its controls out."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from routelens.data.images import UnreadableImage, read_image
from routelens.errors import InputError
from routelens.files import replacing
from routelens.parts.boxes import GivenBoxes
from routelens.parts.landmarks import FaceFinder
from routelens.parts.layout import file_digest, output_path
from routelens.parts.pairing import PARTS, Pair, Pairing, format_pairs
from routelens.parts.swap import Box, blank_parts, paste_donor, paste_in_place, swap_parts

JPEG_QUALITY = 95


@dataclass(frozen=True)
class Recipe:
    """All the choices that shape a swapped set. Each field stands for options of `routelens swap-faces`."""

    pairing: Pairing = field(default_factory=Pairing)
    seed: int = 0
    blend: bool = False
    controls: bool = True
    image_format: str = "jpg"
    unlike: bool = False  # no part changes places with one of its own kind

    def __post_init__(self) -> None:
        if self.unlike and self.pairing.pairs:
            raise InputError("--pairs fixes the pairs, so it cannot be combined with --unlike-pairs")

    def pairs_for(self, photo: "Photo") -> list[Pair]:
        return self.pairing.draw(self.seed, photo.name, photo.boxes.parts if photo.boxes else PARTS, self.unlike)


@dataclass(frozen=True)
class Photo:
    name: str  # its path under the input folder
    person: str = ""
    boxes: GivenBoxes | None = None  # without them, its largest face is looked for


@dataclass(frozen=True)
class Donor:
    """A photo whose parts are pasted into other photos for the donor control."""

    name: str
    person: str
    folders: frozenset[str]  # the names of the folders that it lies in; one of them may name its person
    size: int  # of its file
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
    boxes: dict[str, list[int]] = field(default_factory=dict)  # part -> x, y, width, height
    skipped_boxes: list[str] = field(default_factory=list)


class Unusable(Exception):
    """Why a photo is skipped."""


@dataclass(frozen=True)
class LocatedParts:
    image: np.ndarray
    whole: Box  # the face, or the box around all the given parts
    parts: dict[str, Box]  # those that lie in the image, clipped at its edges
    landmarks: list[list[int]]


class PhotoSwapper:
    """Holds dlib's models, which are slow to load, for all the photos of one process."""

    def __init__(self, source: Path, out: Path, recipe: Recipe, landmark_model: Path | None) -> None:
        self.source, self.out, self.recipe = source, out, recipe
        self.finder = FaceFinder(landmark_model) if landmark_model else None

    def swap(self, photo: Photo, donor: Donor | None) -> PhotoResult:
        """Write the photo's swapped image and its controls."""
        name, recipe, given = photo.name, self.recipe, photo.boxes
        skipped = list(given.skipped) if given else []
        try:
            found = self._locate(self.source, photo)
            image, boxes = found.image, found.parts
            if given:
                skipped += [f"{part}: it lies outside the image" for part in given.parts if part not in boxes]
            pairs = recipe.pairs_for(replace(photo, boxes=given and GivenBoxes(boxes)))
            parts = [part for pair in pairs for part in pair]
            if not pairs:
                raise Unusable("no two parts to interchange")
            if not boxes.keys() >= set(parts):
                raise Unusable("a part of the face lies outside the image")
        except Unusable as why:
            return PhotoResult(name, reason=str(why), skipped_boxes=skipped)

        box_pairs = [(boxes[first], boxes[second]) for first, second in pairs]
        images = {"swapped": swap_parts(image, box_pairs, blend=recipe.blend)}
        if recipe.controls:
            images["intact"] = image
            images["in_place"] = paste_in_place(image, box_pairs, blend=recipe.blend)
            images["blanked"] = blank_parts(image, box_pairs, blend=recipe.blend)
        if donor and donor.parts.keys() >= set(parts):
            donated = [donor.parts[part] for part in parts]
            images["donor"] = paste_donor(image, box_pairs, donated, blend=recipe.blend, match_colour=True)
        files = {kind: output_path(name, kind, recipe.image_format) for kind in images}
        sizes = {kind: self._write(pixels, self.out / files[kind]) for kind, pixels in images.items()}
        return PhotoResult(
            name,
            pairs=format_pairs(pairs),
            donor=donor.name if donor and "donor" in images else "",
            digest=file_digest(self.source / name),
            face=list(found.whole.clipped(image)),
            landmarks=found.landmarks,
            files=files,
            sizes=sizes,
            boxes={part: list(box) for part, box in boxes.items()},
            skipped_boxes=skipped,
        )

    def as_donor(self, folder: Path, photo: Photo) -> Donor | None:
        try:
            found = self._locate(folder, photo)
        except Unusable:
            return None
        if len(found.parts) < (2 if photo.boxes else len(PARTS)):
            return None
        path, folders = folder / photo.name, frozenset([folder.resolve().name, *photo.name.split("/")[:-1]])
        parts = {part: box.of(found.image).copy() for part, box in found.parts.items()}
        return Donor(photo.name, photo.person, folders, path.stat().st_size, file_digest(path), parts)

    def _locate(self, folder: Path, photo: Photo) -> LocatedParts:
        if photo.boxes and not photo.boxes.parts:
            raise Unusable("no boxes")
        try:
            image = read_image(folder / photo.name)
        except UnreadableImage as error:
            raise Unusable(f"unreadable: {error.reason}") from None
        if photo.boxes:
            parts = _inside(image, photo.boxes.parts)
            return LocatedParts(image, Box.around(parts.values()), parts, [])
        if not (face := self.finder and self.finder.find(image)):
            raise Unusable("no face found")
        parts = _inside(image, {part: face.part(part) for part in PARTS})
        return LocatedParts(image, face.box, parts, face.landmarks.tolist())

    def _write(self, pixels: np.ndarray, path: Path) -> int:
        """Write the pixels alone, so that no EXIF data of the original follows them. Returns the file's size."""
        options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY] if self.recipe.image_format == "jpg" else []
        _, encoded = cv2.imencode(f".{self.recipe.image_format}", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)
        with replacing(path) as file:
            return file.write(encoded.data)


def _inside(image: np.ndarray, boxes: dict[str, Box]) -> dict[str, Box]:
    inside = {}
    for part, box in boxes.items():
        with suppress(InputError):
            inside[part] = box.clipped(image)
    return inside
