"""Measures from later work: T and D scores, active and dead capsules, routing dynamics, and the steady state."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.entropy import Entropy
from routelens.analyses.figures import draw_saved
from routelens.analyses.polarization import NEAR
from routelens.analyses.runner import analyze
from routelens.analyses.sums import Sums, SumsByLayer, long_table, taking_part
from routelens.analyses.words import worded
from routelens.capture.adapter import LINKS, OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.drawing import (
    PAGE_WIDTH,
    AnyFigure,
    by_iterations,
    colour,
    layer_axis,
    layer_legend,
    literal,
)
from routelens.iterations import Counts
from routelens.routing.maths import shares

DEAD = 0.01
COLUMNS = [
    *("layer", "capsules", "t_score", "d_score", "active", "active_rate", "dead", "dead_rate"),
    *("activation_mean", "activation_sum", "dyr", "dys"),
    *("residual", "residual_max", "steady", "steady_zero", "steady_one", "steady_tied"),
]
PANELS = {
    "t_score": "T-score",
    "d_score": "D-score",
    "dyr": "dynamics (dyr)",
    "active_rate": "share active",
    "dead_rate": "share dead",
    "steady": "share steady",
}


@register_analysis("measures")
class Measures(Analysis):
    """Which capsules respond to the data, and how do the links (coupling coefficients) vary and settle?

    The T score is 0 if the links are uniform, and 1 if each child picks one parent. The D score is the largest standard
    deviation of any one output's activation over the examples. Routing dynamics (dyr) is how much the links differ
    between examples. A link is steady if the last iteration hardly changed it.
    """

    title = "Capsules and links"
    needs = frozenset([LINKS, OUTPUTS])
    columns = {
        "capsules": "number of output capsules: types times positions",
        "t_score": "1 − entropy",
        "d_score": "largest standard deviation of a capsule's activation over the examples",
        "active": "capsules with an activation of 0.1 or more, on an average example",
        "dead": "capsules whose activation has mean and standard deviation of at most 0.01",
        "dyr": "routing dynamics: 0 if all examples have the same links, 1 if each picks one parent and all "
        "parents are "
        "picked equally often",
        "residual": "mean change of a link in the last iteration",
        "steady": "share of links that changed by at most 0.001",
    }
    headline = ("t_score", "dyr", "dead_rate")

    def __init__(self, active: float = 0.1, dead: float = DEAD, steady: float = 1e-3, per_link: bool = False) -> None:
        """The options are described under `measures`."""
        self.active, self.dead, self.steady, self.per_link = active, dead, steady, per_link
        self.layers, self.entropy = SumsByLayer(), Entropy()
        self.largest_residual: dict[str, float] = {}

    def update(self, batch: CapturedBatch) -> None:
        self.entropy.update(batch)
        for name, layer in batch.trace.items():
            sums = self.layers[name]
            sums.add_moments("links", shares(layer.links[-1]), layer)
            if layer.activations is not None:
                sums.add_moments("activations", layer.activations)
                sums.add_moments("active", layer.activations >= self.active)
            if layer.iterations > 1:
                residual = steady_state_residual(torch.stack(layer.links[-2:]))[0].abs_()
                sums.add_moments("residuals", residual, layer)
                self.largest_residual[name] = max(self.largest_residual.get(name, 0.0), float(residual.max()))
                steady, before, counted = residual <= self.steady, shares(layer.links[-2]), taking_part(layer.links[-1])
                steady = steady if counted is None else steady & counted
                cases = (steady, steady & (before < NEAR), steady & (before >= 1 - NEAR))
                sums.add(steady=torch.stack([case.count_nonzero() for case in cases]))

    def merge(self, other: Self) -> None:
        self.layers.merge(other.layers)
        self.entropy.merge(other.entropy)
        for name, largest in other.largest_residual.items():
            self.largest_residual[name] = max(self.largest_residual.get(name, 0.0), largest)

    def table(self) -> pd.DataFrame:
        rows = []
        for (name, sums), entropy in zip(self.layers.items(), self.entropy.table().entropy, strict=True):
            spread, parents = sums.std("links").mean(-2), sums["links"].shape[-1]
            row: dict[str, Any] = {"layer": name, "capsules": spread.numel()}
            if "activations" in sums:
                row |= self._activity(sums)
                spread = spread[~is_dead(sums, self.dead)]
            if parents > 1:
                # The rate is 1 when each image gives a child one parent, and all parents are chosen equally often.
                rate = float(spread.mean()) / math.sqrt((1 - 1 / parents) / parents)
                row |= {"t_score": 1 - entropy, "dyr": rate, "dys": parents * rate}
            if "residuals" in sums:
                links = float(sums["residuals count"].sum()) * parents
                steady, at_zero, at_one = (sums["steady"] / links).tolist()
                row |= {"residual": float(sums["residuals"].sum()) / links, "residual_max": self.largest_residual[name]}
                row |= {"steady": steady, "steady_zero": at_zero, "steady_one": at_one}
                row["steady_tied"] = float(sums["steady"][0] - sums["steady"][1:].sum()) / links
            rows.append(row)
        return pd.DataFrame(rows, columns=COLUMNS)

    def _activity(self, sums: Sums) -> dict[str, float]:
        """How active the capsules are. Each type at each position counts as one capsule."""
        active, mean, dead = sums.mean("active"), sums.mean("activations"), is_dead(sums, self.dead)
        return {
            "d_score": float(sums.std("activations").max()),
            "active": float(active.sum()),
            "active_rate": float(active.mean()),
            "dead": int(dead.sum()),
            "dead_rate": float(dead.double().mean()),
            "activation_mean": float(mean.mean()),
            "activation_sum": float(mean.sum()),
        }

    def details(self) -> dict[str, pd.DataFrame]:
        capsules, links = [], []
        for name, sums in self.layers.items():
            if "activations" in sums:
                values = {"mean": sums.mean("activations"), "std": sums.std("activations")}
                values |= {"active_rate": sums.mean("active"), "dead": is_dead(sums, self.dead)}
                capsules.append(long_table(name, ["position", "output"], values))
            if self.per_link:
                values = {"mean": sums.mean("links"), "std": sums.std("links")}
                values["residual"] = sums.mean("residuals") if "residuals" in sums else values["mean"] * math.nan
                links.append(long_table(name, ["position", "input", "output"], values))
        tables = {"measures_capsules": capsules, "measures_links": links}
        return {name: pd.concat(parts) for name, parts in tables.items() if parts}

    def summary(self, table: pd.DataFrame) -> str:
        run = table.drop_duplicates("layer", keep="last")
        parts = []
        if run.dead.notna().any():
            known = run[run.dead.notna()]
            worst = known.loc[known.dead_rate.idxmax()]
            where = f", with the largest share in layer '{worst.layer}'" if worst.dead and len(known) > 1 else ""
            parts.append(
                f"Of {known.capsules.sum():,} routed capsules, {known.active.sum():,.1f} are active "
                f"on an average example, and {known.dead.sum():,.0f} are dead (near 0 on almost every example){where}."
            )
        if run.dyr.notna().any():
            over = f" on average over {run.dyr.count()} layers" if run.dyr.count() > 1 else ""
            said = (
                f"The links vary between examples by {run.dyr.mean():.3f}{over} (dyr: 0 if all examples have the same "
                "links, 1 if each picks its own parent)."
            )
            parts.append(worded(said, self.layer_kind))
        if run.steady.notna().any():
            least = run.loc[run.steady.idxmin()]
            parts.append(
                f"In the last iteration, {least.steady:.1%} of the links of layer '{least.layer}' have stopped changing"
                + (", which is the lowest share of any layer." if run.steady.count() > 1 else ".")
            )
        return " ".join(parts) or "The layers give no activations and have one iteration, so only the T-score applies."

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        is_sweep = table.layer.duplicated().any()
        return PAGE_WIDTH, 3.4 + 0.05 * table.layer.nunique() if is_sweep else 0.9 + 0.25 * len(table)

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        if table.layer.duplicated().any():
            for axes, (column, label) in zip(figure.subplots(2, 3, sharex=True).flat, PANELS.items(), strict=True):
                by_iterations(axes, table, column)
                top = _top(table[column])
                axes.set(ylabel=label, ylim=(-0.03 * top, 1.03 * top))
            layer_legend(figure, axes)
        else:
            panels = {
                x: y for x, y in PANELS.items() if self.layer_kind == "capsules" or table[x].notna().any()
            } or PANELS
            grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
            for axes, (column, label) in zip(grid, panels.items(), strict=True):
                _bars(axes, table[column])
                axes.set_xlabel(label)
            grid[0].set_yticks(range(len(table)), [literal(layer) for layer in table.layer])
            grid[0].set(ylabel=layer_axis(table.layer), ylim=(len(table) - 0.4, -0.6))


def measures(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Count active and dead capsules, and measure how much the links vary and whether they settle.

    - `model`, `batches`, `iters`, `by`: as for `analyze`.
    - `active=0.1`: the activation from which a capsule counts as active.
    - `dead=0.01`: a capsule is dead if the mean and standard deviation of its activation are both at most this.
    - `steady=0.001`: a link is steady if the last iteration changed it by at most this.

    Returns a DataFrame with a row for each layer and iteration count. Its main columns are `t_score` (1 minus the
    entropy), `d_score` (the largest standard deviation of a capsule's activation), `active`, `dead`, `dyr` (how much
    the links vary between examples) and `steady` (the share of steady links).
    """
    return analyze(model, batches, "measures", iters, by=by, **options)["measures"].table


def plot_measures(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw a table from `measures`: bars by layer for one iteration count, or lines for several.

    - `table`: the table, or several joined with `pd.concat`, which get a panel each.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    return draw_saved(Measures(), table, caption, figure)


def steady_state_residual(couplings: Tensor) -> Tensor:
    """How far each link is from the steady state of Paik et al., which is where this is 0.

    For dynamic routing with agreements A, the residual is `c_ij (exp(A_ij) / Σ_k c_ik exp(A_ik) − 1)`. That equals the
    change of `c_ij` in the next iteration, so it needs no votes and applies to any router.

    - `couplings`: the links of successive iterations, `[iterations, ..., inputs, outputs]`.

    Returns a tensor of the same shape, with one iteration fewer.
    """
    return shares(couplings).diff(dim=0)


def is_dead(sums: Sums, threshold: float = DEAD) -> Tensor:
    """For each capsule, whether the mean and the spread of its activation are both within `threshold`."""
    return (sums.mean("activations") <= threshold) & (sums.std("activations") <= threshold)


def _top(values: pd.Series) -> float:
    """The top of an axis for these values: 1, unless a router's activations exceed it."""
    return max(1.0, values.fillna(0).max())


def _bars(axes: Axes, values: pd.Series) -> None:
    bars = axes.barh(np.arange(len(values)), values.fillna(0), 0.6, color=colour(0))
    axes.bar_label(
        bars, ["none" if pd.isna(value) else f"{value:.3f}" for value in values], padding=2, fontsize="small"
    )
    axes.set(xlim=(0, 1.5 * _top(values)), xticks=np.array([0, 0.5, 1]) * np.ceil(_top(values)))
