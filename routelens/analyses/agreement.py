"""Paik et al.'s Figure 1: does routing decide anything that the model had not decided before it?"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.figures import draw_saved
from routelens.analyses.runner import analyze
from routelens.analyses.sums import Sums
from routelens.analyses.words import counted
from routelens.capture.adapter import BEFORE_ROUTING, LINKS, OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.capture.scores import NO_ANSWER, best_classes, label_names
from routelens.drawing import (
    COLUMN_WIDTH,
    AnyFigure,
    add_caption,
    canvas,
    colour,
    figure_style,
    line_style,
)
from routelens.errors import NotApplicable
from routelens.iterations import Counts
from routelens.routing.maths import best_position, length

SHARES = {
    "both": "both right",
    "initial_only": "only initial activation",
    "link_only": "only link strength",
    "neither": "neither right",
}


@register_analysis("agreement")
class Agreement(Analysis):
    """Does routing change the model's answer? (Paik et al., Figure 1)

    Two predictions are read from the last routed layer. One is the class capsule that is most active before any
    routing. The other is the class that receives the largest sum of links (coupling coefficients).
    """

    title = "Before and after routing"
    needs = frozenset([LINKS, OUTPUTS, BEFORE_ROUTING])
    keys = ("iterations",)
    columns = {
        "images": "",
        "both": "share of examples on which both predictions are right",
        "initial_only": "share on which only the capsules before routing are right",
        "link_only": "share on which only the links are right",
        "neither": "share on which both are wrong",
        "changed": "share whose predicted class is changed by routing",
        "corrected": "share changed from wrong to right",
        "spoiled": "share changed from right to wrong",
    }
    headline = ("changed", "corrected", "spoiled")

    def __init__(self, every_image: bool = False) -> None:
        """The details list the examples whose class routing changes, or with `every_image` all examples."""
        self.every_image = every_image
        self.listed: list[pd.DataFrame] = []
        self.counts = Sums()
        self.is_told_how_many = False

    def update(self, batch: CapturedBatch) -> None:
        found = _answers(batch)
        self.is_told_how_many = batch.required_labels().dtype == torch.bool
        before, linked, after = (found[name] == found["label"] for name in ("initial", "link", "routed"))
        changed = found["routed"] != found["initial"]
        cases = [before & linked, before & ~linked, ~before & linked, ~before & ~linked]
        counts = [len(batch), *map(np.sum, [*cases, changed, after & ~before, before & ~after])]
        self.counts.add(**dict(zip(self.columns, counts, strict=True)))
        rows = np.ones_like(changed) if self.every_image else changed
        self.listed.append(pd.DataFrame({name: values[rows] for name, values in found.items()}))

    def merge(self, other: Self) -> None:
        self.counts.add(**other.counts)
        self.listed += other.listed

    def table(self) -> pd.DataFrame:
        images = int(self.counts["images"])
        return pd.DataFrame([{name: float(count) / images for name, count in self.counts.items()} | {"images": images}])

    def details(self) -> dict[str, pd.DataFrame]:
        return {"agreement_changed": pd.concat(self.listed)}

    def summary(self, table: pd.DataFrame) -> str:
        last = table.iloc[-1]
        easier = (
            " These shares can be higher than the accuracies elsewhere, with or without routing: here each prediction "
            "is told how many classes the example has, while the model must decide that too."
        )
        return (
            f"Before any routing, the most active class capsule is right for {last.both + last.initial_only:.1%} of "
            "the examples. The class that receives the largest sum of links is right for "
            f"{last.both + last.link_only:.1%}. With {counted(last.iterations, 'iteration')}, routing changes the "
            f"predicted class of {last.changed:.1%}: {last.corrected:.1%} go from wrong to right, and "
            f"{last.spoiled:.1%} from right to wrong.{easier * self.is_told_how_many}"
        )

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        return COLUMN_WIDTH, 2.6 if len(table) > 1 else 1.8

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        if len(table) > 1:
            return _lines(table, "iterations", figure)
        axes = figure.subplots()
        values = table.iloc[0][list(SHARES)]
        bars = axes.barh(list(SHARES.values()), values, color=list(map(colour, range(4))))
        axes.bar_label(bars, [f"{share:.2%}" for share in values], padding=2, fontsize="small")
        axes.set(xlim=(0, 1.3), xticks=[0, 0.5, 1], xlabel="share of examples")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.invert_yaxis()


def _answers(batch: CapturedBatch) -> dict[str, np.ndarray]:
    """Each image's label, and its class before routing, by the links, and after routing."""
    labels = batch.required_labels()
    name, layer = [*batch.trace.items()][-1]
    if layer.vote_sums is None:
        raise NotApplicable(f"agreement needs a vote from each input for each class, and layer {name!r} showed none")
    # Where the outputs are not squashed, their lengths mean nothing, and the model's own answer stands in.
    routed = batch.scores if layer.activations is None else layer.activations
    outputs, scores = layer.links[-1].shape[-1], routed
    with suppress(NotApplicable):
        scores = batch.scores
    if scores.shape[-1] != outputs:
        raise NotApplicable(
            f"agreement needs a class layer, but the last routed layer, {name}, has {outputs} outputs "
            f"for {scores.shape[-1]} classes"
        )
    strengths, answer = best_position(routed), best_position(scores).argmax(-1, keepdim=True)
    if torch.allclose(strengths.gather(-1, answer), strengths.amax(-1, keepdim=True), rtol=1e-6, atol=0):
        routed = scores  # logits tell apart what their sigmoids round to a tie
    else:
        batch.model.note(
            f'"{Agreement.title}" (the analysis `agreement`) takes the most active class capsule as the answer. For '
            "some examples, this model's own scores pick another class, so its shares may differ from the accuracy."
        )
    initial = length(layer.vote_sums) if layer.first_scores is None else layer.first_scores
    found = {"initial": initial, "link": layer.links[-1].sum(-2), "routed": routed}
    known = {"image": batch.examples, "label": label_names(labels, outputs)}
    return known | {key: winners(each, labels) for key, each in found.items()}


def winners(scores: Tensor, labels: Tensor | None = None) -> np.ndarray:
    """The best class in `scores` [batch, *positions, classes], or the best few with several `labels`. A tie is -1."""
    scores = best_position(scores)
    tied = torch.isclose(scores, scores.amax(-1, keepdim=True), rtol=1e-6, atol=0)
    several = labels is not None and labels.ndim > 1
    no_answer = tied.all(-1) if several else tied.sum(-1) > 1
    return np.where(no_answer.numpy(force=True), NO_ANSWER, best_classes(scores, labels))


def agreement(
    model: Model, batches: Any = None, iters: Counts = None, *, by: str | None = None, **options: Any
) -> pd.DataFrame:
    """How often the class capsules before routing, and the links, each pick the right class (Paik et al., Figure 1).

    The arguments are those of `analyze`. The batches need labels, and the last routed layer must route to the classes.

    Returns a DataFrame with a row for each iteration count. `both`, `initial_only`, `link_only` and `neither` are the
    shares of examples that each of the two predictions gets right. `changed` is the share whose class routing changes,
    of which `corrected` become right and `spoiled` become wrong (both as shares of all examples).
    """
    return analyze(model, batches, "agreement", iters, by=by, **options)["agreement"].table


def agreement_by_image(model: Model, batches: Any = None, iters: Counts = None, **options: Any) -> pd.DataFrame:
    """The predictions behind `agreement`, for each example.

    The arguments are those of `analyze`.

    Returns a DataFrame with each example's `label`, and its class before routing (`initial`), by the links (`link`) and
    after routing (`routed`). A tie between classes is -1.
    """
    results = analyze(model, batches, "agreement", iters, every_image=True, **options)
    return results["agreement"].details["agreement_changed"]


def plot_agreement(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw a table from `agreement`: bars for one iteration count, or lines for several.

    - `table`: the table, or several joined with `pd.concat`, which get a panel each.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    return draw_saved(Agreement(), table, caption, figure)


@figure_style()
def plot_agreement_history(history: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw the four shares of `agreement` against the epoch, as in Figure 1 of Paik et al.

    - `history`: the history of a run that was trained with `record_agreement`.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    _lines(history, "epoch", figure := canvas(figure, COLUMN_WIDTH, 2.6))
    add_caption(figure, caption)
    return figure


def _lines(table: pd.DataFrame, along: str, figure: AnyFigure) -> None:
    axes = figure.subplots()
    for index, (column, label) in enumerate(SHARES.items()):
        axes.plot(table[along], table[column], label=label, markevery=-(-len(table) // 20), **line_style(index))
    # Three of the shares end near 1%, where a linear axis would lay them on top of each other.
    axes.set_yscale("symlog", linthresh=0.001, linscale=0.4)
    axes.set_yticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.1%", "1%", "10%", "100%"])
    axes.set(xlabel=along, ylabel="share of examples", ylim=(-0.0002, 1.4))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=along == "iterations", steps=[1, 2, 5, 10]))
    figure.legend(loc="outside lower center", ncols=2)
