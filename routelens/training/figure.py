"""Routing over the steps of training: a panel for each measure, and a line for each layer."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import LogFormatterSciNotation, MaxNLocator

from routelens.csv_files import write_csv
from routelens.drawing import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    AnyFigure,
    add_caption,
    canvas,
    figure_style,
    line_style,
    literal,
    save_figure,
)
from routelens.errors import InputError
from routelens.intervals import student_half_width
from routelens.saving import Saving

SHARES = {
    "accuracy": "accuracy",
    "entropy": "normalised entropy",
    "information": "input-parent information",
    "dead": "share of dead capsules",
    "saturation": "share with final parent",
}
PANELS = SHARES | {"gradient": "gradient norm"}
MOST_PANELS = 12


@figure_style()
def plot_training(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw routing over training: a panel for each measure, and a line for each layer.

    - `table`: `Monitor.table`, the table of `over_training`, or a run's history. Tables that were joined get a line for
      each value of their column `run`, or else of `model` and `data`. Rows of one run at the same step, such as several
      seeds, are drawn as their mean with its 95% interval.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    table = pd.DataFrame(table)
    if "step" not in table:
        raise InputError("a table over training needs rows, and the column step")
    lines = _lines(table)
    measures = [name for name in dict.fromkeys([*PANELS, *lines.measure]) if name in set(lines.measure)]
    if len(measures) > MOST_PANELS:
        caption = f"{caption}\nOnly the first {MOST_PANELS} of {len(measures)} measures are drawn.".lstrip()
        measures = measures[:MOST_PANELS]
    if not measures:
        raise InputError(f"the table has none of the columns {', '.join(PANELS)}")
    rows, columns = math.ceil(len(measures) / 3), min(len(measures), 3)
    figure = canvas(figure, PAGE_WIDTH if columns > 1 else COLUMN_WIDTH, 0.6 + 1.7 * rows)
    grid, names, handles = figure.subplots(rows, columns, squeeze=False), list(lines.label.unique()), {}
    for axes, measure in zip(grid.flat, measures, strict=False):
        for label, line in lines[lines.measure == measure].groupby("label", sort=False):
            style = (
                line_style([name for name in names if name].index(label)) if label else {"color": "0.2", "marker": "o"}
            )
            [handles[label]] = axes.plot(line.step, line["mean"], markevery=-(-len(line) // 12), **style)
            axes.fill_between(line.step, line.low, line.high, color=style["color"], alpha=0.15, lw=0)
        axes.set(xlabel="step", ylabel=literal(PANELS.get(measure, measure)))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        if measure in SHARES:
            axes.set_ylim(-0.03, 1.03)
        elif measure == "gradient":
            axes.set_yscale("log")
            axes.yaxis.set_minor_formatter(LogFormatterSciNotation(minor_thresholds=(0.6, 0.1)))
    for axes in grid.flat[len(measures) :]:
        axes.remove()
    if named := {literal(label): handle for label, handle in handles.items() if label}:
        figure.legend(named.values(), named, loc="outside lower center", ncols=min(len(named), 2 * columns - 1))
    add_caption(figure, caption)
    return figure


def _lines(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each measure, label and step, with the `mean`, and the `low` and `high` ends of its interval."""
    drawn = [name for name in table.select_dtypes("number") if name.partition("/")[0] in PANELS or "." in name]
    long = (
        table.assign(run=table["run"] if "run" in table else _runs(table))
        .melt(["run", "step"], drawn, "column")
        .dropna(subset="value")
    )
    parts = [(name.partition("/")[0], name.partition("/")[2]) for name in long["column"]]
    long[["measure", "layer"]] = pd.DataFrame(parts, index=long.index, columns=["measure", "layer"])
    long = long[(long.measure != "accuracy") | (long.layer == "") | ("accuracy" not in table)]
    if long.run.nunique() > 1 and long.layer[long.layer != ""].nunique() == 1:
        long = long.assign(layer="")
    labels = [", ".join(filter(None, map(str, pair))) for pair in zip(long.run, long.layer, strict=True)]
    # A gradient is drawn on a log scale, so its mean and interval are taken there.
    long = long.assign(label=labels, value=long.value.mask(long.measure == "gradient", np.log(long.value.clip(1e-30))))
    lines = long.groupby(["measure", "label", "step"], sort=False).value.agg(["mean", "sem", "count"]).reset_index()
    reach = student_half_width(lines["sem"], lines["count"])
    lines = lines.assign(low=lines["mean"] - reach, high=lines["mean"] + reach)
    in_logs = lines.measure == "gradient", ["mean", "low", "high"]
    lines.loc[in_logs] = np.exp(lines.loc[in_logs])
    return lines.sort_values("step", kind="stable")


def _runs(table: pd.DataFrame) -> Any:
    """Saved tables that were stacked differ in their model or their data."""
    differing = [name for name in ("model", "data") if name in table and table[name].nunique() > 1]
    return table[differing].astype(str).agg("; ".join, axis=1) if differing else ""


def save_training(table: pd.DataFrame, folder: Path, overwrite: bool) -> list[Path]:
    with Saving(folder, "training", overwrite) as saving:
        write_csv(table, saving.staging / "training.csv")
        save_figure(plot_training(table), saving.staging / "training")
    return saving.written
