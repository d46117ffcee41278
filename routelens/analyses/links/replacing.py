"""Running a batch again under each kind of other links, and comparing each example's answers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from routelens.analyses.links.reference import Reference, uniform_links
from routelens.capture.captured import CapturedBatch
from routelens.capture.live import LiveModel
from routelens.capture.scores import NO_ANSWER, answers
from routelens.errors import InputError, NotApplicable, unknown

WHOLE_MODEL = "(all)"
ROUNDING = 1e-3  # of the largest score


class NoDonor(Exception):
    """The reference examples have another length than the batch."""


class LinkReplacer:
    """One serves all the groups of an analysis, so that each batch is rerun once, and whole."""

    def __init__(self, model: LiveModel, reference: Reference, kinds: list[str], layers: list[str], seed: int) -> None:
        self.model, self.reference, self.kinds, self.layers, self.seed = model, reference, kinds, layers, seed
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
        if not run.scores.isfinite().all():
            raise InputError("the model's scores are not finite: look for NaN in the images and weights")
        for title, layers, kind in list(self._plan(list(run.trace))):
            try:
                after = self.model.rerun(run, partial(self._replaced, kind, run.examples), layers)
            except NoDonor:
                self.kinds = [each for each in self.kinds if each != kind]
                self.model.note("No shuffled run: the reference examples have another length than those scored.")
                continue
            except InputError as error:  # the same batch ran before, so it is the edit that the model cannot take
                raise NotApplicable(str(error)) from error
            if kind == "identity":
                self._check_control(run.scores, after.scores)
            scale = self.reference.scale.get(title, math.nan) if kind == "matched" else math.nan
            yield pd.DataFrame(
                {"layer": title, "intervention": kind, **_changes(run, after, layers[-1]), "scale": scale}
            )

    def _plan(self, routed: list[str]) -> Iterator[tuple[str, list[str], str]]:
        """(title, the layers to edit, kind) for each run. The identity comes first: it counts the steps."""
        for name in self.layers or []:
            if name not in routed:
                raise unknown("routed layer", name, routed)
        chosen = [name for name in routed if name in (self.layers or routed)]
        groups = {name: [name] for name in chosen}
        if len(chosen) > 1:
            groups = {WHOLE_MODEL if chosen == routed else " + ".join(chosen): chosen} | groups
        if "matched" in self.kinds and (unmatched := [name for name in chosen if name not in self.reference.scale]):
            self.model.note(
                f"No matched run: in {', '.join(unmatched)}, no scale of uniform links gives the usual activations, "
                "or none are shown."
            )
        yield next(iter(groups)), chosen, "identity"
        for title, layers in groups.items():
            for kind in self.kinds:
                if kind != "matched" or set(layers) <= set(self.reference.scale):
                    yield title, layers, kind

    def _replaced(self, kind: str, examples: np.ndarray, layer: str, step: int, links: Tensor) -> Tensor:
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
        """A generator for each image, so that its draws do not depend on its batch."""
        return [np.random.default_rng([self.seed, image, step, *layer.encode()]) for image in examples]

    def _check_control(self, before: Tensor, after: Tensor) -> None:
        if not (after - before).abs().max() <= max(ROUNDING, 4 * torch.finfo(before.dtype).eps) * before.abs().max():
            self.model.note(
                "The identity control failed: with its own links put back, the model's scores move, so the "
                "interventions cannot be trusted. It may keep state outside its modules: run `routelens check`."
            )


def hardened(links: Tensor) -> Tensor:
    """All of each child's weight goes to its strongest parent. Parents that tie share it."""
    strongest = links == links.amax(-1, keepdim=True)
    return strongest * links.sum(-1, keepdim=True) / strongest.sum(-1, keepdim=True)


def _changes(before: CapturedBatch, after: CapturedBatch, layer: str) -> dict[str, Any]:
    old, new = before.trace[layer].activations, after.trace[layer].activations
    is_finite = after.scores.isfinite().all(-1).numpy(force=True)
    return {
        "image": before.examples,
        "label": pd.array([None] * len(before), "Int64") if before.labels is None else before.truth,
        "before": before.predictions,
        "after": np.where(is_finite, answers(after.scores, before.labels), NO_ANSWER),
        "score_change": (after.scores - before.scores).abs().amax(-1).double().numpy(force=True),
        "activation_change": math.nan
        if old is None or new is None
        else (new - old).flatten(1).mean(1).double().numpy(force=True),
    }
