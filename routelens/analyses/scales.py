"""Honest scales: the same for every model that is compared, and too wide to magnify a tiny difference."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.ticker import FixedLocator

LEAST_SPAN = 0.1  # of the largest value
LEAST_SHARE = 0.05  # the least span for a measure that runs from 0 to 1
SHARES = {
    *("accuracy", "ari", "auroc", "brier", "changed", "confidence", "corrected", "dead_rate", "dropped", "dyr"),
    *("entropy", "flipped", "information", "link", "near_one", "near_zero", "parent_accuracy", "spoiled"),
    *("stability", "std", "t_score"),
}


def widened(low: float, high: float, measure: str, percent: bool = False) -> tuple[float, float]:
    """A range around `low` to `high` in which a difference too small to matter looks small.

    It does not cross 0, nor pass the most that a share can be, unless the values do.
    """
    whole = 100 if percent else 1 if measure in SHARES else 0
    span = max(high - low, LEAST_SPAN * max(abs(low), abs(high)), LEAST_SHARE * whole) or LEAST_SHARE
    start = (low + high - span) / 2
    start = min(start, whole - span) if 0 < high <= 1.001 * whole else start
    start = max(start, 0) if low >= 0 else start
    return min(start, low), max(start + span, high)


def widen(axes: Axes, along: str, measure: str, percent: bool = False) -> None:
    """Make the axis `along`, "x" or "y", cover the `widened` range of what it shows."""
    low, high = getattr(axes.dataLim, f"interval{along}")
    if low <= high:  # something was drawn
        ends = [(each, each) for each in widened(low, high, measure, percent)]
        axes.update_datalim(ends, updatex=along == "x", updatey=along == "y")
        axes.autoscale_view(scalex=along == "x", scaley=along == "y")


def share_axes(figures: Iterable[Any]) -> None:
    """Give each scale the widest range that it has in any of the `figures`."""
    alike = defaultdict(list)
    for figure in figures:
        for key, limits, setter in _scales(figure):
            alike[key].append((limits, setter))
    for scales in alike.values():
        low, high = min(limits[0] for limits, _ in scales), max(limits[1] for limits, _ in scales)
        for _, setter in scales:
            setter((low, high))


def _scales(figure: Any) -> Iterator[tuple[object, tuple[float, float], Any]]:
    """Each scale of numbers or of colours, with a key that is the same in another model's figure."""
    seen, colours = Counter[object](), dict[object, int]()
    for axes in figure.findobj(Axes):
        if axes.get_label() == "<colorbar>" or axes.images or not axes.axison:
            continue
        for mesh in axes.findobj(QuadMesh):
            yield colours.setdefault(mesh.get_clim(), len(colours)), mesh.get_clim(), mesh.set_clim
        for name, axis, setter in [("x", axes.xaxis, axes.set_xlim), ("y", axes.yaxis, axes.set_ylim)]:
            # Fixed ticks are names, such as those of layers, and a square plot is a picture.
            if not (
                isinstance(axis.get_major_locator(), FixedLocator) or axis.get_inverted() or axes.get_aspect() == 1
            ):
                seen[key := (name, axis.get_label_text(), axis.get_scale())] += 1
                yield (key, seen[key]), tuple(axis.get_view_interval()), setter
