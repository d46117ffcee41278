"""The figure of the interventions."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from routelens.analyses.expert_maps import draw_maps, size_of_maps
from routelens.analyses.links.no_classes import OUTCOMES, outcome_of
from routelens.drawing import COLUMN_WIDTH, AnyFigure, layer_legend, line_style, literal

MOST_LAYERS = 12  # that are drawn beside the whole model: those that matter most


def size(table: pd.DataFrame) -> tuple[float, float]:
    sizes = [each for each in _sizes(table) if each]
    return max(width for width, _ in sizes), sum(height for _, height in sizes)


def draw(table: pd.DataFrame, figure: AnyFigure, order: tuple[str, ...]) -> None:
    """Points for the kinds in `order`, above a heat map of the removed experts."""
    points, removals = _sizes(table)
    upper = lower = figure
    if points and removals:
        upper, lower = figure.subfigures(2, height_ratios=[points[1], removals[1]], squeeze=False).flat
    if points:
        rows = _replacements(table)
        drawn, layers = rows.layer.nunique() - 1, _without_removals(table).layer.nunique() - 1  # less the whole model
        note = f"Only the {drawn} of {layers} layers that matter most are drawn." * (drawn < layers)
        _points(rows, upper, order, note)
    if removals:
        column, factor, label = _measure(table)
        factor, label = (-factor, "accuracy lost (points)") if column == "change" else (factor, label)
        draw_maps({"one expert removed": factor * _removals(table, column)}, lower, label, digits="z.2f")


def _sizes(table: pd.DataFrame) -> list[tuple[float, float] | None]:
    """Of the points and of the heat map, where there are any."""
    rows, removals = _replacements(table), _removals(table, "not_finite")
    layers, kinds = rows.layer.nunique(), rows.intervention.nunique()
    legend = 0.06 * layers * (1 + (rows.layer.str.len().max() > 17))
    points = COLUMN_WIDTH, 1.2 + kinds * (0.2 + 0.06 * layers) + legend
    return [points if kinds > 1 or removals.empty else None, None if removals.empty else size_of_maps({"": removals})]


def _without_removals(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.expert.isna()] if "expert" in table else table


def _replacements(table: pd.DataFrame) -> pd.DataFrame:
    rows = _without_removals(table)
    if rows.layer.nunique() > MOST_LAYERS + 1:
        largest = rows[_measure(table)[0]].abs().groupby(rows.layer).max().nlargest(MOST_LAYERS + 1)
        rows = rows[rows.layer.isin([rows.layer.iloc[0], *largest.index])]
    return rows


def _removals(table: pd.DataFrame, column: str) -> pd.DataFrame:
    if "expert" not in table:
        return pd.DataFrame()
    rows = table.dropna(subset="expert").astype({"expert": int})
    return rows.pivot(index="layer", columns="expert", values=column).reindex(rows.layer.unique())


def _measure(table: pd.DataFrame) -> tuple[str, float, str]:
    """The column to draw, what to multiply it by, and its label."""
    if outcome := outcome_of(table):
        return outcome, 1, OUTCOMES[outcome].replace(" (", "\n(").replace(" in the", "\nin the")
    if table.change.notna().any():
        return "change", 100, "change in accuracy\n(points, 95% interval)"
    return "score_change", 1, "largest change\nin a class score"


def _points(table: pd.DataFrame, figure: AnyFigure, order: tuple[str, ...], note: str) -> None:
    layers, (column, factor, label) = table.layer.nunique(), _measure(table)
    kinds = [kind for kind in ("identity", *order) if kind in set(table.intervention)]
    small = 1 if column == "change" else 0.01
    widths = (3, 2) if "flipped" in table else (1,)
    left, *others = figure.subplots(1, len(widths), sharey=True, width_ratios=widths, squeeze=False).flat
    for index, (layer, rows) in enumerate(table.groupby("layer", sort=False)):
        places = rows.intervention.map(kinds.index) + 0.8 * ((index + 0.5) / layers - 0.5)
        style = line_style(index) | {"linestyle": "none"}
        style |= {"markerfacecolor": "white"} if index >= 8 else {}  # the colours have run out
        if f"{column}_low" in rows:
            low, high = (factor * rows[f"{column}_{end}"] for end in ("low", "high"))
            left.hlines(places, low, high, color=style["color"], linewidth=0.8)
        left.plot(factor * rows[column], places, label=literal(layer), **style)
        for right in others:
            right.plot(100 * rows.flipped, places, **style)
    for axes in (left, *others):
        axes.axvline(0, color="0.6", linewidth=0.6, zorder=0)
        for place in range(0, len(kinds), 2):
            axes.axhspan(place - 0.5, place + 0.5, color="0.95", linewidth=0, zorder=-1)
    left.set_yticks(np.arange(len(kinds)), ["uniform,\nmatched" if kind == "matched" else kind for kind in kinds])
    left.set(xlabel=f"{label}\nlogarithmic beyond ±{small:g}", ylabel="links", ylim=(len(kinds) - 0.5, -0.5))
    _spread_out(left, small)
    for right in others:
        _spread_out(right, 1)
        right.set(xlabel="predictions\nflipped (%)", xlim=(-0.15, None))
    layer_legend(figure, left, note)


def _spread_out(axes: Axes, small: float) -> None:
    """Linear up to `small` and logarithmic beyond, so that one large effect does not squash all the others."""
    axes.set_xscale("symlog", linthresh=small, linscale=0.8, subs=[2, 5])
    axes.update_datalim([(-small, 0), (small, 0)], updatey=False)
    axes.autoscale_view(scaley=False)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}".replace("-", "−"))
    axes.tick_params("x", labelsize="x-small")
