"""Venkataraman et al.'s measure: how undecided is each capsule about its parent?"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.figures import draw_saved
from routelens.analyses.runner import analyze
from routelens.analyses.sums import SumsByLayer, over_examples, taking_part
from routelens.analyses.words import counted, worded
from routelens.capture.adapter import LINKS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.devices import in_float64
from routelens.drawing import (
    COLUMN_WIDTH,
    AnyFigure,
    by_iterations,
    layer_axis,
    layer_legend,
    literal,
)
from routelens.iterations import Counts
from routelens.routing.maths import entropy_of_shares, shares

LABELS = {"entropy": "normalised entropy", "information": "input-parent information"}


@register_analysis("entropy")
class Entropy(Analysis):
    """How undecided is each capsule about its parent? (Venkataraman et al.)

    Entropy measures the spread of a child's links (coupling coefficients) over its parents. Information measures how
    much the choice of parent depends on the example. Low entropy without information is fixed wiring: the same links
    for every example.
    """

    title = "Entropy"
    needs = frozenset([LINKS])
    columns = {
        "entropy": "spread of a child's links, from 0 (one parent) to 1 (uniform)",
        "information": "mutual information between the example and a child's parent, on the same scale",
        "entropy_sum": "entropy summed over layers",
    }
    headline = ("entropy", "information")

    def __init__(self) -> None:
        self.layers = SumsByLayer()

    def update(self, batch: CapturedBatch) -> None:
        for name, layer in batch.trace.items():
            p, included = shares(layer.links[-1]), taking_part(layer.links[-1])
            entropies = entropy_of_shares(p)
            if included is not None:
                p, entropies = p * included, entropies * included[..., 0]
            inputs = entropies.numel() if included is None else included.sum()
            # Positions stay apart. Pooling them would count fixed spatial wiring as a response to the input.
            sums = {"entropy": in_float64(entropies).sum(), "shares": over_examples(p, layer)}
            self.layers[name].add(**sums, inputs=inputs)

    def merge(self, other: Self) -> None:
        self.layers.merge(other.layers)

    def table(self) -> pd.DataFrame:
        rows = []
        for name, sums in self.layers.items():
            entropy = float(sums["entropy"] / sums["inputs"])
            weights = sums["shares"].sum(-1)  # how often each input was seen
            of_mean = float((entropy_of_shares(shares(sums["shares"])) * weights).sum() / weights.sum())
            rows.append((name, min(entropy, 1.0), max(of_mean - entropy, 0.0)))  # the bounds only trim rounding
        total = sum(row[1] for row in rows)
        return pd.DataFrame([(*row, total) for row in rows], columns=["layer", *self.columns])

    def summary(self, table: pd.DataFrame) -> str:
        run = table[table.iterations == table.iterations.max()] if table.layer.duplicated().any() else table
        if run.iterations.max() == 1 and run.entropy.min() > 1 - 1e-6:
            return "With one iteration the links stay uniform, at entropy 1, so no routing took place."
        over = f" on average over {len(run)} layers" if len(run) > 1 else ""
        fall, information = 1 - run.entropy.mean(), run.information.mean()
        source = (
            f"Of the drop from 1, {min(information / fall, 1):.0%} comes from links that vary between examples, and "
            "the rest from links that are the same for all."
            if fall >= 0.01
            else "The links are almost uniform."
        )
        when = "The" if self.layer_kind == "experts" else f"With {counted(run.iterations.max(), 'iteration')}, the"
        said = (
            f"{when} entropy of the links (coupling coefficients) is {run.entropy.mean():.3f}{over}, where 1 is "
            f"uniform and 0 is one parent for each child. {source}"
        )
        return worded(said, self.layer_kind)

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        is_sweep = table.layer.duplicated().any()
        return COLUMN_WIDTH, 2.1 + 0.07 * table.layer.nunique() if is_sweep else 1.4 + 0.32 * len(table)

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        if table.layer.duplicated().any():
            for axes, (column, label) in zip(figure.subplots(1, 2), LABELS.items(), strict=True):
                by_iterations(axes, table, column)
                axes.set(ylabel=worded(label, self.layer_kind), ylim=(-0.03, 1.03))
            layer_legend(figure, axes)
            return
        axes = figure.subplots()
        places = np.arange(len(table))
        for offset, hatch, (column, label) in zip((-0.2, 0.2), ("", "////"), LABELS.items(), strict=True):
            label = worded(label, self.layer_kind)
            bars = axes.barh(places + offset, table[column], 0.38, label=label, hatch=hatch, edgecolor="white", lw=0)
            axes.bar_label(bars, fmt="%.3f", padding=2, fontsize="small")
        axes.set_yticks(places, [literal(layer) for layer in table.layer])
        axes.set(xlim=(0, 1.15), xticks=np.linspace(0, 1, 6), ylabel=layer_axis(table.layer))
        axes.set_xlabel(
            f"share of the largest possible entropy\n(entropy summed over layers: {table.entropy_sum.iloc[0]:.3f})"
        )
        axes.invert_yaxis()
        figure.legend(loc="outside lower center", ncols=2, columnspacing=1)


def entropy(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """How undecided each child is about its parent, and how much its choice depends on the example.

    The arguments are those of `analyze`.

    Returns a DataFrame with a row for each layer and iteration count. `entropy` runs from 0 (one parent for each child)
    to 1 (uniform links). `information` is the part of the drop from 1 that depends on the example. `entropy_sum` is the
    entropy summed over the layers.
    """
    return analyze(model, batches, "entropy", iters, by=by, **options)["entropy"].table


def plot_entropy(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw a table from `entropy`: bars by layer for one iteration count, or lines for several.

    - `table`: the table, or several joined with `pd.concat`, which get a panel each.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    return draw_saved(Entropy(), table, caption, figure)
