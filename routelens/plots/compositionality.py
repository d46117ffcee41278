"""The fall in face score against routing entropy, beside the AUROC against each control."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from routelens.plots.style import PAGE_WIDTH, AnyFigure, add_caption, canvas, figure_style, line_style, literal

CONTROL_LABELS = {"intact": "intact", "in_place": "in place", "donor": "donor", "blanked": "blanked"}


@figure_style()
def plot_compositionality(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """One point for each model, with its 95% interval. Models of one `group` look alike."""
    table = pd.DataFrame({"model": "model", "collapsed": False} | dict(table[table.measure == "score"]))
    groups = list(table.groupby("group" if "group" in table else "model", sort=False))
    figure = canvas(figure, PAGE_WIDTH, 2.9 + 0.07 * len(groups))
    routed, unrouted, controls = figure.subplots(1, 3, width_ratios=(4, 1, 5))
    unrouted.sharey(routed)
    control_place = table.control.map({name: place for place, name in enumerate(CONTROL_LABELS)})
    places = control_place + _spread(table.model, 0.85)
    intact = table[table.control == "intact"]
    cnn_places = _spread(intact.model[intact.entropy.isna()], 1.2)

    for index, (name, rows) in enumerate(groups):
        collapsed = int(rows.drop_duplicates("model").collapsed.sum())
        label = textwrap.fill(str(name) + (f" ({collapsed} collapsed: hollow)" if collapsed else ""), 60)
        style = line_style(index) | {"linestyle": "none"}
        controls.plot([], [], label=literal(label), **style)
        for row_index, row in rows.iterrows():
            look = style | ({"markerfacecolor": "white"} if row.collapsed else {})
            _point(controls, places[row_index], row, "auroc", 1, look)
            if row.control == "intact":
                has_entropy = pd.notna(row.entropy)
                axes, x = (routed, row.entropy) if has_entropy else (unrouted, cnn_places[row_index])
                _point(axes, x, row, "fall", 100, look)

    for axes, level in ((routed, 0), (unrouted, 0), (controls, 0.5)):
        axes.axhline(level, color="0.7", linewidth=0.6, zorder=0)
    top = max(1.0, intact.entropy.fillna(0).max())
    routed.set(xlabel="routing entropy, summed over layers", xlim=(-0.05 * top, 1.05 * top))
    routed.set_ylabel("fall in face score,\nintact to swapped (%)")
    unrouted.set(xticks=[], xlim=(-1, 1), xlabel="no routing", visible=not cnn_places.empty)
    unrouted.tick_params(labelleft=False)
    controls.set_xticks(range(len(CONTROL_LABELS)), list(CONTROL_LABELS.values()))
    controls.set(xlabel="control", ylabel="AUROC, control against swapped", xlim=(-0.5, 3.5))
    controls.set_ylim(top=1.02)
    for place in (1, 3):
        controls.axvspan(place - 0.5, place + 0.5, color="0.95", linewidth=0, zorder=-1)
    figure.legend(loc="outside lower center", ncols=2)
    add_caption(figure, caption)
    return figure


def _spread(models: pd.Series, width: float) -> pd.Series:
    """Offsets that set models side by side."""
    codes, names = pd.factorize(models)
    return pd.Series(width * ((codes + 0.5) / np.maximum(len(names), 1) - 0.5), index=models.index)


def _point(axes: Axes, x: float, row: pd.Series, column: str, scale: float, look: dict[str, Any]) -> None:
    axes.vlines(x, scale * row[f"{column}_low"], scale * row[f"{column}_high"], color=look["color"], linewidth=0.8)
    axes.plot(x, scale * row[column], **look)
