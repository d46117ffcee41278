"""The table of `score_routers`, at a glance."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from routelens.drawing import PAGE_WIDTH, AnyFigure, add_caption, canvas, figure_style, literal
from routelens.routing.scoring import REFERENCE

SHOWN_COUNT = 10


def shown_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The rows at the count nearest to 10, with the routers named as they are shown."""
    count = min(table.iterations.unique(), key=lambda each: abs(each - SHOWN_COUNT))
    return _named(table[table.iterations == count])


def overview(table: pd.DataFrame) -> pd.DataFrame:
    """Each router's means over the tasks, lowest Brier score first."""
    means = shown_rows(table).groupby(["router", "iterations"], sort=False)[["parent_accuracy", "confidence", "brier"]]
    return means.mean().sort_values("brier", kind="stable").reset_index()


def best_routers(table: pd.DataFrame) -> dict[str, list[str]]:
    """The tasks on which each router has the lowest Brier score. A mean over the tasks would hide this."""
    rows = shown_rows(table[table.router != REFERENCE])
    best = rows.loc[rows.groupby("task", sort=False).brier.idxmin()]
    return {str(router): list(tasks) for router, tasks in best.groupby("router", sort=False).task}


@figure_style()
def plot_router_scores(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw the table of `score_routers`: parent accuracy and Brier score by task, and overconfidence by iteration.

    - `caption`: text to put under the figure.
    - `figure`: a matplotlib figure or subfigure to draw in. The default is a new one.

    Returns the figure.
    """
    routers, shown, every = overview(table).router, shown_rows(table), _named(table)
    figure = canvas(figure, PAGE_WIDTH, 2.0 + 0.32 * len(routers))
    panels = figure.subplot_mosaic([["accuracy", "course"], ["brier", "over"]], width_ratios=[2, 1], sharey=True)
    at = f"at {shown.iterations.iloc[0]} iteration{'s' * int(shown.iterations.iloc[0] > 1)}"
    every = every.assign(over=every.confidence - every.parent_accuracy)
    for name, rows, across, column, title, colours, limits in [
        ("accuracy", shown, "task", "parent_accuracy", f"Parent accuracy {at}", "viridis", (0, 1)),
        ("brier", shown, "task", "brier", f"Brier score {at} (lower is better)", "viridis_r", (0, 1.5)),
        ("course", every, "iterations", "parent_accuracy", "Parent accuracy, mean of tasks", "viridis", (0, 1)),
        ("over", every, "iterations", "over", "Confidence less accuracy", "RdBu_r", (-0.7, 0.7)),
    ]:
        cells = rows.pivot_table(column, "router", across, sort=False).loc[routers]
        _heat_map(panels[name], cells, colours, limits)
        panels[name].set_title(title)
    panels["accuracy"].tick_params(labelbottom=False)
    panels["brier"].set_xticks(range(shown.task.nunique()), map(literal, shown.task.unique()), rotation=40, ha="right")
    panels["over"].set_xlabel("iterations")
    add_caption(figure, caption)
    return figure


def _named(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(router=table.router + np.where(table.untrained, " (untrained)", ""))


def _heat_map(axes: Axes, cells: pd.DataFrame, colours: str, limits: tuple[float, float]) -> None:
    image = axes.imshow(cells, cmap=colours, vmin=limits[0], vmax=limits[1], aspect="auto")
    is_dark = image.to_rgba(cells.to_numpy())[..., :3] @ [0.3, 0.6, 0.1] < 0.5
    for (row, column), value in np.ndenumerate(cells.to_numpy()):
        colour = "white" if is_dark[row, column] else "black"
        text = f"{value:z.2f}".replace("0.", ".")
        axes.text(column, row, text, ha="center", va="center", size="x-small", color=colour, in_layout=False)
    axes.set_xticks(range(cells.shape[1]), map(literal, cells.columns))
    axes.set_yticks(range(len(cells)), map(literal, cells.index))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
