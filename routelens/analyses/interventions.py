"""Does routing matter here? Replace the links of a trained model, and see what its answers do."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from copy import copy
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import pandas as pd

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.figures import draw_saved
from routelens.analyses.links.reference import Reference, learn_reference
from routelens.analyses.links.replacing import LinkReplacer
from routelens.analyses.runner import analyze
from routelens.capture.adapter import LINKS, OUTPUTS, RERUNS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.capture.scores import NO_ANSWER
from routelens.drawing import (
    COLUMN_WIDTH,
    AnyFigure,
    layer_legend,
    line_style,
    literal,
)
from routelens.errors import InputError, unknown

KINDS = ("uniform", "matched", "random", "frozen", "shuffled", "hardened")
NEED_REFERENCE = ("matched", "frozen", "shuffled")
Z = NormalDist().inv_cdf(0.975)


@register_analysis("intervene")
class Interventions(Analysis):
    """Does routing matter? Replace the links, and measure what changes.

    The trained model is run with other links, and not retrained. Identity: its own, as a control. Uniform:
    1 / parents. Matched: uniform, scaled to give the layer its usual mean activation. Random: uniform times a draw from
    0.8 to 1.2. Frozen: the mean links of other images. Shuffled: the links of one other image. Hardened: each child's
    strongest parent alone, in the last sum.
    """

    title = "Does routing matter?"
    file_name = "interventions"
    needs = frozenset([LINKS, OUTPUTS, RERUNS])
    keys = ("layer", "intervention")
    columns = {
        "accuracy": "with the links replaced",
        "change": "in accuracy, on the same images",
        "change_low": "lower end of its paired 95% interval",
        "change_high": "upper end",
        "flipped": "share of predictions that change",
        "score_change": "an image's largest change in a class score, on average",
    }
    headline = ("flipped", "change")
    one_count = True

    def __init__(
        self,
        reference: Any = None,
        kinds: str | Iterable[str] | None = None,
        layers: str | Iterable[str] | None = None,
        seed: int = 0,
    ) -> None:
        """`reference` is batches of other images than those scored. Without it, the kinds that need it are left out."""
        self.kinds = _checked_kinds(_listed(kinds), reference is not None)
        self.reference, self.layers, self.seed = reference, _listed(layers), seed
        self.rows: list[pd.DataFrame] = []

    @classmethod
    def wants_reference(cls, options: Mapping[str, Any]) -> bool:
        return bool(set(_listed(options.get("kinds")) or KINDS) & set(NEED_REFERENCE))

    def start(self, model: Adapter, iterations: int | None) -> None:
        live, learned = model.live(), Reference()
        if set(self.kinds) & set(NEED_REFERENCE) and not model.no_links:
            learned = learn_reference(live, self.reference, iterations, self.seed, "matched" in self.kinds)
        self.replacer, self.reference = LinkReplacer(live, learned, self.kinds, self.layers, self.seed), None

    def blank(self) -> Self:
        twin = copy(self)  # the reference may be a stream, which cannot be copied
        twin.rows = []
        return twin

    def update(self, batch: CapturedBatch) -> None:
        rows = self.replacer.compared(batch.whole)
        self.rows.append(rows[rows.image.isin(batch.examples)])

    def merge(self, other: Self) -> None:
        self.rows += other.rows

    def by_image(self) -> pd.DataFrame:
        table = pd.concat(self.rows).query("intervention in @self.replacer.kinds or intervention == 'identity'")
        return pd.concat(run for _, run in table.groupby(list(self.keys), sort=False)).reset_index(drop=True)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "layer": layer,
                "intervention": kind,
                "images": len(run),
                **_accuracies(run),
                "flipped": (run.after != run.before).mean(),
                "not_finite": (run.after == NO_ANSWER).mean(),
                **run[["score_change", "activation_change", "scale"]].mean(),
            }
            for (layer, kind), run in self.by_image().groupby(list(self.keys), sort=False)
        )

    def details(self) -> dict[str, pd.DataFrame]:
        return {"interventions_flipped": self.by_image().query("after != before")}

    def summary(self, table: pd.DataFrame) -> str:
        """Reads the rows of the whole model, which come first, and names the layer that matters most."""
        rows = table[table.layer == table.layer.iloc[0]].set_index("intervention")
        control, rows = rows.loc["identity"], rows.drop("identity")
        if rows.empty:
            return "Only the control could be run."
        kind = "uniform" if "uniform" in rows.index else rows.index[0]
        parts = [f"Without retraining, {kind} links {_effect(rows.loc[kind])}."]
        by_layer = table[(table.layer != table.layer.iloc[0]) & (table.intervention == kind)]
        if by_layer.score_change.max() > 0:
            most = by_layer.sort_values(["flipped", "score_change"]).iloc[-1]
            parts.append(
                f"Alone, layer {most.layer} flips the most: {most.flipped:.1%}."
                if most.flipped
                else f"No layer alone flips any, and layer {most.layer} moves the scores most."
            )
        if kind == "uniform" and rows.change.notna().all():
            parts.append(_reading(rows))
        if broken := table.intervention[table.not_finite > 0].unique().tolist():
            parts.append(f"Some scores are not finite under {', '.join(broken)} links, and count as wrong.")
        if control.flipped > 0:
            parts.append(f"Beware: {control.flipped:.1%} of predictions flip with no change to the links at all.")
        return " ".join(parts)

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        layers = table.layer.nunique()
        return COLUMN_WIDTH, 1.1 + table.intervention.nunique() * (0.2 + 0.06 * layers) + 0.06 * layers

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        layers = table.layer.nunique()
        kinds = [kind for kind in ("identity", *KINDS) if kind in set(table.intervention)]
        left, right = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        labelled = table.change.notna().any()
        for index, (layer, rows) in enumerate(table.groupby("layer", sort=False)):
            places = rows.intervention.map(kinds.index) + 0.8 * ((index + 0.5) / layers - 0.5)
            style = line_style(index) | {"linestyle": "none"}
            style |= {"markerfacecolor": "white"} if index >= 8 else {}  # the colours have run out
            left.hlines(places, 100 * rows.change_low, 100 * rows.change_high, color=style["color"], linewidth=0.8)
            left.plot(100 * rows.change if labelled else rows.score_change, places, **style)
            right.plot(100 * rows.flipped, places, label=literal(layer), **style)
        for axes in (left, right):
            axes.axvline(0, color="0.6", linewidth=0.6, zorder=0)
            for place in range(0, len(kinds), 2):
                axes.axhspan(place - 0.5, place + 0.5, color="0.95", linewidth=0, zorder=-1)
        left.set_yticks(np.arange(len(kinds)), ["uniform,\nmatched" if kind == "matched" else kind for kind in kinds])
        left.set(ylabel="links", ylim=(len(kinds) - 0.5, -0.5))
        left.set_xlabel(
            "change in accuracy\n(points, 95% interval)" if labelled else "largest change\nin a class score"
        )
        top = max(1.0, 100 * table.flipped.max())
        right.set(xlabel="predictions\nflipped (%)", xlim=(-0.08 * top, 1.1 * top))
        layer_legend(figure, right)


def intervene(model: Model, batches: Any, reference: Any = None, **options: Any) -> pd.DataFrame:
    """One row for each layer and intervention, after those of the whole model.

    `reference` is batches of other images. `kinds=` and `layers=` choose what is replaced, and by what.
    The other arguments are those of `analyze`.
    """
    return analyze(model, batches, "intervene", reference=reference, **options)["intervene"].table


def intervene_by_image(model: Model, batches: Any, reference: Any = None, **options: Any) -> pd.DataFrame:
    """Each image's class before and after each intervention (-1: its scores were not finite)."""
    parts = analyze(model, batches, "intervene", reference=reference, **options)["intervene"].parts.values()
    return pd.concat([part.by_image() for part in parts if isinstance(part, Interventions)], ignore_index=True)


def plot_interventions(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """A point for each layer and intervention, with the change's 95% interval. Stacked tables get a panel each."""
    return draw_saved(Interventions(), table, caption, figure)


def paired_interval(corrected: int, spoiled: int, images: int) -> tuple[float, float]:
    """A 95% interval for (corrected − spoiled) / images: Wald's, after adding one image of each kind.

    Few predictions flip, often none, and there a bootstrap or the plain Wald interval would have no width.
    """
    total = images + 2
    gain, loss = (corrected + 1) / total, (spoiled + 1) / total
    half_width = Z * math.sqrt((gain + loss - (gain - loss) ** 2) / total)
    return max(gain - loss - half_width, -1.0), min(gain - loss + half_width, 1.0)


def _listed(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or []))


def _checked_kinds(kinds: list[str], has_reference: bool) -> list[str]:
    for kind in kinds:
        if kind not in KINDS:
            raise unknown("intervention", kind, KINDS)
        if kind in NEED_REFERENCE and not has_reference:
            raise InputError(f"the {kind} intervention needs reference=, batches of other images than those scored")
    return kinds or [kind for kind in KINDS if has_reference or kind not in NEED_REFERENCE]


def _accuracies(run: pd.DataFrame) -> dict[str, float]:
    names = ("accuracy_before", "accuracy", "change", "change_low", "change_high", "corrected", "spoiled")
    if run.label.isna().any():
        return dict.fromkeys(names, np.nan)
    was, now = run.before == run.label, run.after == run.label
    corrected, spoiled = int((now & ~was).sum()), int((was & ~now).sum())
    change = ((corrected - spoiled) / len(run), *paired_interval(corrected, spoiled, len(run)))
    values = (was.mean(), now.mean(), *change, corrected / len(run), spoiled / len(run))
    return dict(zip(names, values, strict=True))


def _effect(row: pd.Series) -> str:
    if pd.isna(row.change):
        return f"flip {row.flipped:.1%} of predictions, and move the scores by {row.score_change:.2g}"
    return (
        f"change accuracy by {100 * row.change:+.1f} points (95% interval {100 * row.change_low:+.1f} to "
        f"{100 * row.change_high:+.1f}) and flip {row.flipped:.1%} of predictions"
    )


def _reading(rows: pd.DataFrame) -> str:
    hurts = (rows.change_high < 0).to_dict()
    if rows.change_low["uniform"] > 0:
        return "The model does better without its routing."
    if not hurts["uniform"]:
        return "These images do not show that accuracy needs routing."
    if hurts.get("matched") is False:
        return (
            f"Uniform links scaled to give the usual activations {_effect(rows.loc['matched'])}, "
            "so the loss may come from the scale of the sums and not from the choice of parents."
        )
    if hurts.get("frozen") is False:
        return f"Links frozen at their mean {_effect(rows.loc['frozen'])}, so fixed wiring may be all that it needs."
    if hurts.get("frozen"):
        return "Links frozen at their mean lose accuracy too, so the model relies on routing each image in its own way."
    return "The model relies on its links."
