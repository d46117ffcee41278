"""Links against the true parents, where the data has them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.parse.truth import is_map, links_of_pixels, true_parents
from routelens.analyses.runner import analyze
from routelens.analyses.sums import Sums, SumsByLayer
from routelens.analyses.words import counted
from routelens.capture.adapter import LINKS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.drawing import PAGE_WIDTH, AnyFigure, by_iterations, layer_legend, line_style
from routelens.iterations import Counts
from routelens.routing.parent_scores import brier, confidence, parent_accuracy

BINS = 10
RELIABILITY = "recovery_reliability"
FEWEST_DRAWN = 10  # inputs in a bin of the diagram; with fewer, its accuracy is mostly noise


@register_analysis("recovery")
class Recovery(Analysis):
    """Do the links find the true parents, and is their confidence justified?

    This needs data whose true parse is known. If the links (coupling coefficients) are well-calibrated probabilities,
    they lie on the diagonal of the plot of accuracy against confidence. Below the diagonal they are overconfident.
    """

    title = "Recovery of the true parse"
    needs = frozenset([LINKS])
    columns = {
        "parent_accuracy": "of the inputs that have a true parent, the share whose strongest link goes to it",
        "confidence": "mean strongest link of those inputs, with each input's links scaled to sum to 1",
        "brier": "Brier score: their mean squared distance from the true links, from 0 (best) to 2",
        "ari": "adjusted Rand index: 1 if the inputs are grouped as they truly are, and 0 by chance",
        "orphan_link": "mean strongest link of the inputs that have no true parent, not scaled",
    }
    headline = ("parent_accuracy", "confidence", "brier", "ari")
    sweeps = True

    def __init__(self) -> None:
        self.layers = SumsByLayer()

    def update(self, batch: CapturedBatch) -> None:
        for name, parents in true_parents(batch).items():
            layer = batch.trace[name]
            by_pixel = is_map(parents, layer)
            links = links_of_pixels(layer, *parents.shape[1:]) if by_pixel else layer.links[-1].flatten(1, -2)
            links, parents = links.cpu().double(), parents.flatten(1).cpu()
            owned = parents >= 0
            rows, truth = links[owned], parents[owned]
            each = {"parent_accuracy": parent_accuracy(rows, truth), "brier": brier(rows, truth)}
            if layer.kind == "slots":  # any slot may take any object, so only the grouping can be right or wrong
                each = {key: values * math.nan for key, values in each.items()}
            each |= {"confidence": (strongest := confidence(rows)), "inputs": torch.ones_like(strongest)}
            # The margin keeps a uniform link of 1/10 from falling on either side of an edge by rounding.
            bins = (strongest * BINS + 1e-4).long().clamp_max(BINS - 1)
            ari = adjusted_rand_index(links.argmax(-1), parents)
            orphans = links[~owned & (not by_pixel)].amax(-1)  # An empty pixel is no input.
            self.layers[name].add(
                **{key: values.new_zeros(BINS).index_add(0, bins, values) for key, values in each.items()},
                ari=ari.nansum(),
                grouped=ari.isfinite().sum(),
                orphan_link=orphans.sum(),
                orphans=len(orphans),
            )

    def merge(self, other: Self) -> None:
        self.layers.merge(other.layers)

    def table(self) -> pd.DataFrame:
        def row(sums: Sums) -> dict[str, float]:
            counts = {"ari": "grouped", "orphan_link": "orphans"}
            return {key: float(sums[key].sum() / sums[counts.get(key, "inputs")].sum()) for key in self.columns}

        return pd.DataFrame(
            {"layer": name, **row(sums), "inputs": int(sums["inputs"].sum())} for name, sums in self.layers.items()
        )

    def details(self) -> dict[str, pd.DataFrame]:
        tables = [
            pd.DataFrame(
                {"layer": name, "bin": range(BINS), "inputs": sums["inputs"].long().numpy()}
                | {key: (sums[key] / sums["inputs"]).numpy() for key in ("confidence", "parent_accuracy")}
            )
            for name, sums in self.layers.items()
        ]
        return {RELIABILITY: pd.concat(tables)}

    def summary(self, table: pd.DataFrame) -> str:
        sentences = []
        for layer, rows in table.groupby("layer", sort=False):
            last = rows.iloc[-1]
            if pd.notna(last.parent_accuracy):
                found = (
                    f"{last.parent_accuracy:.1%} of the inputs that have a true parent send their strongest link to "
                    f"it. That strongest link is {last.confidence:.1%} of an input's total on average, which is its "
                    "confidence"
                )
            elif pd.notna(last.ari):
                found = (
                    f"the grouping of the inputs has an adjusted Rand index of {last.ari:.3f} (1 is the true "
                    "grouping, and 0 is chance)"
                )
            else:
                found = "there is no true grouping to compare with"
            when = "" if self.layer_kind == "experts" else f" with {counted(last.iterations, 'iteration')}"
            sentences.append(f"In layer '{layer}'{when}, {found}.")
        return " ".join(sentences)

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        return PAGE_WIDTH, 2.3

    def drawn_table(self, table: pd.DataFrame, details: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        return table.merge(details[RELIABILITY], on=list(self.keys), suffixes=("", "_of_bin"))

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        *panels, diagram = figure.subplots(1, 4)
        labels = {"parent_accuracy": "parent accuracy\n(dotted: confidence)", "brier": "Brier score"}
        rows = table.drop_duplicates(list(self.keys))
        for axes, (column, label) in zip(panels, (labels | {"ari": "adjusted Rand index"}).items(), strict=True):
            by_iterations(axes, rows, column)
            axes.update_datalim([(rows.iterations.min(), 0), (rows.iterations.min(), 1)])
            axes.set_ylabel(label)
        diagram.plot([0, 1], [0, 1], color="0.7", lw=0.8)
        for index, (_, layer) in enumerate(table.groupby("layer", sort=False)):
            counts = layer.drop_duplicates("iterations")
            look = line_style(index) | {"linestyle": ":", "markerfacecolor": "none"}
            panels[0].plot(counts.iterations, counts.confidence, **look)
            bins = layer[layer.iterations == layer.iterations.max()]
            bins = bins[bins.inputs_of_bin >= FEWEST_DRAWN]
            diagram.plot(bins.confidence_of_bin, bins.parent_accuracy_of_bin, **line_style(index))
        diagram.set(xlabel="confidence", ylabel=f"parent accuracy\nat iteration {table.iterations.max()}")
        layer_legend(figure, panels[0])


def adjusted_rand_index(found: Tensor, parents: Tensor) -> Tensor:
    """Hubert and Arabie's index for each example [batch, inputs], over the inputs that have a parent.

    It is NaN where those all have the same parent, or all different ones: a guess would then score 1.
    """
    true = one_hot(parents.unique(return_inverse=True)[1]) * (parents >= 0).unsqueeze(-1)
    shared = true.mT.double() @ one_hot(found).double()  # [batch, true group, found group]
    both, in_truth, in_found, every = (
        (counts * (counts - 1) / 2).reshape(len(counts), -1).sum(-1)
        for counts in (shared, shared.sum(2), shared.sum(1), shared.sum((1, 2)))
    )
    chance = in_truth * in_found / every
    index = (both - chance) / ((in_truth + in_found) / 2 - chance)
    return index.where((in_truth > 0) & (in_truth < every), math.nan)


def recovery(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """Compare the links with the true parents, on data whose parse is known.

    The arguments are those of `analyze`. `batches` must be a data set with true parents, such as `load_data("scenes")`,
    or dicts whose key `parents` gives each input's true parent, or -1 for none.

    Returns a DataFrame with a row for each layer and iteration count. `parent_accuracy` is how often the strongest link
    goes to the true parent, and `confidence` is the mean size of that strongest link. `brier` is the Brier score of the
    links, and `ari` the adjusted Rand index of the grouping.
    """
    return analyze(model, batches, "recovery", iters, by=by, **options)["recovery"].table
