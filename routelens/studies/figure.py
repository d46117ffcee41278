"""A study at a glance: one panel for each metric, and a dot for each row."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from routelens.analyses.scales import widen
from routelens.drawing import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    AnyFigure,
    add_caption,
    canvas,
    figure_style,
    line_style,
    literal,
)
from routelens.studies.results import StudyResults


@figure_style()
def plot_study(results: StudyResults, caption: str | None = None, *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw a study, with a panel for each metric and a dot for each model under each variant and test.

    - `results`: what `load_results` gives.
    - `caption`: replaces the study's own.
    - `figure`: a figure or subfigure of your own to draw on.

    Returns the figure. Filled dots are means over seeds, with bars of one standard deviation. Hollow ones are
    published values.
    """
    summary, about = results.summary, results.about
    summary = summary.assign(line=(summary.variant + " " + summary.test).str.strip())
    if not summary.line.any():
        summary = summary.assign(line=summary.model, model="")
    lines, models, metrics = list(summary.line.unique()), summary.model.unique(), about["metrics"]
    columns = min(len(metrics), 4 if len(metrics) <= 4 else 3)
    rows = -(-len(metrics) // columns)
    height = 1.0 + rows * (0.6 + len(lines) * (0.12 + 0.05 * len(models)))
    figure = canvas(figure, COLUMN_WIDTH if columns == 1 else PAGE_WIDTH, height)
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes, (metric, label) in zip(grid, metrics.items(), strict=False):
        for index, model in enumerate(models):
            dots = summary[(summary.metric == metric) & (summary.model == model)]
            places = dots.line.map(lines.index) + 0.7 * ((index + 0.5) / len(models) - 0.5)
            look = _dot(index)
            axes.errorbar(dots["mean"], places, xerr=dots["std"], elinewidth=0.8, **look)
            axes.plot(pd.to_numeric(dots.published, errors="coerce"), places, markerfacecolor="none", **look)
        axes.set_xlabel(label.replace(", ", ",\n").replace(" on ", " on\n") if columns > 2 else label)
        widen(axes, "x", metric.rpartition(".")[2].partition("/")[0], percent="%" in label)
        axes.xaxis.set_major_locator(MaxNLocator(5 if columns > 3 else 6, steps=[1, 2, 5, 10]))
        for place in np.arange(1, len(lines)) - 0.5:
            axes.axhline(place, color="0.9", lw=0.5)
    for unused in grid[len(metrics) :]:
        unused.set_visible(False)
    grid[0].set_yticks(range(len(lines)), map(literal, lines))
    grid[0].set_ylim(len(lines) - 0.5, -0.5)

    key = [Line2D([], [], label=literal(model), **_dot(index)) for index, model in enumerate(models) if model]
    if summary["std"].notna().any():
        key.append(Line2D([], [], label="± s.d. over seeds", color="0.3", linewidth=0.8))
    if summary.published.any():
        key.append(Line2D([], [], label="published", color="0.3", marker="o", markerfacecolor="none", linestyle=""))
    if key:
        figure.legend(handles=key, loc="outside lower center", ncols=3 if columns == 1 else 6, columnspacing=1)
    collapsed = 0 if results.runs is None else results.runs.query("status == 'collapsed'").run.nunique()
    own = about["caption"] + (f" Collapsed runs included: {collapsed}." if collapsed else "")
    add_caption(figure, own if caption is None else caption)
    return figure


def _dot(index: int) -> dict[str, Any]:
    return {**line_style(index), "linestyle": "none"}


@figure_style()
def plot_face_pair(pair: np.ndarray, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """A face beside its swap, as in Figure 1 of Venkataraman et al., from two images [2, row, column, channel]."""
    figure = canvas(figure, COLUMN_WIDTH, 2.4)
    for axes, image, title in zip(figure.subplots(1, 2), pair, ("intact", "parts swapped"), strict=True):
        axes.imshow(image)
        axes.set_title(title)
        axes.set_axis_off()
    add_caption(figure, caption)
    return figure
