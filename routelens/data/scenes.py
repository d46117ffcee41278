"""Scenes whose true parse is known: objects made of parts, among decoys made of the same parts.

A place in the plane is a complex number, and so is a direction. To turn is then to multiply.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState  # unlike Generator, it promises the same stream in every NumPy version
from torch import Tensor

from routelens.data.dataset import Dataset, Split
from routelens.errors import InputError, unknown

OBJECTS = tuple("ABCDEFGH")
GROUPS = tuple(first + second for first, second in zip(OBJECTS, OBJECTS[1:] + OBJECTS[:1], strict=True))
WITHHELD = {OBJECTS.index("A"), OBJECTS.index("E")}  # the kinds that "seen" scenes never show together
PART_KINDS, PARTS_EACH = 6, 4
POSE = 4  # a part is x, y, the cosine and sine of its direction, and then its kind, one-hot
FIELD = 2.0  # centres lie within this distance of the origin, along each axis
PARENT_KEYS = ("parents", "parents/groups")  # of the parts, and of the objects
COUNTS = {"train": 64_000, "test": 4_000}


class Things(NamedTuple):
    """Parts, objects or groups. The three arrays have one shape."""

    kinds: np.ndarray
    places: np.ndarray
    directions: np.ndarray


@dataclass(frozen=True)
class Scenes:
    """The options of `--data scenes`."""

    objects: int = 4  # in a scene, decoys included; all are of different kinds
    decoys: float = 0.4  # the chance that an object or group is a decoy
    clutter: int = 0  # stray parts in a scene
    noise: float = 0.07  # added to each number of a part's pose
    levels: int = 1  # with 2, objects come in groups of two
    combinations: str = "all"  # "seen" never shows A with E, and "unseen" always does
    seed: int = 0  # of the scenes; the kinds of object and group are the same for every seed

    def __post_init__(self) -> None:
        if not 1 <= self.objects <= len(OBJECTS):
            raise InputError(
                f"objects must be from 1 to {len(OBJECTS)}, not {self.objects}: "
                f"there are {len(OBJECTS)} kinds, and a scene shows each at most once"
            )
        check_options(self, decoys=(0, 1), clutter=(0, 100), noise=(0, 10), levels=(1, 2))
        if self.levels == 2 and self.objects % 2:
            raise InputError(f"with levels=2 objects come in pairs, so objects must be even, not {self.objects}")
        if self.combinations not in ("all", "seen", "unseen"):
            raise unknown("choice of combinations", self.combinations, ("all", "seen", "unseen"))
        if not self._allowed_kinds():
            raise InputError(
                f"no scene with objects={self.objects} is {self.combinations}: seen scenes never show A with E, "
                "and unseen ones always do"
            )

    def read(self, split: Split) -> Dataset:
        return self.draw(COUNTS[split], random_for(self.seed, split))

    def draw(self, count: int, random: RandomState) -> Dataset:
        allowed = np.array(self._allowed_kinds())
        kinds = allowed[random.randint(len(allowed), size=count)]
        things = Things(kinds, _places(random, FIELD, kinds.shape), _directions(random, kinds.shape))
        surely_real = np.zeros(kinds.shape, bool)
        labels, parents = [], []  # from the top level down
        for level, templates in reversed(list(enumerate(_templates()[: self.levels]))):
            real = surely_real | (random.rand(*things.kinds.shape) >= self.decoys)
            labels.append(_by_kind(real, things.kinds, False))
            owners = np.where(real, things.kinds, -1).repeat(templates.kinds.shape[1], 1)
            things, surely_real = _members(things, real, templates, random), owners >= 0
            # The parts are inputs one by one. Objects are inputs as the capsules of their kinds.
            parents.append(_by_kind(owners, things.kinds, -1) if level else owners)
        parts, parents[-1] = self._observed(things, parents[-1], random)
        classes = OBJECTS + GROUPS if self.levels == 2 else OBJECTS
        return Dataset(
            parts, np.hstack(labels[::-1]), classes, parents=dict(zip(PARENT_KEYS, parents[::-1], strict=False))
        )

    def _allowed_kinds(self) -> list[tuple[int, ...]]:
        """Each set of kinds that the top level of a scene may show."""
        objects_of = _templates()[1].kinds if self.levels == 2 else np.arange(len(OBJECTS))[:, None]
        allowed = []
        for kinds in combinations(range(len(objects_of)), self.objects // self.levels):
            shown = set(objects_of[list(kinds)].flat)
            if len(shown) == self.objects and self.combinations in ("all", "unseen" if shown >= WITHHELD else "seen"):
                allowed.append(kinds)
        return allowed

    def _observed(self, parts: Things, parents: np.ndarray, random: RandomState) -> tuple[np.ndarray, np.ndarray]:
        """The parts with clutter and noise, in an order that gives nothing away, and their parents."""
        shape = (len(parents), self.clutter)
        strays = random.randint(PART_KINDS, size=shape), _places(random, FIELD + 1, shape), _directions(random, shape)
        order = random.rand(len(parents), parents.shape[1] + self.clutter).argsort(1)
        kinds, places, directions, parents = (
            np.take_along_axis(np.hstack(pair), order, 1)
            for pair in zip((*parts, parents), (*strays, np.full(shape, -1)), strict=True)
        )
        observed = np.eye(POSE + PART_KINDS, dtype=np.float32)[POSE + kinds]
        observed[..., :POSE] = np.stack([places, directions], -1).view(np.float32)
        observed[..., :POSE] += self.noise * random.randn(*kinds.shape, POSE)
        return observed, parents


def check_options(generator: object, **limits: tuple[float, float]) -> None:
    """Refuse an option of a generated data set that lies outside its `limits`. Every such set has a seed."""
    for name, (low, high) in (limits | {"seed": (0, 2**32 - 1)}).items():
        if not low <= getattr(generator, name) <= high:
            raise InputError(f"{name} must be from {low} to {high}, not {getattr(generator, name)}")


def random_for(seed: int, split: Split) -> RandomState:
    return RandomState([seed, list(COUNTS).index(split)])


def are_scenes(inputs: object) -> bool:
    """Whether `inputs` are a batch of scenes, [scene, part, feature], going by their one-hot kinds."""
    if not isinstance(inputs, Tensor) or inputs.ndim != 3 or inputs.shape[-1] != POSE + PART_KINDS:
        return False
    return bool(((inputs[..., POSE:] == 0) | (inputs[..., POSE:] == 1)).all())


def _templates() -> tuple[Things, Things]:
    """The parts of each kind of object, and the objects of each kind of group: [kind, member], in the whole's frame."""
    random = RandomState(0)
    sets = np.array(list(combinations(range(PART_KINDS), PARTS_EACH)))
    parts = sets[random.permutation(len(sets))[: len(OBJECTS)]]
    objects = np.array([[OBJECTS.index(name) for name in group] for group in GROUPS])
    return (
        Things(parts, _places(random, 1.0, parts.shape), _directions(random, parts.shape)),
        Things(objects, _places(random, 1.5, objects.shape), _directions(random, objects.shape)),
    )


def _members(wholes: Things, real: np.ndarray, templates: Things, random: RandomState) -> Things:
    """What `wholes` [scene, whole] are made of: [scene, member]. A decoy's members swap places and turn at random."""
    kinds, places, directions = (each[wholes.kinds] for each in templates)
    swapped = np.take_along_axis(places, random.rand(*kinds.shape).argsort(-1), -1)
    places = np.where(real[..., None], places, swapped)
    directions = np.where(real[..., None], directions, _directions(random, kinds.shape))
    turn = wholes.directions[..., None]
    members = kinds, wholes.places[..., None] + turn * places, turn * directions
    return Things(*(each.reshape(len(kinds), -1) for each in members))


def _by_kind(values: np.ndarray, kinds: np.ndarray, missing: int) -> np.ndarray:
    """[scene, thing] to [scene, kind]. There are as many kinds of group as of object."""
    table = np.full((len(kinds), len(OBJECTS)), missing)
    np.put_along_axis(table, kinds, values, 1)
    return table


def _places(random: RandomState, reach: float, shape: tuple[int, ...]) -> np.ndarray:
    return random.uniform(-reach, reach, (*shape, 2)).astype(np.float32).view(np.complex64)[..., 0]


def _directions(random: RandomState, shape: tuple[int, ...]) -> np.ndarray:
    angles = random.uniform(0, 2 * np.pi, shape).astype(np.float32)
    return np.cos(angles) + 1j * np.sin(angles)
