"""One progress bar for every long job. It draws on standard error, and only on a terminal."""

import random
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    callers_state = random.getstate()  # Importing rich draws a random number.
    from rich.console import Console  # late, so that worker processes start without it
    from rich.markup import escape
    from rich.progress import track as rich_track

    random.setstate(callers_state)
    console = Console(stderr=True)
    if not console.is_terminal:
        return items
    return rich_track(items, escape(description), total=total, console=console, transient=True)
