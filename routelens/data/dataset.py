"""What every reader returns."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from routelens.data.transforms import DRAWS, Moves, as_grey, unit_range, window
from routelens.errors import InputError

Split = Literal["train", "test"]


@dataclass(frozen=True, repr=False, eq=False)
class Dataset(torch.utils.data.Dataset):
    """One split of a data set, decoded. As a torch `Dataset` its items are (image, label), in floats from 0 to 1.

    In place of images it may hold sets of parts, [example, part, feature]. Where an example may show several classes,
    its label is true or false for each class. `parents` are its true parse, under the keys that a dict batch gives it.
    """

    stored: np.ndarray  # [image, channel, row, column], before any move; uint8, or float32 from 0 to 1
    positions: np.ndarray  # int64 [image]: the place of each image's class in `classes`; or bool [image, class]
    classes: tuple[str, ...]
    identities: np.ndarray | None = None  # [image]; images that share one show the same person or object
    name: str = "data"
    split: str = ""
    moves: Moves = field(default_factory=Moves)
    parents: Mapping[str, np.ndarray] = field(default_factory=dict)  # int64 [image, input]; -1 for no parent

    def __post_init__(self) -> None:
        if self.moves and (self.parents or not self.holds_images):
            raise InputError(f"{self.name} cannot be rotated or shifted: it is drawn with its true parents")

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, row: int) -> tuple[Tensor, int | Tensor]:
        images, labels = self.take(np.array([row]))
        return unit_range(images[0]), int(labels) if labels.ndim == 1 else labels[0]

    def __repr__(self) -> str:
        return f"<Dataset: {len(self):,} {self.noun}s of {self.description}, {len(self.classes)} classes>"

    @property
    def holds_images(self) -> bool:
        return self.stored.ndim == 4

    @property
    def noun(self) -> str:
        """What messages call one of its examples."""
        return "image" if self.holds_images else "example"

    @property
    def description(self) -> str:
        return ", ".join(filter(None, [self.name, self.split, str(self.moves)]))

    @cached_property
    def labels(self) -> np.ndarray:
        """Each image's own class number: 3, 5 or 8 in a set of those three digits."""
        if self.positions.ndim == 2:
            return self.positions
        return np.array(class_numbers(self.classes), np.int64)[self.positions]

    @cached_property
    def images(self) -> np.ndarray:
        """[image, channel, row, column], as a model is to see them."""
        return self.take(np.arange(len(self)))[0].numpy() if self.moves else self.stored

    def take(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The images and labels of `rows`. An image's rotation and shift depend only on the seed and its row."""
        # NumPy gives a lone channel a stride that torch takes for channels-last, which breaks a model's `.view`.
        images = torch.from_numpy(self.stored[rows].ravel()).view(len(rows), *self.stored.shape[1:])
        return self.moves(images, self._draws[rows]) if self.moves else images, torch.from_numpy(self.labels[rows])

    def moved(self, **changes: float | None) -> Self:
        """The same images with other `Moves`. Those given as None stay as they are."""
        given: dict = {name: value for name, value in changes.items() if value is not None}
        return replace(self, moves=replace(self.moves, **given))

    def other_forms(self, side: int | None) -> dict[str, Callable[[Tensor], Tensor]]:
        """Ways to show the same images to a model that cannot take them as they are. `side` is that of its window."""
        if self.parents or not self.holds_images:
            return {}
        _, channels, rows, columns = self.stored.shape
        forms: dict[str, Callable[[Tensor], Tensor]] = {}
        if channels == 3 and all((image == image[0]).all() for image in self.stored):
            forms["with one grey channel"] = as_grey
        if self.moves.canvas:
            rows, columns = side or rows, side or columns
            forms[f"cut to their central {columns}x{rows} pixels"] = partial(window, rows=rows, columns=columns)
        return forms

    @cached_property
    def _draws(self) -> Tensor:
        return torch.from_numpy(np.random.RandomState(self.moves.seed).rand(len(self), DRAWS)).float()

    @property
    def digest(self) -> int:
        """A checksum of the stored images, their labels and their order."""
        of_labels = zlib.crc32(np.ascontiguousarray(self.positions).data)
        return zlib.crc32(np.ascontiguousarray(self.stored).data, of_labels)

    def partition(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The rows to keep, and about `share` of the rows to hold out. No identity is on both sides."""
        groups = np.arange(len(self))
        if self.identities is not None:
            groups = np.unique(self.identities, return_inverse=True)[1]
        count = int(groups.max()) + 1
        held_out = _fixed_order(count)[groups] < round(share * count)
        return np.flatnonzero(~held_out), np.flatnonzero(held_out)


def are_numbers(classes: tuple[str, ...]) -> bool:
    numerals = all(name.isdecimal() and len(name) < 19 for name in classes)
    return numerals and len(set(map(int, classes))) == len(classes)


def class_numbers(classes: tuple[str, ...]) -> list[int]:
    """Classes that are named by numbers have those numbers. Others are counted from 0."""
    return list(map(int, classes)) if are_numbers(classes) else list(range(len(classes)))


def at_most(rows: np.ndarray, limit: int | None) -> np.ndarray:
    """At most `limit` of the `rows`, spread out in a fixed way, since the first ones could all be of one class."""
    return rows if limit is None else rows[_fixed_order(len(rows)) < limit]


def _fixed_order(count: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same stream in every NumPy version.
    return np.random.RandomState(0).permutation(count)
