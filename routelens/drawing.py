"""The look of every figure: readable at a paper's column width, and by colour-blind readers."""

import io
import logging
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from routelens.errors import InputError, unknown
from routelens.files import replacing

AnyFigure = Figure | SubFigure
COLUMN_WIDTH, PAGE_WIDTH = 3.4, 7.0  # inches
# Okabe and Ito's palette.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000", "#999999")
# For marks that lie on a picture or under text, where black and grey would not show.
TINTS = (*COLOURS[:6], "#F0E442", "#5D3A9B", "#8C510A", "#7FBC41")
MARKERS = "osD^v<>p"
# Matplotlib's own font has no Chinese, Japanese or Korean. Those of these that are installed stand behind it.
MORE_FONTS = (
    *("Microsoft YaHei", "Malgun Gothic", "PingFang SC", "Hiragino Sans GB", "Arial Unicode MS"),
    *("WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Droid Sans Fallback", "Noto Sans CJK SC", "Noto Sans CJK JP"),
)

STYLE: dict[Any, Any] = {
    "font.family": ["sans-serif", *(name for name in MORE_FONTS if name in font_manager.get_font_names())],
    "font.size": 8,
    "axes.formatter.useoffset": False,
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
    """Use routelens's matplotlib settings for whatever is drawn or saved inside the `with` block.

    - `changes`: matplotlib settings that override ours, such as `{"font.size": 10}`.
    """
    for name in changes or {}:
        if name not in mpl.rcParams:
            raise unknown("matplotlib setting", name, mpl.rcParams)
    before = _style.set({**_style.get(), **(changes or {})})
    try:
        with mpl.rc_context(_style.get()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")  # `literal` says it once, and plainly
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
    escaped = re.sub(r"[\x00-\x09\x0b-\x1f\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], escaped)  # none is XML
    if not escaped.isascii():
        fonts = [_characters(family) for family in mpl.rcParams["font.family"]]
        if any(all(ord(each) not in font for font in fonts) for each in escaped if each.isprintable()):
            _say_that_a_font_is_missing()
    return f" {escaped}" if escaped.startswith("_") else escaped


@cache
def _characters(family: str) -> frozenset[int]:
    return frozenset(
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family]))).get_charmap()
    )


@cache
def _say_that_a_font_is_missing() -> None:
    logging.getLogger("routelens").warning(
        "Some names have characters that the figures' fonts lack, so PNG and PDF files show boxes for them. "
        "The report's page is not affected. Install a font such as WenQuanYi Micro Hei, and then delete matplotlib's "
        "list of fonts in %s.",
        mpl.get_cachedir(),
    )


def as_rgb(image: np.ndarray) -> np.ndarray:
    """[row, column, channel] in three channels from 0 to 1. An image that was normalised is stretched back."""
    if image.min() < 0 or image.max() > 1:
        image = (image - image.min()) / max(np.ptp(image), 1e-12)
    return image if image.shape[-1] == 3 else image.mean(-1, keepdims=True).repeat(3, -1)


@figure_style()
def save_figure(figure: Any, path: str | Path) -> list[Path]:
    """Save a matplotlib figure without the Type 3 fonts that publishers reject.

    - `path`: a name that ends in `.pdf`, `.png` or `.svg`. To any other name, both `.png` and `.pdf` are added.

    Returns the paths that were written.
    """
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
    """A long caption breaks at its semicolons, if that makes each line fit."""
    clauses = caption.replace("; ", ";\n").splitlines()
    fits = len(caption) > width >= max(map(len, clauses))
    return "\n".join(clauses if fits else [textwrap.fill(line, width) for line in caption.splitlines()])


def by_iterations(axes: Axes, table: pd.DataFrame, column: str) -> None:
    """One line for each layer, against the iteration count."""
    for index, (layer, rows) in enumerate(table.groupby("layer", sort=False)):
        axes.plot(rows.iterations, rows[column], label=literal(layer), **line_style(index))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.set_xlabel("iterations")


def layer_axis(names: Iterable[str]) -> str:
    """The label of an axis of layers. Routing in a model's own `forward` is named "layer", which needs none."""
    return "" if set(names) == {"layer"} else "layer"


def layer_title(*names: str) -> str:
    return literal(f"{layer_axis(names)} {', '.join(names)}".lstrip())


def layer_legend(figure: AnyFigure, axes: Axes, title: str = "") -> None:
    handles, labels = axes.get_legend_handles_labels()
    if len(labels) > 1:
        columns = max(1, min(4, 48 // (7 + max(map(len, labels)))))
        figure.legend(handles, labels, title=title, loc="outside lower center", ncols=columns, columnspacing=1)
