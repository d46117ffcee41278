"""Venkataraman et al.'s six parts of a face, and the choice of which parts to interchange."""

import re
from collections.abc import Collection, Iterable
from dataclasses import InitVar, dataclass

from routelens.data.identity import stable_fraction
from routelens.errors import InputError, unknown

# Points of the 68-landmark scheme. Left and right are the person's own.
PARTS = {
    "right_brow": slice(17, 22),
    "left_brow": slice(22, 27),
    "nose": slice(27, 36),
    "right_eye": slice(36, 42),
    "left_eye": slice(42, 48),
    "mouth": slice(48, 68),
}
PLACE_WORDS = {"left", "right", "front", "back", "rear", "l", "r"}
DRAWS = 50  # to find pairs that are all unlike; a face needs fewer than two on average
Pair = tuple[str, str]


@dataclass(frozen=True)
class Pairing:
    """Fixed `pairs`, or `count` pairs drawn from `parts`. By default, as many pairs as all the parts make."""

    parts: tuple[str, ...] = ()
    count: int | None = None
    pairs: tuple[Pair, ...] = ()
    known: InitVar[Collection[str]] = tuple(PARTS)

    def __post_init__(self, known: Collection[str]) -> None:
        if self.pairs and (self.parts or self.count):
            raise InputError("--pairs fixes the pairs, so it cannot be combined with --parts or --pair-count")
        named = [*self.parts, *(part for pair in self.pairs for part in pair)]
        for part in named:
            if part not in known:
                raise unknown("part", part, known)
            if named.count(part) > 1:
                raise InputError(f"the part {part!r} is named twice; a part can be in one pair only")
        available, needed = len(self.parts or known), 2 * (self.count or 1)
        if available < needed:
            raise InputError(f"{needed // 2} pair(s) need {needed} parts, but there are only {available} to draw from")

    def draw(self, seed: int, name: str, present: Collection[str] = tuple(PARTS), unlike: bool = False) -> list[Pair]:
        """The pairs for one file, in pasting order. They depend on the seed, the file's name and its parts alone.

        With `unlike`, no part changes places with one of its own kind, as an eye would with the other eye.
        """
        if self.pairs:
            return [pair for pair in self.pairs if set(pair) <= set(present)]
        parts = [part for part in self.parts or present if part in present]
        kind = kinds_of(present) if unlike else {}
        best: list[Pair] = []
        for again in [(), *((n,) for n in range(DRAWS * unlike))]:
            order = sorted(parts, key=lambda part: stable_fraction(seed, name, part, *again))
            pairs = zip(order[::2], order[1::2], strict=False)
            best = max(best, [(a, b) for a, b in pairs if not unlike or kind[a] != kind[b]], key=len)
            if len(best) == len(parts) // 2:
                break
        return best[: self.count]


def kinds_of(parts: Iterable[str]) -> dict[str, str]:
    """Each part's name without its number and its side: left_eye and right_eye are both of the kind eye.

    If that would leave only one kind, as with part1 and part2, each part is a kind of its own.
    """
    kinds = {part: "_".join(w for w in re.split(r"[_\d]+", part) if w and w not in PLACE_WORDS) for part in parts}
    return kinds if len(set(kinds.values())) > 1 else {part: part for part in kinds}


def format_pairs(pairs: list[Pair]) -> str:
    return " ".join(f"{first}:{second}" for first, second in pairs)


def parse_pairs(text: str) -> tuple[Pair, ...]:
    pairs = [pair.split(":") for pair in text.replace(",", " ").split()]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"cannot read the pairs {text!r}; write them like nose:mouth,left_eye:right_brow")
    return tuple((first, second) for first, second in pairs)
