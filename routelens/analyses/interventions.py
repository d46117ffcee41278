"""Does routing matter here? Replace the links of a trained model, and see what its answers do."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from numbers import Integral
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from routelens.analyses.analysis import Analysis, register_analysis
from routelens.analyses.figures import draw_saved
from routelens.analyses.links import figure as drawing, gates, no_classes
from routelens.analyses.links.reference import Reference, learn_reference
from routelens.analyses.links.replacing import KINDS, NEED_REFERENCE, REMOVED, LinkReplacer, needs_reference
from routelens.analyses.runner import analyze
from routelens.analyses.words import worded
from routelens.capture.adapter import LINKS, OUTPUTS, RERUNS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model
from routelens.capture.scores import NO_ANSWER
from routelens.data.batch import Batch
from routelens.drawing import AnyFigure
from routelens.errors import InputError, NotApplicable, unknown

Z = NormalDist().inv_cdf(0.975)


@register_analysis("intervene")
class Interventions(Analysis):
    """Does routing matter? Replace the links, and measure what changes.

    The trained model is run with other links (coupling coefficients), and is not retrained. "identity" puts its own
    links back, as a control. "uniform" gives every parent the same link. "matched" scales uniform links so that the
    layer keeps its usual mean activation. "random" multiplies each uniform link by a draw from 0.8 to 1.2. "frozen"
    uses the mean links of other examples. "shuffled" uses the links of one other example. "hardened" keeps only each
    child's strongest parent in the last iteration.

    A sparse gate's choice of experts is overruled, and the model is not retrained. "identity" puts its own choice back,
    as a control. "uniform" gives the chosen experts equal weights. "random" gives the same weights to random experts.
    "shuffled" uses the experts and weights of another token. "hardened" keeps only the strongest expert. "removed",
    which runs only on request, leaves one expert out.
    """

    title = "Does routing matter?"
    file_name = "interventions"
    needs = frozenset([LINKS, OUTPUTS, RERUNS])
    keys = ("layer", "intervention")
    columns = {
        "accuracy": "accuracy with the links replaced",
        "change": "change in accuracy, on the same examples",
        "change_low": "lower end of the change's 95% interval",
        "change_high": "upper end of that interval",
        "flipped": "share of predictions that change",
        "score_change": "an example's largest change in a class score, on average",
        "loss": "loss with the links replaced, in nats per token",
        "loss_change": "change in the loss, on the same tokens",
        "loss_change_low": "lower end of the change's 95% interval",
        "loss_change_high": "upper end of that interval",
        "kl": "KL divergence of the new predictions from the model's own, in nats per token",
        "output_change": "length of the change in the output, divided by that of the output",
    }
    headline = ("loss_change", "kl", "flipped", "change", "output_change")
    one_count = True

    def __init__(
        self,
        reference: Any = None,
        kinds: str | Iterable[str] | None = None,
        layers: str | Iterable[str] | None = None,
        seed: int = 0,
        experts: int | Iterable[int] | None = None,
    ) -> None:
        """The options are described under `intervene`."""
        self.experts = _listed(experts)
        self.kinds = _checked_kinds(_listed([*_listed(kinds), *[REMOVED] * bool(self.experts)]), reference is not None)
        self.reference, self.layers, self.seed = reference, _listed(layers), seed
        self.replacer: Any = None
        self.rows: list[pd.DataFrame] = []

    @classmethod
    def wants_reference(cls, options: Mapping[str, Any]) -> bool:
        usual = () if _listed(options.get("experts")) else KINDS
        return bool(set(_listed(options.get("kinds")) or usual) & set(NEED_REFERENCE))

    def start(self, model: Adapter, iterations: int | None) -> None:
        live, learned, kinds = model.live(), Reference(), self.kinds or KINDS
        if self.reference is not None and set(kinds) & set(NEED_REFERENCE) and not model.no_links:
            learned = learn_reference(live, self.reference, iterations, self.seed, "matched" in kinds)
        self.replacer = LinkReplacer(live, learned, self.kinds, self.layers, self.experts, self.seed)
        self.reference = None

    @property
    def on_sparse_gates(self) -> bool:
        return self.replacer is not None and all(self.replacer.sparse.values())

    @property
    def about(self) -> str:
        """The paragraph of the class's docstring that fits the model, for the report."""
        _, capsules, sparse_gates = inspect.cleandoc(Interventions.__doc__ or "").split("\n\n")
        return sparse_gates if self.on_sparse_gates else worded(capsules, self.layer_kind)

    def blank(self) -> Self:
        twin = copy(self)  # the reference may be a stream, which cannot be copied
        twin.rows = []
        return twin

    def update(self, batch: CapturedBatch) -> None:
        if batch.part_of and batch.data.shapes != _first_example(*batch.part_of).shapes:
            raise NotApplicable("an intervention changes whole examples, so by= cannot name a key of each token")
        rows = self.replacer.compared(batch.whole)
        self.rows.append(rows[rows["image" if "image" in rows else "example"].isin(batch.examples)])

    def merge(self, other: Self) -> None:
        self.rows += other.rows

    def by_image(self) -> pd.DataFrame:
        table = pd.concat(self.rows).query("intervention not in @self.replacer.given_up")
        return pd.concat(run for _, run in table.groupby(list(self.keys), sort=False)).reset_index(drop=True)

    def table(self) -> pd.DataFrame:
        examples = self.by_image()
        totals = _class_totals if "image" in examples else no_classes.totals
        table = pd.DataFrame(
            {"layer": layer, "intervention": kind, **run.filter(["expert"]).iloc[0], **totals(run)}
            for (layer, kind), run in examples.groupby(list(self.keys), sort=False)
        )
        return table.astype({"expert": "Int64"}) if "expert" in table else table

    def details(self) -> dict[str, pd.DataFrame]:
        examples = self.by_image()
        return {"interventions_flipped": examples.query("after != before")} if "image" in examples else {}

    def summary(self, table: pd.DataFrame) -> str:
        """Describe the rows of the whole model, which come first, and name the layer that matters most."""
        outcome, removed = no_classes.outcome_of(table), table.intervention.str.startswith(REMOVED)
        rows = table[(table.layer == table.layer.iloc[0]) & ~removed].set_index("intervention")
        control, rows = rows.loc["identity"], rows.drop("identity")
        by_layer = table[(table.layer != table.layer.iloc[0]) & ~removed]
        meanings = gates.MEANINGS if self.on_sparse_gates else {}
        parts = []
        if len(rows) and outcome:
            parts.append(no_classes.in_words(rows, outcome, meanings))
            if len(harmed := no_classes.harmed(by_layer, outcome)):
                parts.append(f"Changed one at a time, layer '{harmed.layer.iloc[-1]}' matters most.")
            elif len(by_layer):
                parts.append("Changed one at a time, no layer is shown to matter.")
        elif len(rows):
            parts += _in_words(rows, by_layer, meanings)
        if removed.any():
            parts.append(_most_missed(table[removed], outcome))
        if broken := table.intervention[table.not_finite > 0].unique().tolist():
            counted = "" if outcome else ", and count as wrong"
            parts.append(f"Some scores are not finite under {', '.join(broken)} links{counted}.")
        if control.get("flipped", 0) > 0:
            parts.append(
                f"Beware: {control.flipped:.1%} of predictions flip even when the model's own links are put back."
            )
        return " ".join(parts) or "Only the control, which puts the model's own links back, could be run."

    def figure_size(self, table: pd.DataFrame) -> tuple[float, float]:
        return drawing.size(table)

    def plot(self, table: pd.DataFrame, figure: AnyFigure) -> None:
        drawing.draw(table, figure, KINDS)


def intervene(model: Model, batches: Any, reference: Any = None, **options: Any) -> pd.DataFrame:
    """Test whether a trained model needs its routing: replace its links, and measure what changes.

    - `model`, `batches`: as for `analyze`.
    - `reference`: batches of other examples, such as training data. The kinds `"matched"`, `"frozen"` and, for
      capsules, `"shuffled"` need them, and are left out without them.
    - `kinds=`: any of `"uniform"`, `"matched"`, `"random"`, `"frozen"`, `"shuffled"` and `"hardened"`; by default, all
      that apply. `"removed"` leaves out each expert of a gate in turn.
    - `layers=`: the names of the routed layers to change; by default, all.
    - `experts=`: the numbers of the experts to remove, one at a time.
    - Other keywords go to `analyze`.

    Returns a DataFrame with a row for each layer and intervention. The rows that change all the layers together come
    first. For a classifier, `change` is the change in accuracy, `change_low` and `change_high` are its 95% interval,
    and `flipped` is the share of predictions that change. A model without classes gets `loss_change`, `kl` or
    `output_change` instead.
    """
    return analyze(model, batches, "intervene", reference=reference, **options)["intervene"].table


def intervene_by_image(model: Model, batches: Any, reference: Any = None, **options: Any) -> pd.DataFrame:
    """The results behind `intervene`, for each example. It takes the same arguments.

    Returns a DataFrame with a row for each example, layer and intervention. `before` and `after` are the predicted
    classes, and -1 means that the scores were not finite. For a model without classes, the columns are each example's
    sums over its tokens.
    """
    parts = analyze(model, batches, "intervene", reference=reference, **options)["intervene"].parts.values()
    return pd.concat([part.by_image() for part in parts if isinstance(part, Interventions)], ignore_index=True)


def plot_interventions(table: pd.DataFrame, caption: str = "", *, figure: AnyFigure | None = None) -> AnyFigure:
    """Draw a table from `intervene`: a point for each layer and intervention, with its 95% interval.

    - `table`: the table, or several joined with `pd.concat`, which get a panel each.
    - `caption`: a line of text to put on the figure.
    - `figure`: a matplotlib figure or subfigure to draw on, in place of a new one.

    Returns the figure.
    """
    return draw_saved(Interventions(), table, caption, figure)


def paired_interval(corrected: int, spoiled: int, images: int) -> tuple[float, float]:
    """A 95% interval for (corrected − spoiled) / images: Wald's, after adding one image of each kind.

    Few predictions flip, often none, and there a bootstrap or the plain Wald interval would have no width.
    """
    total = images + 2
    gain, loss = (corrected + 1) / total, (spoiled + 1) / total
    half_width = Z * math.sqrt((gain + loss - (gain - loss) ** 2) / total)
    return max(gain - loss - half_width, -1.0), min(gain - loss + half_width, 1.0)


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, str | Integral) else list(dict.fromkeys(() if names is None else names))


def _checked_kinds(kinds: list[str], has_reference: bool) -> list[str]:
    for kind in kinds:
        if kind not in (*KINDS, REMOVED):
            raise unknown("intervention", kind, (*KINDS, REMOVED))
        if kind in ("matched", "frozen") and not has_reference:
            raise InputError(needs_reference(kind))
    return kinds


def _class_totals(run: pd.DataFrame) -> dict[str, float]:
    return {
        "images": len(run),
        **_accuracies(run),
        "flipped": (run.after != run.before).mean(),
        "not_finite": (run.after == NO_ANSWER).mean(),
        **run[["score_change", "activation_change", "scale"]].mean(),
    }


def _accuracies(run: pd.DataFrame) -> dict[str, float]:
    names = ("accuracy_before", "accuracy", "change", "change_low", "change_high", "corrected", "spoiled")
    if run.label.isna().any():
        return dict.fromkeys(names, np.nan)
    was, now = run.before == run.label, run.after == run.label
    corrected, spoiled = int((now & ~was).sum()), int((was & ~now).sum())
    change = ((corrected - spoiled) / len(run), *paired_interval(corrected, spoiled, len(run)))
    values = (was.mean(), now.mean(), *change, corrected / len(run), spoiled / len(run))
    return dict(zip(names, values, strict=True))


def _first_example(whole: CapturedBatch, rows: Tensor) -> Batch:
    """The first of those `rows` of the batch, without its padding."""
    real = whole.data.real_tokens
    return whole.data.take(rows[:1], None if real is None else real[rows[:1]])


def _in_words(rows: pd.DataFrame, by_layer: pd.DataFrame, meanings: Mapping[str, str]) -> Iterator[str]:
    """The summary of a classifier. It quotes the kind that takes routing away: uniform, or for sparse gates random."""
    telling = "random" if meanings else "uniform"
    kind = telling if telling in rows.index else rows.index[0]
    yield f"Without retraining, {meanings.get(kind, f'{kind} links')} {_effect(rows.loc[kind])}."
    by_layer = by_layer[by_layer.intervention == kind]
    if by_layer.score_change.max() > 0:
        most = by_layer.sort_values(["flipped", "score_change"]).iloc[-1]
        yield (
            f"Changed one at a time, layer '{most.layer}' flips the most predictions: {most.flipped:.1%}."
            if most.flipped
            else f"Changed one at a time, no layer flips a prediction, and layer '{most.layer}' moves the scores most."
        )
    if kind == "uniform" and not meanings and rows.change.notna().all():
        yield _reading(rows)


def _most_missed(removed: pd.DataFrame, outcome: str | None) -> str:
    if outcome:
        missed = no_classes.harmed(removed, outcome)
    else:
        missed = removed[removed.flipped > 0].sort_values(["flipped", "score_change"])
    if missed.empty:
        return "Removing any one of these experts does no measurable harm."
    most = missed.iloc[-1]
    effect = f"{most.get('flipped', 0):.1%} of predictions flip"
    if outcome:
        effect = f"the {no_classes.OUTCOMES[outcome]} is {most[outcome]:.3g}"
    return f"Removing expert {most.expert} of layer '{most.layer}' does the most harm: {effect}."


def _effect(row: pd.Series) -> str:
    if pd.isna(row.change):
        return f"flip {row.flipped:.1%} of predictions, and move the scores by {row.score_change:.2g}"
    return (
        f"change accuracy by {100 * row.change:+z.1f} percentage points (95% interval {100 * row.change_low:+z.1f} to "
        f"{100 * row.change_high:+z.1f}) and flip {row.flipped:.1%} of predictions"
    )


def _reading(rows: pd.DataFrame) -> str:
    hurts = (rows.change_high < 0).to_dict()
    if rows.change_low["uniform"] > 0:
        return "The model does better without its routing."
    if not hurts["uniform"]:
        return "These examples do not show that accuracy needs routing."
    if hurts.get("matched") is False:
        return (
            f"Uniform links scaled to give the usual activations {_effect(rows.loc['matched'])}, "
            "so the loss may come from the scale of the sums and not from the choice of parents."
        )
    if hurts.get("frozen") is False:
        return (
            f"Links frozen at their mean {_effect(rows.loc['frozen'])}, so the model may need only fixed wiring: the "
            "same links for every example."
        )
    if hurts.get("frozen"):
        return (
            "Links frozen at their mean lose accuracy too, so the model relies on routing each example in its own way."
        )
    return "The model relies on its links."
