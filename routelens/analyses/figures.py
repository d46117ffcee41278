"""Drawing any analysis: one table, several models' tables side by side, or the groups that `by=` made."""

from __future__ import annotations

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from pandas.api import types

from routelens.analyses.analysis import Analysis
from routelens.analyses.groups import BY_EXAMPLE, GROUPINGS
from routelens.analyses.scales import share_axes, widen, widened
from routelens.drawing import (
    COLUMN_WIDTH,
    PAGE_WIDTH,
    AnyFigure,
    add_caption,
    canvas,
    colour,
    figure_style,
    layer_axis,
    literal,
)
from routelens.errors import InputError

MOST_PANELS = 12
MOST_GROUPS = 24  # beyond these, the spread over the groups is drawn, and not each group
MOST_SERIES = 4  # layers that can stand side by side; more make a heat map


@figure_style()
def draw(
    analysis: Analysis, table: pd.DataFrame, caption: str, figure: AnyFigure | None, by: str | None = None
) -> AnyFigure:
    if table.empty and not analysis.one_count:
        raise InputError("the table has no rows to draw")
    if (by and not analysis.compares_groups) or type(analysis).plot is Analysis.plot:
        figure = _compare(analysis, table, by, figure)
    else:
        analysis.plot(table, figure := canvas(figure, *analysis.figure_size(table)))
    add_caption(figure, caption)
    return figure


@figure_style()
def draw_saved(analysis: Analysis, table: pd.DataFrame, caption: str, figure: AnyFigure | None) -> AnyFigure:
    """From a table alone, which may have groups, or be several tables stacked. Each of those gets a panel."""
    table = table.reset_index(drop=not any(table.index.names))
    measured = () if table.columns.isin(analysis.headline).any() else analysis.headline
    if missing := [name for name in (*analysis.keys, *measured) if name not in table]:
        raise InputError(f"this is no table of {analysis.name}: it lacks the columns {', '.join(missing)}")
    by = next((name for name in GROUPINGS if name in table), None)
    panels = _panels(analysis, table, by)
    if len(panels) == 1:
        return draw(analysis, table, caption, figure, by)
    if len(panels) > MOST_PANELS:
        named = pd.concat(panels, names=["group"]).reset_index("group")
        return draw(analysis, named.filter(["group", *analysis.keys, *analysis.columns]), caption, figure, "group")
    sizes = [draw(analysis, each, "", None, by).bbox.size for each in panels.values()] if by else None
    width, height = (max(side) for side in zip(*(sizes or map(analysis.figure_size, panels.values())), strict=True))
    width, height = (width / 100, height / 100) if sizes else (width, height)
    columns = min(len(panels), 1 if width > COLUMN_WIDTH else 2 if len(panels) == 4 else 3)
    rows = -(-len(panels) // columns)
    figure = canvas(figure, columns * width, rows * (height + 0.2))
    places = figure.subfigures(rows, columns, squeeze=False).flat
    share_axes(
        [draw(analysis, part, title, place, by) for place, (title, part) in zip(places, panels.items(), strict=False)]
    )
    add_caption(figure, caption)
    return figure


def _panels(analysis: Analysis, table: pd.DataFrame, by: str | None) -> dict[str, pd.DataFrame]:
    """The tables that were stacked, each under the values that set it apart, or else under a number."""
    keys = [*filter(None, [by]), *analysis.keys]
    others = [name for name in table if name not in (*keys, *analysis.columns) and table[name].nunique() > 1]
    names = [name for name in others if not types.is_numeric_dtype(table[name]) or types.is_bool_dtype(table[name])]
    if table.duplicated([*keys, *names]).any():
        repeat = table.groupby([*keys, *names], dropna=False).cumcount().rename("table") + 1
        whole = (name for name in others if types.is_integer_dtype(table[name]))
        named = next((name for name in whole if (table[name].groupby(repeat).nunique() == 1).all()), "table")
        table, names = (
            table.assign(table=repeat),
            [
                *names,
                "table" if table[[*keys, *names]].assign(x=table.get(named, repeat)).duplicated().any() else named,
            ],
        )
    if not names:
        return {"": table}
    return {
        ", ".join(
            str(value) if name in ("model", "data") else f"{name} {value}"
            for name, value in zip(names, key, strict=True)
        ): part
        for key, part in table.groupby(names, sort=False, dropna=False)
    }


def headline(analysis: Analysis, table: pd.DataFrame, by: str | None) -> list[str]:
    """The columns that stand for the analysis: those that it names, or else all that hold measurements."""
    numbers = [name for name in table.select_dtypes("number") if name not in (by, *analysis.keys)]
    return [name for name in analysis.headline or numbers if name in table and table[name].notna().any()]


def has_figure(analysis: Analysis, table: pd.DataFrame) -> bool:
    """A lone row with no figure of its own is better read than drawn."""
    return type(analysis).plot is not Analysis.plot or (len(table) > 1 and bool(headline(analysis, table, None)))


def _by_series(analysis: Analysis, table: pd.DataFrame, by: str | None) -> pd.DataFrame:
    """The overview, with a column `series` that joins each row's layer and its other names."""
    table = analysis.overview(table)
    names = [name for name in analysis.keys if name in table and name != by and types.is_string_dtype(table[name])]
    return table.assign(series=table[names].agg(", ".join, axis=1) if names else "")


def _at_highest_count(table: pd.DataFrame) -> pd.DataFrame:
    if "iterations" not in table or table.iterations.isna().all():
        return table
    return table[table.iterations == table.groupby("series").iterations.transform("max")]


def compare_in_words(analysis: Analysis, table: pd.DataFrame, by: str) -> str:
    """Names the two groups that lie furthest apart in the first headline column."""
    table = _at_highest_count(_by_series(analysis, table, by))
    if not (columns := headline(analysis, table, by)):
        return ""
    means = table.pivot_table(columns[0], by, "series")
    values = means[(means.max() - means.min()).idxmax()].dropna()
    what = f"value of {columns[0]!r}" + (f" in {values.name!r}" if values.name else "")
    if len(values) == 1:
        return f"There is only one group, {by} {values.index[0]}, where the {what} is {values.iloc[0]:.3f}."
    if f"{values.min():z.3f}" == f"{values.max():z.3f}":
        return f"In all {len(values):,} groups by {by}, the {what} is {values.max():z.3f}."
    return (
        f"Among {len(values):,} groups, the {what} is lowest for {by} {values.idxmin()} ({values.min():.3f}) "
        f"and highest for {by} {values.idxmax()} ({values.max():.3f})."
    )


def _compare(analysis: Analysis, table: pd.DataFrame, by: str | None, figure: AnyFigure | None) -> AnyFigure:
    """A column of axes for each headline measure, with the groups or else the layers side by side."""
    import seaborn  # late: a second of imports that most figures do not need

    table = _by_series(analysis, table, by)
    if not (columns := headline(analysis, table, by)[:3]):
        raise InputError(f"the table of {analysis.name} has no numbers to draw; give the analysis a plot()")
    # Under names of our own, so that a user's column names and values are never read as markup.
    series = table.series.map(literal)
    data = table.assign(series=series, group=table[by].map(literal) if by else series)
    layers, groups = data.series.unique(), data.group.unique()
    is_sweep = "iterations" in data and data.groupby("series").iterations.nunique().max() > 1
    spread = bool(by) and (by == BY_EXAMPLE or len(groups) > MOST_GROUPS)
    in_rows = bool(by) and is_sweep and len(layers) <= MOST_SERIES
    heat = bool(by) and not spread and len(layers) > MOST_SERIES
    rows = len(layers) if in_rows else 1
    height = 0.7 + (0.9 + 0.17 * len(layers) if heat or (spread and not in_rows) else 1.8 * rows)
    figure = canvas(figure, PAGE_WIDTH if len(columns) > 1 or len(groups) > 12 else COLUMN_WIDTH, height)
    grid = figure.subplots(rows, len(columns), squeeze=False, sharex=in_rows)
    for row, layer in zip(grid, layers, strict=False):
        part = data[data.series == layer] if in_rows else data if is_sweep and not by else _at_highest_count(data)
        for axes, column in zip(row, columns, strict=True):
            look: dict[str, Any] = {"data": part, "ax": axes, "legend": axes is grid[0, -1]}
            label = literal(column) + (f" of {layer}" if in_rows and layer else "")
            if spread:
                x, y = ("iterations", column) if in_rows else (column, "series")
                seaborn.boxplot(**look, x=x, y=y, color=colour(0), fill=False, linewidth=0.8, fliersize=1.5)
                axes.set(
                    **{"ylabel": label}
                    if in_rows
                    else {"xlabel": f"{label}, over {len(groups):,} {literal(by)}s", "ylabel": ""}
                )
            elif heat:
                cells = part.pivot_table(column, "series", "group", sort=False)
                low, high = widened(cells.min(axis=None), cells.max(axis=None), column)
                scale = {"vmin": low, "vmax": high, "cmap": "viridis", "cbar_kws": {"label": label}}
                seaborn.heatmap(cells, ax=axes, yticklabels=axes is row[0], **scale)
                axes.set(xlabel=literal(by), ylabel="")
                axes.tick_params("y", labelrotation=0)
            elif is_sweep:
                seaborn.lineplot(
                    **look, **_hues("group", groups), x="iterations", y=column, marker="o", mew=0, errorbar=None
                )
                axes.set_ylabel(label)
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            else:
                hues = _hues("series", layers) if by and len(layers) > 1 else {"color": colour(0)}
                seaborn.barplot(**look, **hues, x="group", y=column, errorbar=None, saturation=1)
                axes.set(xlabel=literal(by or layer_axis(groups)), ylabel=label)
                axes.tick_params("x", labelrotation=90 if sum(map(len, groups)) > 28 else 0)
            if not heat:
                widen(axes, "x" if spread and not in_rows else "y", column)
    _legend_outside(figure, grid[0, -1], literal(by) if by and is_sweep else "")
    return figure


def _hues(column: str, values: Any) -> dict[str, Any]:
    """Our colours, or where they would repeat, as many distinct ones as are needed."""
    return {"hue": column, "palette": [colour(n) for n in range(len(values))] if len(values) <= 8 else "husl"}


def _legend_outside(figure: AnyFigure, axes: Axes, title: str) -> None:
    if legend := axes.get_legend():
        handles, labels = axes.get_legend_handles_labels()
        legend.remove()
        if len(labels) > 1:
            columns = max(1, min(len(labels), int(14 * figure.bbox.width / figure.dpi) // (5 + max(map(len, labels)))))
            figure.legend(handles, labels, title=title, loc="outside lower center", ncols=columns, columnspacing=1)
