"""P1's six parts of a face, and the choice of which to interchange."""

from dataclasses import dataclass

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
Pair = tuple[str, str]


@dataclass(frozen=True)
class Pairing:
    """Fixed `pairs`, or `count` pairs drawn from `parts`. The default is P1's: three pairs of all six."""

    parts: tuple[str, ...] = ()
    count: int | None = None
    pairs: tuple[Pair, ...] = ()

    def __post_init__(self) -> None:
        if self.pairs and (self.parts or self.count):
            raise InputError("--pairs fixes the pairs, so it cannot be combined with --parts or --pair-count")
        named = [*self.parts, *(part for pair in self.pairs for part in pair)]
        for part in named:
            if part not in PARTS:
                raise unknown("face part", part, PARTS)
            if named.count(part) > 1:
                raise InputError(f"the part {part!r} is named twice; a part can be in one pair only")
        available, needed = len(self.parts or PARTS), 2 * (self.count or 1)
        if available < needed:
            raise InputError(f"{needed // 2} pair(s) need {needed} parts, but there are only {available} to draw from")

    def draw(self, seed: int, name: str) -> list[Pair]:
        """The pairs for one file, in pasting order. They depend on the seed and the file's name alone."""
        if self.pairs:
            return list(self.pairs)
        order = sorted(self.parts or PARTS, key=lambda part: stable_fraction(seed, name, part))
        return list(zip(order[::2], order[1::2], strict=False))[: self.count]


def format_pairs(pairs: list[Pair]) -> str:
    return " ".join(f"{first}:{second}" for first, second in pairs)


def parse_pairs(text: str) -> tuple[Pair, ...]:
    pairs = [pair.split(":") for pair in text.replace(",", " ").split()]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"cannot read the pairs {text!r}; write them like nose:mouth,left_eye:right_brow")
    return tuple((first, second) for first, second in pairs)
