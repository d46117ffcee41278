"""Iteration counts as users write them: 3, 1..10 or 2,3,5,10."""

import re
from collections.abc import Iterable
from itertools import islice
from numbers import Integral
from typing import Any

from routelens.errors import InputError

MAX_ITERATIONS = 1000
Counts = int | str | Iterable[int] | None


def either_spelling(iterations: Any, iters: Any, default: Any = None) -> Any:
    """The count that was given as `iterations` or as `iters`. None stands for one that was not given."""
    if iterations is not None and iters is not None and iterations != iters:
        raise InputError(f"iters and iterations are the same setting, but were given as {iters!r} and {iterations!r}")
    if iterations is None:
        return default if iters is None else iters
    return iterations


def parse_counts(text: str) -> list[int]:
    counts: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:\.\.\s*([0-9]{1,9})\s*)?", part)
        if not match:
            raise InputError(f"cannot read the iteration counts {text!r}; write them as 3, 1..10 or 2,3,5,10")
        low, high = int(match[1]), int(match[2] or match[1])
        if low > high:
            raise InputError(f"the iteration range {low}..{high} runs backwards; write {high}..{low}")
        checked_counts([low, high])
        counts.update(range(low, high + 1))
    return sorted(counts)


def counts_asked(iters: Counts, iterations: Counts) -> list[int] | None:
    """`iters` and `iterations` are two names for one keyword."""
    if iters is not None and iterations is not None:
        raise InputError("iters and iterations mean the same; give only one of them")
    given = iterations if iters is None else iters
    return None if given is None else checked_counts(given)


def checked_counts(counts: int | str | Iterable[int]) -> list[int]:
    """Distinct counts in rising order."""
    if isinstance(counts, str):
        return parse_counts(counts)
    listed = list(islice(counts, MAX_ITERATIONS + 1)) if isinstance(counts, Iterable) else [counts]
    if not listed:
        raise InputError("no iteration count was given")
    for count in listed:
        if not isinstance(count, Integral) or not 1 <= count <= MAX_ITERATIONS:
            raise InputError(f"iteration counts must be whole numbers from 1 to {MAX_ITERATIONS}, not {count!r}")
    return sorted({int(count) for count in listed})
