"""The look of every figure: readable at a paper's column width, and by colour-blind readers."""

import io
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from routelens.errors import InputError, unknown
from routelens.files import replacing

AnyFigure = Figure | SubFigure
COLUMN_WIDTH, PAGE_WIDTH = 3.4, 7.0  # inches
# Okabe and Ito's palette.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000", "#999999")
MARKERS = "osD^v<>p"

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "figure.titlesize": "medium",
    "figure.labelsize": "medium",
    "legend.fontsize": "small",
    "legend.title_fontsize": "small",
    "legend.frameon": False,
    "xtick.labelsize": "small",
    "ytick.labelsize": "small",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "figure.constrained_layout.use": True,
    "image.cmap": "viridis_r",
    "savefig.dpi": 220,
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
}


_style = ContextVar("style", default=STYLE)


@contextmanager
def figure_style(changes: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Our matplotlib settings, with `changes` to them, for whatever is drawn or saved inside the block."""
    for name in changes or {}:
        if name not in mpl.rcParams:
            raise unknown("matplotlib setting", name, mpl.rcParams)
    before = _style.set({**_style.get(), **(changes or {})})
    try:
        with mpl.rc_context(_style.get()):
            yield
    finally:
        _style.reset(before)


class PaperFigure(Figure):
    """Saved without Type 3 fonts, which publishers reject, and shown by a notebook without pyplot."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with figure_style():
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        return png_bytes(self, dpi=130)


def canvas(given: AnyFigure | None, width: float, height: float) -> AnyFigure:
    """The caller's figure or subfigure, or a new one of that size in inches."""
    if given is None:
        return PaperFigure(figsize=(width, height))
    if not isinstance(given, AnyFigure):
        raise InputError(f"figure must be a Figure, or one of figure.subfigures(...), not {type(given).__name__}")
    whole: Any = given
    while isinstance(whole, SubFigure):
        whole = whole.figure
    whole.set_layout_engine("constrained")  # legends are placed outside the axes
    return given


def literal(text: object) -> str:
    """A user's name for something, safe from matplotlib's maths markup and its rule that hides `_labels`."""
    escaped = str(text).encode(errors="backslashreplace").decode().replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


@figure_style()
def save_figure(figure: Any, path: str | Path) -> list[Path]:
    """Write `path` if it ends in .pdf, .png or .svg. Otherwise write it with .png added, and with .pdf."""
    paths = (
        [Path(path)] if Path(path).suffix in (".pdf", ".png", ".svg") else [Path(f"{path}.png"), Path(f"{path}.pdf")]
    )
    for each in paths:
        with replacing(each) as file:
            undated = {"CreationDate": None} if each.suffix == ".pdf" else None
            figure.savefig(file, format=each.suffix[1:], metadata=undated)
    return paths


@figure_style()
def png_bytes(figure: Any, dpi: int) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def colour(index: int) -> Any:
    colours = mpl.rcParams["axes.prop_cycle"].by_key()["color"]
    return colours[index % len(colours)]


def line_style(index: int) -> dict[str, Any]:
    """Lines differ in marker as well as colour, and in dashes once the markers run out."""
    turn, place = divmod(index, len(MARKERS))
    return {
        "color": colour(index),
        "marker": MARKERS[(place + turn) % len(MARKERS)],
        "linestyle": ("-", "--", ":")[turn % 3],
    }


def add_caption(figure: AnyFigure, caption: str) -> None:
    if caption:
        inches = figure.bbox.width / figure.dpi
        figure.suptitle(literal(_wrapped(caption, int(128 * inches / mpl.rcParams["font.size"]))))


def _wrapped(caption: str, width: int) -> str:
    """A long caption breaks at its semicolons first."""
    clauses = caption.replace("; ", ";\n").splitlines() if len(caption) > width else [caption]
    return "\n".join(textwrap.fill(clause, width) for clause in clauses)


def by_iterations(axes: Axes, table: pd.DataFrame, column: str) -> None:
    """One line for each layer, against the iteration count."""
    for index, (layer, rows) in enumerate(table.groupby("layer", sort=False)):
        axes.plot(rows.iterations, rows[column], label=literal(layer), **line_style(index))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.set_xlabel("iterations")


def layer_legend(figure: AnyFigure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if len(labels) > 1:
        columns = max(1, min(4, 48 // (7 + max(map(len, labels)))))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, columnspacing=1)
