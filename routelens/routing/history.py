"""How many of its steps a routing call keeps. Keeping only the last few makes its memory flat in the iterations."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from torch import Tensor

from routelens.errors import InputError
from routelens.routing.router import Parents

last_steps: int | None = None  # a global, because torch.compile can read one and cannot read a context variable


@contextmanager
def keeping_last_steps(n: int | None) -> Iterator[None]:
    """Routing calls made inside hold the links and parents of only their last `n` steps, or of all if it is None.

    A result still has one entry for each iteration, but the earlier ones are `forgotten`.
    """
    global last_steps
    if n is not None and (not isinstance(n, Integral) or n < 1):
        raise InputError(f"the number of steps to keep must be a whole number of at least 1, or None, not {n!r}")
    before, last_steps = last_steps, None if n is None else int(n)
    try:
        yield
    finally:
        last_steps = before


def kept_of(iterations: int) -> int:
    """How many steps a call that begins now must keep."""
    return iterations if last_steps is None else min(last_steps, iterations)


def forgotten(like: Tensor) -> Tensor:
    """A placeholder with the shape of `like` that takes no memory. It is all NaN, so that using it by mistake shows."""
    return like.new_full((), math.nan).expand(like.shape)


def all_links(last: list[Tensor], iterations: int) -> list[Tensor]:
    """One entry for each iteration, from the links of the last few."""
    missing = iterations - len(last)
    return [forgotten(last[0])] * missing + last if missing else last


def all_parents(last: list[Parents], iterations: int) -> list[Parents]:
    """One entry for each iteration, from the parents of the last few."""
    missing = iterations - len(last)
    if not missing:
        return last
    poses, logits = last[0].poses, last[0].logits
    return [Parents(forgotten(poses), None if logits is None else forgotten(logits))] * missing + last
