"""Two overlapping digits in each image, after Sabour, Frosst and Hinton's MultiMNIST."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import RandomState

from routelens.data.batch import PARENTS
from routelens.data.dataset import Dataset, Split
from routelens.data.scenes import COUNTS, check_options, random_for
from routelens.errors import InputError

SHIFT = 4  # pixels that a digit may move each way
INK = 128  # A pixel of this value or more is part of its digit.


@dataclass(frozen=True)
class MultiMnist:
    """The options of `--data multi-mnist`."""

    made_from: ClassVar[str] = "mnist"

    seed: int = 0  # of the pairs and their shifts

    def __post_init__(self) -> None:
        check_options(self)

    def read(self, split: Split, digits: Dataset) -> Dataset:
        return overlaid(digits, COUNTS[split], random_for(self.seed, split))


def overlaid(digits: Dataset, count: int, random: RandomState) -> Dataset:
    """Overlay pairs of digits of different classes. A pixel has a true parent if exactly one digit covers it."""
    classes = digits.positions
    if len(np.unique(classes)) < 2:
        raise InputError("multi-mnist needs digits of at least two classes")
    pairs = random.randint(len(digits), size=(2, count))
    while (alike := classes[pairs[0]] == classes[pairs[1]]).any():
        pairs[1, alike] = random.randint(len(digits), size=alike.sum())
    rows, columns = digits.stored.shape[2:]
    layers = np.zeros((2, count, rows + 2 * SHIFT, columns + 2 * SHIFT), np.uint8)
    corners = random.randint(2 * SHIFT + 1, size=(2, count, 2))
    for top, left in np.ndindex(2 * SHIFT + 1, 2 * SHIFT + 1):
        here = (corners == (top, left)).all(-1)
        layers[here, top : top + rows, left : left + columns] = digits.stored[pairs[here], 0]
    first, second = classes[pairs].astype(np.int8)[..., None, None]
    in_first, in_second = layers >= INK
    parents = np.where(in_first == in_second, np.int8(-1), np.where(in_first, first, second))
    labels = (classes[pairs][..., None] == np.arange(len(digits.classes))).any(0)
    return Dataset(layers.max(0)[:, None], labels, digits.classes, parents={PARENTS: parents})
