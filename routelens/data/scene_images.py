"""Scenes drawn in pixels: objects made of small glyphs, among decoys made of the same glyphs."""

from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np
from numpy.random import RandomState

from routelens.data.batch import PARENTS
from routelens.data.dataset import Dataset, Split
from routelens.data.scenes import COUNTS, OBJECTS, PARTS_EACH, check_options, random_for

SIDE = 40
GRID, SPACING = 3, 6  # An object's glyphs stand on 3 by 3 points, 6 px apart.
DRAWINGS = (".#. ### .#.", "#.# .#. #.#", "### .#. .#.", "#.. #.. ###", "##. .#. .##", "#.# #.# .#.")
GLYPHS = np.array([[list(row) for row in drawing.split()] for drawing in DRAWINGS]) == "#"


@dataclass(frozen=True)
class SceneImages:
    """The options of `--data scene-images`."""

    objects: int = 3  # in a scene, decoys included; all are of different kinds
    decoys: float = 0.4  # the chance that an object is a decoy
    noise: float = 0.2  # each pixel moves from black or white by up to this much
    seed: int = 0  # of the scenes; the kinds of object are the same for every seed

    def __post_init__(self) -> None:
        check_options(self, objects=(1, len(OBJECTS)), decoys=(0, 1), noise=(0, 1))

    def read(self, split: Split) -> Dataset:
        return self.draw(COUNTS[split], random_for(self.seed, split))

    def draw(self, count: int, random: RandomState) -> Dataset:
        """The true parents are a map of the image, which names the object at the centre of each real glyph."""
        wholes = random.rand(count, len(OBJECTS)).argsort(1)[:, : self.objects]
        real = random.rand(*wholes.shape) >= self.decoys
        kinds, corners = (each[wholes] for each in templates())
        orders = np.array(list(permutations(range(PARTS_EACH))))  # The first leaves every glyph in its place.
        order = orders[np.where(real, 0, random.randint(1, len(orders), real.shape))]
        kinds = np.take_along_axis(kinds, order, -1).reshape(count, -1)
        corners = corners + random.randint(SIDE - SPACING * (GRID - 1) - 2, size=(*wholes.shape, 1, 2))
        rows, columns = corners.reshape(count, -1, 2).transpose(2, 0, 1)

        images = np.zeros((count, 1, SIDE, SIDE), np.uint8)
        scene, part, down, across = GLYPHS[kinds].nonzero()
        images[scene, 0, rows[scene, part] + down, columns[scene, part] + across] = 255
        images ^= random.randint(int(255 * self.noise) + 1, size=images.shape, dtype=np.uint8)

        owners = np.where(real, wholes, -1).repeat(PARTS_EACH, 1)
        parents = np.full((count, SIDE, SIDE), -1, np.int8)
        scene, part = (owners >= 0).nonzero()
        parents[scene, rows[scene, part] + 1, columns[scene, part] + 1] = owners[scene, part]
        labels = (owners[..., None] == np.arange(len(OBJECTS))).any(1)
        return Dataset(images, labels, OBJECTS, parents={PARENTS: parents})


def templates() -> tuple[np.ndarray, np.ndarray]:
    """The glyphs of each kind of object [kind, part], and their rows and columns in it [kind, part, 2]."""
    random = RandomState(0)
    sets = np.array(list(combinations(range(len(GLYPHS)), PARTS_EACH)))
    kinds = sets[random.permutation(len(sets))[: len(OBJECTS)]]
    points = random.rand(len(OBJECTS), GRID**2).argsort(1)[:, :PARTS_EACH]
    return kinds, SPACING * np.stack(np.divmod(points, GRID), -1)
