"""P2's four shares: for a trained model, and as training goes."""

import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from routelens.plots.style import (
    COLUMN_WIDTH,
    AnyFigure,
    add_caption,
    canvas,
    colour,
    figure_style,
    line_style,
)

SHARES = {
    "both": "both right",
    "initial_only": "only initial activation",
    "link_only": "only link strength",
    "neither": "neither right",
}


@figure_style()
def plot_agreement(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Bars for one iteration count, or lines for a sweep."""
    if len(table) > 1:
        return _lines(table, "iterations", caption, figure)
    figure = canvas(figure, COLUMN_WIDTH, 1.8)
    axes = figure.subplots()
    shares = table.iloc[0][list(SHARES)]
    bars = axes.barh(list(SHARES.values()), shares, color=list(map(colour, range(4))))
    axes.bar_label(bars, [f"{share:.2%}" for share in shares], padding=2, fontsize="small")
    axes.set(xlim=(0, 1.3), xticks=[0, 0.5, 1], xlabel="share of images")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    add_caption(figure, caption)
    return figure


@figure_style()
def plot_agreement_history(history: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """P2's Figure 1, from the history of a run with `record_agreement`."""
    return _lines(history, "epoch", caption, figure)


def _lines(table: pd.DataFrame, along: str, caption: str, figure: AnyFigure | None) -> AnyFigure:
    figure = canvas(figure, COLUMN_WIDTH, 2.6)
    axes = figure.subplots()
    for index, (column, label) in enumerate(SHARES.items()):
        axes.plot(table[along], table[column], label=label, markevery=-(-len(table) // 20), **line_style(index))
    # Three of the shares end near 1%, where a linear axis would lay them on top of each other.
    axes.set_yscale("symlog", linthresh=0.001, linscale=0.4)
    axes.set_yticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.1%", "1%", "10%", "100%"])
    axes.set(xlabel=along, ylabel="share of images", ylim=(-0.0002, 1.4))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=along == "iterations", steps=[1, 2, 5, 10]))
    figure.legend(loc="outside lower center", ncols=2)
    add_caption(figure, caption)
    return figure
