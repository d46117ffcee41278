"""Heat maps of layer by expert."""

from itertools import takewhile

import pandas as pd

from routelens.drawing import COLUMN_WIDTH, PAGE_WIDTH, AnyFigure, layer_axis, literal

MOST_WRITTEN = 12  # experts whose cells are wide enough for their numbers


def size_of_maps(maps: dict[str, pd.DataFrame]) -> tuple[float, float]:
    rows, columns = _grid(maps)
    layers, experts = next(iter(maps.values())).shape
    height = 0.75 + rows * (0.35 + min(0.22 * layers, 1.5 + 0.06 * layers))
    return PAGE_WIDTH if columns > 1 or experts > MOST_WRITTEN else COLUMN_WIDTH + 0.8, height


def draw_maps(
    maps: dict[str, pd.DataFrame],
    figure: AnyFigure,
    label: str,
    lowest: float | None = None,
    digits: str = "z.0f",
    note: str = "",
) -> None:
    """Draw each table [layer, expert] of `maps` under its title, all on one scale of colours."""
    import seaborn  # late: a second of imports that most figures do not need

    every = pd.concat(maps.values()).stack().fillna(0)
    scale = {"vmin": every.min() if lowest is None else lowest, "vmax": every.max()}
    grid = figure.subplots(*_grid(maps), squeeze=False)
    for axes, (title, cells) in zip(grid.flat, maps.items(), strict=False):
        pattern, names = _shortened(list(cells.index))
        written = {"annot": cells.shape[1] <= MOST_WRITTEN and len(cells) <= 16, "annot_kws": {"size": "x-small"}}
        ticks = {"xticklabels": -(-cells.shape[1] // 32), "yticklabels": -(-len(cells) // 32)}
        cells = cells.set_axis([literal(name) for name in names])
        seaborn.heatmap(cells, ax=axes, cmap="Blues", cbar=False, fmt=digits, **scale, **written, **ticks)
        axes.set(title=literal(title), xlabel="expert", ylabel=layer_axis(names))
        axes.tick_params(length=0, labelrotation=0)
    for axes in grid.flat[len(maps) :]:
        axes.set_visible(False)
    figure.colorbar(grid[0, 0].collections[0], ax=grid, label=label, pad=0.02, aspect=15 * len(grid))
    if lines := [*filter(None, [pattern and f"layers: {literal(pattern)}", note])]:
        figure.supxlabel("\n".join(lines), fontsize="small", color="0.3")


def _grid(maps: dict[str, pd.DataFrame]) -> tuple[int, int]:
    columns = 2 if len(maps) > 1 and next(iter(maps.values())).shape[1] <= MOST_WRITTEN else 1
    return -(-len(maps) // columns), columns


def _shortened(names: list[str]) -> tuple[str, list[str]]:
    """The pattern that the names share, such as model.layers.*.mlp.gate, and the part of each that * stands for."""
    parts = [str(name).split(".") for name in names]
    start, end = _common_start(parts), _common_start([each[::-1] for each in parts])[::-1]
    if not (start or end) or len(start) + len(end) >= min(map(len, parts)):
        return "", names
    return ".".join([*start, "*", *end]), [".".join(each[len(start) : len(each) - len(end)]) for each in parts]


def _common_start(lists: list[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))]
