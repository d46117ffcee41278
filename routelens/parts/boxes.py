"""The parts of any object, from a CSV file of boxes or from COCO keypoints."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from routelens.csv_files import as_number, read_csv
from routelens.errors import InputError
from routelens.parts.swap import Box

NUMBERS = ("x", "y", "width", "height")
KEYPOINT_SIDE = 0.15  # of the object's longer side
VISIBLE = 2  # COCO's flag; 1 is a point that something covers
FARTHEST = 10**6  # pixels

Row = tuple[str, str, list[str]]  # the image, the part, and its four numbers as they are written


@dataclass
class GivenBoxes:
    """One image's parts, and why any of its boxes was skipped."""

    parts: dict[str, Box] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


def read_boxes(path: Path, folder: Path, names: list[str]) -> dict[str, GivenBoxes]:
    """The boxes by image. An image that is among the `names` in `folder` gets that spelling."""
    rows = _coco_rows(path) if path.suffix.lower() == ".json" else _csv_rows(path)
    find = _ImageFinder(folder, names)
    images: dict[str, GivenBoxes] = defaultdict(GivenBoxes)
    boxes: dict[tuple[str, str], set[Box]] = defaultdict(set)
    for image, part, cells in rows:
        image, part = find(image), part_name(part)
        try:
            if not part:
                raise ValueError("it names no part")
            box = _box(cells)
            boxes[image, part].add(box)
        except ValueError as why:
            images[image].skipped.append(f"{part or 'a box'}: {why}")
    for (image, part), found in sorted(boxes.items()):  # sorted, so that the order of the rows changes nothing
        for box in sorted(found):
            parts = images[image].parts
            numbered = (f"{part}_{n}" for n in range(2, len(boxes) + len(found) + 2))
            name = next(each for each in numbered if each not in parts and (image, each) not in boxes)
            parts[name if part in parts else part] = box
    if images.keys().isdisjoint(names):
        example = f", such as {min(images)!r}," if images else ""
        raise InputError(f"none of the images that {path} names{example} is in {folder}")
    return {image: GivenBoxes(given.parts, sorted(given.skipped)) for image, given in images.items()}


def part_name(text: str) -> str:
    """One spelling of a part's name, without the spaces and colons that set pairs apart."""
    return re.sub(r"[\s\0:,._-]+", "_", unicodedata.normalize("NFKC", text).casefold()).strip("_")


def respelled(listed: str, known: Collection[str]) -> str:
    """A list of parts or pairs, spelled by `part_name`. A space separates two names, unless they make a known one."""

    def spelled(text: re.Match[str]) -> str:
        return part_name(text[0]) if part_name(text[0]) in known else " ".join(map(part_name, text[0].split()))

    return re.sub("[^,:]+", spelled, listed)


def _box(cells: list[str]) -> Box:
    x, y, width, height = numbers = [as_number(cell) for cell in cells]
    for name, cell, number in zip(NUMBERS, cells, numbers, strict=True):
        if not abs(number) < FARTHEST:
            raise ValueError(f"its {name} is {repr(cell) if cell else 'empty'}, which is no number of pixels")
    if min(width, height) < 1:
        raise ValueError("it is less than a pixel wide or high")
    return Box(*(math.floor(number + 0.5) for number in (x, y, width, height)))


def _csv_rows(path: Path) -> Iterator[Row]:
    table = read_csv(path, ["image", "part", *NUMBERS], numbers=None)
    for image, part, *cells in table[["image", "part", *NUMBERS]].itertuples(index=False):
        yield image, part, cells


def _coco_rows(path: Path) -> list[Row]:
    """A square around each visible keypoint of each image's largest object."""
    rows = []
    try:
        coco = json.loads(path.read_bytes())
        files = {image["id"]: image["file_name"] for image in coco["images"]}
        parts = {category["id"]: category.get("keypoints") for category in coco["categories"]}
        objects = [each for each in coco["annotations"] if VISIBLE in each.get("keypoints", [])[2::3]]
        largest = {each["image_id"]: each for each in sorted(objects, key=lambda each: math.prod(each["bbox"][2:]))}
        for image, each in largest.items():
            side, points = KEYPOINT_SIDE * max(each["bbox"][2:]), each["keypoints"]
            for part, x, y, flag in zip(parts[each["category_id"]], *(points[n::3] for n in range(3)), strict=True):
                if flag == VISIBLE:
                    cells = [f"{number:.2f}" for number in (x - side / 2, y - side / 2, side, side)]
                    rows.append((str(files[image]), str(part), cells))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a file of COCO keypoints ({error!r:.100})") from None
    if not rows:
        raise InputError(f"{path} has no visible keypoint")
    return rows


class _ImageFinder:
    """An image may be named by its path, by the end of its path if that is no other's, or by a longer path."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        self.names, self.folder = set(names), _steps(folder.resolve().name)
        self.by_file: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self.by_file[_steps(name)[-1]].append(name)

    def __call__(self, written: str) -> str:
        if written in self.names or not (steps := _steps(written)):
            return written
        paths = {name: _steps(name) for name in self.by_file[steps[-1]]}
        for fits in (
            lambda path: path == steps,
            lambda path: path[-len(steps) :] == steps,
            lambda path: steps[-len(self.folder + path) :] == self.folder + path,
            lambda path: steps[-len(path) :] == path and re.match(r"[/\\]|\w:", written),  # from another machine
        ):
            if len(found := [name for name, path in paths.items() if fits(path)]) > 1:
                raise InputError(f"the image {written!r} could be {found[0]} or {found[1]}; write its whole path")
            if found:
                return found[0]
        return written


def _steps(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", path).casefold().replace("\\", "/")).parts
