"""The images of the arrangement test, made batch by batch from a swapped set."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from routelens.data.dataset import at_most
from routelens.data.identity import stable_fraction
from routelens.data.images import find_images, read_image, resize
from routelens.errors import InputError, unknown
from routelens.parts.boxes import part_name
from routelens.parts.contact_sheet import titled_grid
from routelens.parts.layout import FOLDERS, MANIFEST, counterpart, file_digest
from routelens.parts.manifest import boxes_in, read_swapped
from routelens.parts.tiles import SIDE, Layout, lay_out
from routelens.progress import track

log = logging.getLogger("routelens")
MOST_ASIDE = 80  # images of the object, and of other things, that give the direction and choose the best layer
SHEET_ROWS = 6


def read_objects(folder: Path) -> pd.DataFrame:
    """The swapped rows of the manifest, with each one's `boxes` by part."""
    objects = read_swapped(folder)
    if not (folder / FOLDERS["intact"]).is_dir():
        raise InputError(f"{folder} has no intact images to cut tiles from; make it without --no-controls")
    if not all(boxes := [boxes_in(cell) for cell in objects.get("boxes", [None])]):
        raise InputError(f"{folder / MANIFEST} lacks the parts' boxes; run the same swap again to add them")
    return objects.assign(boxes=boxes)


class Stimuli:
    """A quarter of the people are set `aside`, up to MOST_ASIDE images. The others are `scored`."""

    def __init__(
        self,
        folder: Path,
        objects: pd.DataFrame,
        other: Path,
        parts: Sequence[str],
        limit: int | None,
        batch_size: int,
        seed: int,
    ) -> None:
        self.folder, self.batch_size, self.seed = folder, batch_size, seed
        self.parts, known = [part_name(part) for part in parts], set().union(*objects.boxes)
        for part in set(self.parts) - known:
            raise unknown("part", part, known)
        objects = self._laid_out(objects)
        most = min(MOST_ASIDE, limit or MOST_ASIDE)
        people = sorted(set(objects.identity), key=stable_fraction)
        if len(people) < 3:
            raise InputError(f"the test needs three or more people or objects, and {folder} has {len(people)} for it")
        enough = objects.identity.value_counts()[people].cumsum().searchsorted(most) + 1
        is_aside = objects.identity.isin(people[: min(enough, max(1, len(people) // 4))])
        self.aside, self.scored = (
            rows.iloc[at_most(np.arange(len(rows)), count)]
            for rows, count in ((objects[is_aside], most), (objects[~is_aside], limit))
        )
        if not (names := find_images(other)):
            raise InputError(f"{other} holds no images")
        self.other_files = [other / names[row] for row in at_most(np.arange(len(names)), most)]

    def refuse_among_others(self, digests: set[str]) -> None:
        """`digests` are those of the whole swapped set, with the objects that are not scored."""
        if same := next((path for path in self.other_files if file_digest(path) in digests), None):
            raise InputError(f"--other must hold other things, but {same} is one of the objects in {self.folder}")

    @property
    def description(self) -> str:
        images, people = len(self.scored), self.scored.identity.nunique()
        of_people = f" of {people:,} people" if people < images else ""
        return f"Tiles of {images:,} images{of_people} in {self.folder.resolve().name}"

    def intact(self) -> Iterator[Tensor]:
        return _batches((self._framed(row) for row in self.aside.itertuples()), self.batch_size)

    def others(self) -> Iterator[Tensor]:
        return _batches((resize(read_image(path), SIDE, SIDE) for path in self.other_files), self.batch_size)

    def pairs(self, objects: pd.DataFrame, placements: Sequence[str]) -> Iterator[Tensor]:
        """Batches in which each right image is followed by its wrong one. An object has a pair for each placement."""
        made = map(self._stimuli, track(objects.itertuples(), "Scoring tiles", len(objects)))
        images = (image for pairs in made for placement in placements for image in pairs[placement])
        return _batches(images, self.batch_size + self.batch_size % 2)

    def sheet(self) -> Image.Image:
        """A row for each of a few objects: intact, then right and wrong in place, then right and wrong when moved."""
        rows = []
        for row in self.scored.head(SHEET_ROWS).itertuples():
            images = {"intact": self._framed(row)}
            for placement, (right, wrong) in self._stimuli(row).items():
                images |= {f"right, {placement}": right, f"wrong, {placement}": wrong}
            rows.append({title: Image.fromarray(image) for title, image in images.items()})
        return titled_grid(rows, SIDE)

    def _laid_out(self, objects: pd.DataFrame) -> pd.DataFrame:
        layouts: dict[int, Layout] = {}
        why = ""
        for row in objects.itertuples():
            with Image.open(self.folder / counterpart(row.output, "intact")) as image:
                try:
                    layouts[row.Index] = lay_out(row.boxes, image.size[::-1], self.parts)
                except InputError as error:
                    why = f"{row.output}: {error}"
        if not layouts:
            raise InputError(f"no image can be used; the last is {why}")
        if why:
            log.warning("Left out %d images, such as %s", len(objects) - len(layouts), why)
        return objects.loc[list(layouts)].assign(layout=list(layouts.values()))

    def _framed(self, row: Any) -> np.ndarray:
        return row.layout.framed(read_image(self.folder / counterpart(row.output, "intact")))

    def _stimuli(self, row: Any) -> dict[str, np.ndarray]:
        """They depend on the seed and the photo alone."""
        return row.layout.stimuli(self._framed(row), np.random.default_rng([self.seed, int(row.sha256, 16)]))


def _batches(images: Iterable[np.ndarray], size: int) -> Iterator[Tensor]:
    images = iter(images)
    while batch := list(islice(images, size)):
        yield torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2).contiguous()
