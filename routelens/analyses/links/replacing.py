"""Running a batch again under each kind of replacement links, and comparing each example's answers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from routelens.analyses.links import gates, no_classes
from routelens.analyses.links.reference import Reference, uniform_links
from routelens.capture.captured import CapturedBatch
from routelens.capture.live import LiveModel
from routelens.capture.outputs import ModelOutput, main_output
from routelens.capture.scores import NO_ANSWER, answers
from routelens.devices import in_float64
from routelens.errors import InputError, NotApplicable, unknown

KINDS = ("uniform", "matched", "random", "frozen", "shuffled", "hardened")
REMOVED = "removed"  # a run for each expert, so only on request
NEED_REFERENCE = ("matched", "frozen", "shuffled")
WHOLE_MODEL = "(all)"
ROUNDING = 1e-3  # The control may move a score by this fraction of the largest one.


class NoDonor(Exception):
    """The reference examples have another length than the batch."""


class LinkReplacer:
    """Reruns batches with replaced links. All groups share one instance, so that each batch is rerun only once.

    Without `kinds`, it runs those that suit each layer. Without `experts`, the kind "removed" takes each in turn.
    """

    def __init__(
        self, model: LiveModel, reference: Reference, kinds: list[str], layers: list[str], experts: list[int], seed: int
    ) -> None:
        self.model, self.reference, self.seed = model, reference, seed
        self.kinds, self.layers, self.experts = kinds, layers, experts
        self.sparse: dict[str, bool] = {}  # by layer, whether it is a gate that runs only some of its experts
        self.given_up: set[str] = set()  # kinds that could not be run on some batch
        self._last_step: dict[str, int] = {}
        self._latest: tuple[CapturedBatch | None, pd.DataFrame] = None, pd.DataFrame()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def compared(self, run: CapturedBatch) -> pd.DataFrame:
        """One row for each example of `run`, layer and intervention."""
        if self._latest[0] is not run:
            self._latest = run, pd.concat(self._each_run(run))
        return self._latest[1]

    def _each_run(self, run: CapturedBatch) -> Iterator[pd.DataFrame]:
        output = self._output_without_classes(run)
        if not (run.scores if output is None else output.values).isfinite().all():
            raise InputError("the model's scores are not finite: look for NaN in the inputs and weights")
        self.sparse |= {name: gates.is_sparse(run, name) for name in run.trace if name not in self.sparse}
        for title, layers, kind, expert in list(self._plan(run)):
            if kind in self.given_up:
                continue
            names = {"intervention": kind} if expert is None else {"intervention": f"{kind} {expert}", "expert": expert}
            try:
                changes = self._changes(run, output, layers, kind, expert)
            except NoDonor:
                self.given_up.add(kind)
                self.model.note(
                    "The shuffled intervention was left out: the reference examples differ in length from those scored."
                )
                continue
            except NotApplicable as reason:  # as where a gate looks its experts up, and cannot choose others
                if self.kinds or kind == "identity" or not any(self.sparse.values()):
                    raise
                self.given_up.add(kind)
                self.model.note(f"The {kind} intervention was left out: {reason}.")
                continue
            scale = {"scale": self.reference.scale.get(title, math.nan) if kind == "matched" else math.nan}
            yield pd.DataFrame({"layer": title, **names, **changes, **(scale if output is None else {})})

    def _changes(
        self, run: CapturedBatch, output: ModelOutput | None, layers: list[str], kind: str, expert: int | None
    ) -> dict[str, Any]:
        try:
            after = self.model.rerun(run, partial(self._replaced, kind, expert, run), layers)
        except InputError as error:  # the same batch ran before, so it is the edit that the model cannot take
            raise NotApplicable(str(error)) from error
        if kind == "identity":
            self._check_control(*(each.scores if output is None else main_output(each).values for each in (run, after)))
        if output is None:
            return _class_changes(run, after, layers[-1])
        return {"example": run.examples, **no_classes.changes(output, main_output(after))}

    def _output_without_classes(self, run: CapturedBatch) -> ModelOutput | None:
        try:
            _ = run.scores
        except NotApplicable as reason:
            output = main_output(run)
            if run.data.labels is not None and not output.are_logits:
                self.model.note(f"The interventions measure the change in the output, and no accuracy: {reason}.")
            return output
        return None

    def _plan(self, run: CapturedBatch) -> Iterator[tuple[str, list[str], str, int | None]]:
        """(title, the layers to edit, kind, expert) for each run. The identity comes first: it counts the steps."""
        routed = list(run.trace)
        for name in self.layers or []:
            if name not in routed:
                raise unknown("routed layer", name, routed)
        chosen = [name for name in routed if name in (self.layers or routed)]
        groups = {name: [name] for name in chosen}
        if len(chosen) > 1:
            groups = {WHOLE_MODEL if chosen == routed else " + ".join(chosen): chosen} | groups
        kinds = [kind for kind in self.kinds or KINDS if kind not in {REMOVED, *self.given_up}]
        suited = {kind: self._suited(run, chosen, kind) for kind in kinds}
        yield next(iter(groups)), chosen, "identity", None
        for title, layers in groups.items():
            yield from ((title, layers, kind, None) for kind in kinds if set(layers) <= suited[kind])
        if REMOVED in self.kinds:
            sizes = {name: run.trace[name].links[-1].shape[-1] for name in chosen if run.trace[name].kind == "experts"}
            if not sizes:
                raise NotApplicable("only a gate has experts to remove, and these layers have none")
            for name, size in sizes.items():
                for expert in self.experts or range(size):
                    if expert not in range(size):
                        raise InputError(f"layer {name!r} has no expert {expert!r}: its experts are 0..{size - 1}")
                    yield name, [name], REMOVED, expert

    def _suited(self, run: CapturedBatch, layers: list[str], kind: str) -> set[str]:
        """Those of the `layers` whose links can be replaced by this kind."""
        if kind not in NEED_REFERENCE:
            return set(layers)
        sparse = [name for name in layers if self.sparse[name]]
        if kind != "shuffled" and sparse:
            layers = [name for name in layers if name not in sparse]
            if self.kinds:
                self.model.note(
                    f"The {kind} intervention was left out for sparse gates, which cannot run all their experts."
                )
        among_tokens = {name for name in layers if self._shuffles_tokens(run, name)}
        if not self.reference.mean:
            if self.kinds and among_tokens != set(layers):
                raise InputError(needs_reference(kind))
            return among_tokens
        if kind == "matched" and (unmatched := [name for name in layers if name not in self.reference.scale]):
            self.model.note(
                f"The matched intervention was left out for {', '.join(unmatched)}: no scale of uniform links gives "
                "the usual activations, or the activations could not be read."
            )
            return set(layers) - set(unmatched)
        return set(layers)

    def _shuffles_tokens(self, run: CapturedBatch, layer: str) -> bool:
        """Whether "shuffled" swaps links between tokens. Otherwise it takes them from reference examples."""
        trace = run.trace[layer]
        return self.sparse[layer] and (trace.links[-1].shape[-2] > 1 or trace.padding is not None)

    def _replaced(
        self, kind: str, expert: int | None, run: CapturedBatch, layer: str, step: int, links: Tensor
    ) -> Tensor:
        examples = run.examples
        if expert is not None:
            return gates.without_expert(links, expert)
        if self.sparse[layer] and kind == "uniform":
            return gates.equal_weights(links)
        if (kind == "random" and self.sparse[layer]) or (kind == "shuffled" and self._shuffles_tokens(run, layer)):
            return gates.redrawn(kind, links, gates.real_tokens(run, layer), self._random(examples, step, layer))
        match kind:
            case "uniform" | "matched":
                return uniform_links(self.reference.scale[layer] if kind == "matched" else 1.0, layer, step, links)
            case "random":
                draws = [each.random(links.shape[1:], np.float32) for each in self._random(examples, step, layer)]
                return (0.8 + 0.4 * torch.from_numpy(np.stack(draws)).to(links)) / links.shape[-1]
            case "frozen":
                mean = self.reference.mean[layer, step]
                for axis, size in enumerate(links.shape[1:]):  # where lengths differ, all tokens get the same links
                    mean = mean if mean.shape[axis] == size else mean.mean(axis, keepdim=True)
                return mean.to(links).expand_as(links).contiguous()
            case "shuffled":
                donors = self.reference.donors[layer, step]
                if donors.shape[1:] != links.shape[1:]:
                    raise NoDonor
                return donors[[each.integers(len(donors)) for each in self._random(examples)]].to(links)
            case "hardened":
                return hardened(links) if step >= self._last_step[layer] else links
            case _:
                self._last_step[layer] = step
                return links

    def _random(self, examples: np.ndarray, step: int = 0, layer: str = "") -> list[np.random.Generator]:
        """A generator for each example, so that its draws do not depend on its batch."""
        return [np.random.default_rng([self.seed, image, step, *layer.encode()]) for image in examples]

    def _check_control(self, before: Tensor, after: Tensor) -> None:
        if torch.equal(before, after):  # spares copies of a language model's logits
            return
        if not (after - before).abs().max() <= max(ROUNDING, 4 * torch.finfo(before.dtype).eps) * before.abs().max():
            self.model.note(
                "The identity control failed: with its own links put back, the model's scores move, so the "
                "interventions cannot be trusted. It may keep state outside its modules: run `routelens check`."
            )


def needs_reference(kind: str) -> str:
    return f"the {kind} intervention needs reference=, batches of examples that are not among those scored"


def hardened(links: Tensor) -> Tensor:
    """All of each child's weight goes to its strongest parent. Parents that tie share it."""
    strongest = links == links.amax(-1, keepdim=True)
    return strongest * links.sum(-1, keepdim=True) / strongest.sum(-1, keepdim=True)


def _class_changes(before: CapturedBatch, after: CapturedBatch, layer: str) -> dict[str, Any]:
    old, new = before.trace[layer].activations, after.trace[layer].activations
    is_finite = after.scores.isfinite().all(-1).numpy(force=True)
    return {
        "image": before.examples,
        "label": pd.array([None] * len(before), "Int64") if before.labels is None else before.truth,
        "before": before.predictions,
        "after": np.where(is_finite, answers(after.scores, before.labels), NO_ANSWER),
        "score_change": in_float64((after.scores - before.scores).abs().amax(-1)).numpy(force=True),
        "activation_change": math.nan
        if old is None or new is None
        else in_float64((new - old).flatten(1).mean(1)).numpy(force=True),
    }
