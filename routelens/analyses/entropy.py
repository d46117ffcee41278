"""Venkataraman et al.'s measure: how undecided is each capsule about its parent?"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.figures import draw_saved
from routelens.analyses.runner import analyze
from routelens.analyses.sums import SumsByLayer, over_examples, taking_part
from routelens.analyses.words import worded
from routelens.capture.adapter import LINKS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.devices import in_float64
from routelens.drawing import (
    COLUMN_WIDTH,
    AnyFigure,
    by_iterations,
    layer_legend,
    literal,
)
from routelens.iterations import Counts
from routelens.routing.maths import entropy_of_shares, shares

LABELS = {"entropy": "normalised entropy", "information": "input-parent information"}


@register_analysis("entropy")
class Entropy(Analysis):
    """Routing entropy by layer, beside input-parent information.

    Entropy is how undecided each child is about its parent. Low entropy with no information is fixed wiring.
    """

    title = "Entropy"
    needs = frozenset([LINKS])
    columns = {
        "entropy": "of a child's links, from 0 (one parent) to 1 (uniform)",
        "information": "mutual information of image and parent, on the same scale",
        "entropy_sum": "entropy summed over layers",
    }
    headline = ("entropy", "information")

    def __init__(self) -> None:
        self.layers = SumsByLayer()

    def update(self, batch: CapturedBatch) -> None:
        for name, layer in batch.trace.items():
            p, counted = shares(layer.links[-1]), taking_part(layer.links[-1])
            entropies = entropy_of_shares(p)
            if counted is not None:
                p, entropies = p * counted, entropies * counted[..., 0]
            inputs = entropies.numel() if counted is None else counted.sum()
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
            return "With one iteration the links stay uniform, at entropy 1: no routing took place."
        over = f" on average over {len(run)} layers" if len(run) > 1 else ""
        fall, information = 1 - run.entropy.mean(), run.information.mean()
        source = (
            f"{min(information / fall, 1):.0%} of the fall from 1 comes from links that vary between images"
            if fall >= 0.01
            else "the links are all but uniform"
        )
        when = "The" if self.layer_kind == "experts" else f"At iteration {run.iterations.max()} the"
        said = f"{when} entropy is {run.entropy.mean():.3f}{over} (1 is uniform, 0 is one parent each), and {source}."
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
        axes.set(xlim=(0, 1.15), xticks=np.linspace(0, 1, 6), ylabel="layer")
        axes.set_xlabel(f"nats / ln J\n(entropy summed: {table.entropy_sum.iloc[0]:.3f})")
        axes.invert_yaxis()
        figure.legend(loc="outside lower center", ncols=2, columnspacing=1)


def entropy(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Normalised entropy and input-parent information, one row for each layer and iteration count.

    The arguments are those of `analyze`.
    """
    return analyze(model, batches, "entropy", iters, by=by, **options)["entropy"].table


def plot_entropy(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Lines for a sweep, or bars by layer for one count. Stacked tables get a panel each."""
    return draw_saved(Entropy(), table, caption, figure)
