"""The three answers that open a report, each in one plain sentence."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from routelens.analyses.analysis import Analysis
from routelens.analyses.result import Result
from routelens.analyses.words import counted, worded
from routelens.capture.adapter import OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.scores import named_logits
from routelens.errors import NotApplicable
from routelens.training.history import guessing_accuracy, has_collapsed

NEEDED, FAULTY, RIGHT = QUESTIONS = (
    "Does this model need its routing?",
    "Is the routing faulty?",
    "Is the routing right, where the truth is known?",
)
INTRODUCTIONS = {
    "capsules": "A capsule is a small group of neurons that stands for a part or an object. Each capsule of one layer "
    "(a child) divides its signal among the capsules of the next layer (its possible parents). Routing works out that "
    "division anew for each example, in a few rounds called iterations.",
    "slots": "In a model with slots, each piece of the input (a token) is divided among a few slots, which may come to "
    "stand for objects. Routing works out that division anew for each example, in rounds called iterations.",
    "experts": "In a mixture of experts, each piece of the input (a token) is sent to some of several small networks "
    "(the experts). Routing is the choice of those experts. A small layer called a gate makes it.",
}
OWN_RECOVERY = "recovery_own"
LITTLE = 0.05  # the largest loss of accuracy that counts as small
MOSTLY, HARDLY = 0.9, 0.1  # shares of the way from guessing to being always right


class Answer(NamedTuple):
    sentence: str
    evidence: str  # the name of the result that it rests on; blank if there is none


class Guessing(Analysis):
    """What the answers must know of the model's own run: its iteration count, and how well guessing would do."""

    name = "guessing"
    needs = frozenset([OUTPUTS])

    def __init__(self) -> None:
        self.truth: list[np.ndarray] = []
        self.steps: set[int] = set()
        self.parents: dict[str, int] = {}  # of each layer
        self.vocabulary = 0
        self.iterates = False  # a gate does not

    def blank(self) -> Self:
        return self

    def update(self, batch: CapturedBatch) -> None:
        self.steps |= {layer.iterations for layer in batch.trace.values()}
        self.iterates |= any(layer.kind != "experts" or layer.iterations > 1 for layer in batch.trace.values())
        self.parents |= {name: layer.links[-1].shape[-1] for name, layer in batch.trace.items()}
        logits = named_logits(batch.whole.output)
        if getattr(logits := batch.whole.output if logits is None else logits, "ndim", 0) == 3:
            self.vocabulary = logits.shape[-1]
        with suppress(NotApplicable):
            self.truth += [batch.truth.astype(str)] if batch.scores.ndim == 2 else []

    @property
    def count(self) -> str:
        """The model's own iteration count, in words. It is blank if no layer iterates."""
        if not self.iterates:
            return ""
        low, high = min(self.steps), max(self.steps)
        return f"{low} to {high} iterations (by layer)" if low < high else counted(high, "iteration")

    @property
    def chance(self) -> str:
        """How well guessing does, as an aside."""
        if not self.truth:
            return ""
        return f" (always guessing the commonest answer gets {guessing_accuracy(np.concatenate(self.truth)):.1%})"

    def unlearned(self, results: Mapping[str, Result], collapsed: bool) -> str:
        """Why the model seems not to have learned its task, or nothing."""
        if "evaluation" in results and self.truth and len(np.unique(truth := np.concatenate(self.truth))) > 1:
            accuracy = results["evaluation"].table.accuracy.iloc[-1]
            if has_collapsed(accuracy, truth):
                return f"the model gets only {accuracy:.1%} of the examples right, which is hardly better than guessing"
        if "interventions" in results and self.vocabulary:
            loss = results["interventions"].table.get("loss_before", pd.Series()).max()
            if loss > (1 - HARDLY) * math.log(self.vocabulary):
                return f"the model predicts tokens hardly better than guessing (its loss is {loss:.2f})"
        return "training left the model hardly better than guessing" if collapsed else ""


def answers_from(
    results: Mapping[str, Result], left_out: Mapping[str, str], guessing: Guessing, collapsed: bool
) -> dict[str, Answer]:
    """By question."""
    if not guessing.parents:
        return dict.fromkeys(QUESTIONS, Answer("This does not apply: no routing was found in the model.", ""))
    at, unlearned = guessing.count and f"at {guessing.count}", guessing.unlearned(results, collapsed)

    def untested(what: str, name: str) -> Answer:
        return Answer(f"Cannot tell: {what} {at}, because {left_out.get(name, 'it does not apply')}.", "")

    found = {
        NEEDED: untested("the routing could not be switched off", "intervene"),
        FAULTY: untested("the checks could not be run", "check"),
        RIGHT: Answer(
            "Cannot tell: this data does not say which parts belong together, "
            f"so the routing {at} has no truth to be compared with.",
            "",
        ),
    }
    if "interventions" in results:
        found[NEEDED] = Answer(_needed(results["interventions"], at, unlearned, guessing.chance), "interventions")
    if "findings" in results:
        found[FAULTY] = Answer(_faulty(results["findings"], at), "findings")
    if OWN_RECOVERY in results:
        found[RIGHT] = Answer(_right(results[OWN_RECOVERY], guessing.parents, at, unlearned), "recovery")
    elif "has no true parents" not in left_out.get(OWN_RECOVERY, "has no true parents"):
        found[RIGHT] = untested("the routing could not be compared with the truth", OWN_RECOVERY)
    # Where `at` is blank, it leaves a space or a comma behind.
    return {key: x._replace(sentence=re.sub(r"(?<=:) ,| (?=[ ,.])", "", x.sentence)) for key, x in found.items()}


def _needed(result: Result, at: str, unlearned: str, chance: str) -> str:
    table = result.table
    rows = table[table.layer == table.layer.iloc[0]].set_index("intervention")  # those of the whole model
    sparse = getattr(result.analysis, "on_sparse_gates", False)
    kind = "random" if sparse else "uniform"  # equal weights would not take away a sparse gate's choice
    off = "with experts chosen at random" if sparse else "with its routing switched off"
    if unlearned:
        return f"Cannot tell: {at} {unlearned}."
    if kind not in rows.index:
        return f"Cannot tell: the model could not be run {off} {at}."
    if rows.get("flipped", {}).get("identity", 0) > 0:
        return f"Cannot tell: {at} the model's answers change from one run to the next, with the routing left alone."
    row = rows.loc[kind]
    if row.not_finite > 0:
        return f"Cannot tell: {at} the model gives NaN or infinity {off}."
    if pd.notna(row.get("change")):
        return _by_accuracy(rows, kind, at, f"{off} and no new training{chance}")
    if pd.notna(row.get("loss_change")):
        measured = f"{at} its loss (lower is better) is {row.loss_before:.3f}, and {row.loss:.3f} {off}"
        if row.loss_change_low > 0 or row.loss_change_high < 0:
            return f"{'Yes' if row.loss_change > 0 else 'No'}: {measured}."
        return f"Not shown: {measured}, a difference that could be chance."
    if pd.notna(row.get("flipped")):
        return f"Cannot tell without labels: {at}, {row.flipped:.1%} of its answers change {off}, for better or worse."
    return f"Cannot tell without labels: {at} its output changes by {row.output_change:.1%} {off}, for better or worse."


def _by_accuracy(rows: pd.DataFrame, kind: str, at: str, off: str) -> str:
    row, hurts = rows.loc[kind], (rows.change_high < 0).to_dict()
    measured = f"{at} it gets {row.accuracy_before:.1%} of the examples right, and {row.accuracy:.1%} {off}"
    if row.change_low > 0:
        return f"No, it does better without: {measured}."
    if not hurts[kind] and row.change_low < -LITTLE:
        return f"Cannot tell from only {row.images:,.0f} examples: {measured}."
    if not hurts[kind]:
        return f"Hardly, if at all: {measured}" + (", a difference that could be chance." if row.change else ".")
    if row.change >= -LITTLE:
        return f"Only a little: {measured}."
    for control, words in [
        ("matched", "if the signals are then scaled back to their usual size"),
        ("frozen", "with the same average routing for every example"),
    ]:
        if kind == "uniform" and hurts.get(control) is False:
            return f"Perhaps not: {measured}, but {rows.accuracy[control]:.1%} {words}."
    return f"Yes: {measured}."


def _faulty(result: Result, at: str) -> str:
    if len(faults := result.table):
        layers = {kind: rows.unique() for kind, rows in faults.layer.groupby(faults.kind, sort=False)}
        where = {kind: f"layer '{x[0]}'" if len(x) == 1 else f"{len(x)} layers" for kind, x in layers.items()}
        if list(where) == ["no-routing"]:
            return f"Yes, unless it is meant as a baseline: {at} no routing takes place in {where['no-routing']}."
        named = ", and ".join(f'the fault "{kind}" in {place}' for kind, place in where.items())
        return f"Yes: {at} the checks for common mistakes in routing code found {named}."
    if any(getattr(part, "cut_short", False) for part in result.parts.values()):
        return f"Cannot tell for sure: {at} no fault was found, but some of the checks could not be finished."
    return f"No fault was found: {at} the model passes every check for common mistakes in routing code."


def _right(result: Result, parents: Mapping[str, int], at: str, unlearned: str) -> str:
    """Of the layer that does worst."""
    table = result.table.assign(chance=lambda rows: 1 / rows.layer.map(parents))
    table = table.assign(skill=((table.parent_accuracy - table.chance) / (1 - table.chance)).fillna(table.ari))
    if table.skill.isna().all():
        return f"Cannot tell: the data has no true grouping that the routing {at} could be compared with."
    row = table.loc[table.skill.idxmin()]
    where = f" in its worst layer, '{row.layer}'," if table.skill.count() > 1 else ""
    if pd.notna(row.parent_accuracy):
        found = f"{row.parent_accuracy:.1%} of the children that have a true parent give it their strongest link"
        found = f"{worded(found, result.analysis.layer_kind)} (a random choice would get {row.chance:.1%})"
    else:
        found = f"its grouping scores {row.ari:.2f} against the true one (1 is the same grouping, 0 is chance)"
    if unlearned:
        return f"Cannot tell, since the model has not learned its task: {at},{where} {found}."
    return f"{'Yes' if row.skill >= MOSTLY else 'Partly' if row.skill >= HARDLY else 'No'}: {at},{where} {found}."
