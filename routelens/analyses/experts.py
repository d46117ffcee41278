"""How a mixture uses its experts: their load, the tokens that it drops, and the experts that work together."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.expert_maps import draw_maps, size_of_maps
from routelens.analyses.figures import draw_saved
from routelens.analyses.runner import analyze
from routelens.analyses.sums import Sums, SumsByLayer
from routelens.capture.adapter import LINKS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.capture.trace import DENSE
from routelens.devices import in_float64
from routelens.drawing import AnyFigure
from routelens.errors import NotApplicable
from routelens.iterations import Counts

MOST_MAPS = 12  # groups that are drawn
IDLE = 0.1  # An expert is idle below this fraction of an even share.


@register_analysis("experts")
class Experts(Analysis):
    """How evenly does a mixture of experts use its experts?

    An expert's load is its share of all the assignments of tokens to experts in its layer. Where every expert runs on
    every token, the load is its share of the gate's weights. An expert is specialised if its load differs between
    groups of tokens.
    """

    title = "Experts"
    needs = frozenset([LINKS])
    keys = ("layer", "expert")
    columns = {
        "tokens": "number of tokens, without padding",
        "experts_per_token": "",
        "imbalance": "the largest load, as a multiple of an even share",
        "idle": "number of experts with less than a tenth of an even share",
        "dropped": "share of tokens that reached no expert",
    }
    headline = ("imbalance", "idle", "dropped")
    compares_groups = True

    def __init__(self) -> None:
        self.layers = SumsByLayer()

    def update(self, batch: CapturedBatch) -> None:
        gates = {name: layer for name, layer in batch.trace.items() if layer.kind == "experts"}
        if not gates:
            kinds = " and ".join(dict.fromkeys(layer.kind for layer in batch.trace.values()))
            advice = "; `routelens slots` draws those" * (kinds == "slots")
            raise NotApplicable(f"the model routes to {kinds}, and has no gate of experts{advice}")
        for name, layer in gates.items():
            weights = layer.links[-1].flatten(0, -2).abs()
            chosen = weights.sign()
            self.layers[name].add(
                tokens=len(weights) - (0 if layer.padding is None else layer.padding.sum()),
                routed=chosen.sum(1).count_nonzero(),
                assignments=chosen.sum(0),
                weights=weights.sum(0),
            )
            if not self.grouped_by:  # with a group for each word, the pairs would fill the memory
                self.layers[name].add(pairs=in_float64(chosen.T) @ in_float64(chosen))

    def merge(self, other: Self) -> None:
        self.layers.merge(other.layers)

    def table(self) -> pd.DataFrame:
        return pd.concat(pd.DataFrame({"layer": name, **_rows(sums)}) for name, sums in self.layers.items())

    def details(self) -> dict[str, pd.DataFrame]:
        tables = []
        for name, sums in self.layers.items():
            if "pairs" in sums:
                pairs = sums["pairs"].numpy(force=True)
                expert, other = np.nonzero(pairs.diagonal()[:, None] * (1 - np.eye(len(pairs))))
                share = pairs[expert, other] / pairs[expert, expert]
                tables.append(pd.DataFrame({"layer": name, "expert": expert, "other": other, "coactivation": share}))
        return {"experts_coactivation": pd.concat(tables)} if tables else {}

    def overview(self, table: pd.DataFrame) -> pd.DataFrame:
        """One row for each layer."""
        return table[table.expert == 0].drop(columns=["expert", "load", "assignments", "weight"])

    def summary(self, table: pd.DataFrame) -> str:
        table = _at_highest_count(table).dropna(subset="load")
        if table.empty:
            return "No token reached an expert."
        if (by := _group_column(table)) and table[by].nunique() > 1:
            return _specialisation(table, by)
        layers, worst = self.overview(table), table.sort_values(["imbalance", "load"], ascending=False).iloc[0]
        parts = [
            f"The load is least even in layer '{worst.layer}', where expert {worst.expert} takes {worst.load:.1%}, "
            f"or {worst.imbalance:.2f} times an even share.",
            f"Idle experts, with under a tenth of an even share: {layers.idle.sum():,} of {len(table):,}.",
        ]
        most = layers.loc[layers.dropped.idxmax()]
        dropped = (
            f"In layer '{most.layer}', {most.dropped:.1%} of the tokens reach no expert."
            if most.dropped
            else "No token is dropped."
        )
        return " ".join([*parts, dropped])

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        return size_of_maps(_maps(table))

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        maps, groups = _maps(table), table[by].nunique() if (by := _group_column(table)) else 1
        note = f"Only the {len(maps)} largest of {groups:,} groups are drawn." * (len(maps) < groups)
        draw_maps(maps, figure, "load (%)", lowest=0, note=note)


def experts(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Measure how a mixture of experts spreads its tokens over the experts.

    The arguments are those of `analyze`. With `by`, the load is measured within each group of tokens.

    Returns a DataFrame with a row for each layer and expert. `load` is the expert's share of the assignments, so a
    layer's loads sum to 1. `imbalance` is the layer's largest load as a multiple of an even share, `idle` counts its
    experts with under a tenth of an even share, and `dropped` is the share of its tokens that reach no expert.
    """
    return analyze(model, batches, "experts", iters, by=by, **options)["experts"].table


def plot_experts(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw a table from `experts` as a heat map of the load by layer and expert, one for each group.

    Of more than 12 groups, the largest are drawn, and the figure says so.

    - `table`: the table, or several joined with `pd.concat`, which get a panel each.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    return draw_saved(Experts(), table, caption, figure)


def _rows(sums: Sums) -> dict[str, Any]:
    assignments, weight = sums["assignments"], sums["weights"] / sums["weights"].sum()
    count = len(assignments)
    load: Tensor = weight if assignments.sum() >= DENSE * count * sums["routed"] else assignments / assignments.sum()
    values = {
        "expert": torch.arange(count),
        "load": load,
        "assignments": assignments.long(),
        "weight": weight,
        "tokens": sums["tokens"].long(),
        "experts_per_token": assignments.sum() / sums["tokens"],
        "imbalance": count * load.max(),
        "idle": (load.nan_to_num() < IDLE / count).sum(),
        "dropped": 1 - sums["routed"] / sums["tokens"],
    }
    return {name: value.expand(count).numpy(force=True) for name, value in values.items()}


def _at_highest_count(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.iterations == table.groupby("layer").iterations.transform("max")]


def _group_column(table: pd.DataFrame) -> str | None:
    """The column that `by=` added, if any. The runner puts it before `layer`."""
    return None if table.columns[0] == "layer" else table.columns[0]


def excess_load(table: pd.DataFrame) -> pd.Series:
    """How far each row's load lies above the mean of all groups, weighted by the group's share of the tokens.

    Summed over a layer, it is the load that would have to move to make the groups alike. The weights keep a rare group,
    whose load is noisy, from deciding the result.
    """
    each = [table.layer, table.expert]
    share = table.tokens / table.tokens.groupby(each).transform("sum")
    return (share * (table.load - (share * table.load).groupby(each).transform("sum"))).clip(lower=0)


def _specialisation(table: pd.DataFrame, by: str) -> str:
    excess = excess_load(table)
    moved = excess.groupby(table.layer).sum()
    if moved.max() < 1e-9:
        return f"The load is the same for every {by}."
    row = table.loc[excess[table.layer == moved.idxmax()].idxmax()]
    rest = table[(table.layer == row.layer) & (table.expert == row.expert) & (table[by] != row[by])]
    others = np.average(rest.load, weights=rest.tokens)
    return (
        f"Experts specialise most by {by} in layer '{row.layer}', where {moved.max():.1%} of the load would "
        "have to move "
        f"to make the {table[by].nunique():,} groups alike. There, expert {row.expert} takes {row.load:.1%} of the "
        f"load of {by} {row[by]}, and {others:z.1%} of the load of the other groups."
    )


def _maps(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A table [layer, expert] of the load in percent for each of the largest groups, by its title."""
    table = _at_highest_count(table)
    groups = {"": table}
    if by := _group_column(table):
        largest = table.groupby(by).tokens.max().nlargest(MOST_MAPS).sort_index()
        groups = {f"{by} {name} ({tokens:,} tokens)": table[table[by] == name] for name, tokens in largest.items()}
    return {
        title: 100 * rows.pivot(index="layer", columns="expert", values="load").reindex(table.layer.unique())
        for title, rows in groups.items()
    }
