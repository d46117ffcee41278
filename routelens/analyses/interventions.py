"""Does routing matter here? Replace the links of a trained model, and see what its answers do."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from routelens.analyses.batching import labelled
from routelens.analyses.evaluation import check_labels
from routelens.analyses.passes import Pass
from routelens.analyses.reference import Reference, learn_reference, uniform_links
from routelens.analyses.replay import Replay
from routelens.errors import InputError, unknown
from routelens.iterations import checked_counts
from routelens.metrics.agreement import NO_ANSWER
from routelens.metrics.paired import paired_interval

log = logging.getLogger("routelens")

KINDS = ("uniform", "matched", "random", "frozen", "shuffled", "hardened")
NEED_REFERENCE = ("matched", "frozen", "shuffled")
WHOLE_MODEL = "(all)"
ROUNDING = 1e-3  # of the largest score


def intervene(model: nn.Module, batches: Iterable[Any], reference: Any = None, **options: Any) -> pd.DataFrame:
    """One row for each layer and intervention, then for the whole model. `options` are those of `Trial`."""
    return summarise_trial(intervene_by_image(model, batches, reference, **options))


def intervene_by_image(model: nn.Module, batches: Iterable[Any], reference: Any = None, **options: Any) -> pd.DataFrame:
    """Each image's class before and after each intervention (-1: its scores were not finite)."""
    trial = Trial(model, reference, **options)
    for images, labels in labelled(model, batches):
        trial.update(Replay(model, images, trial.iterations, trial.seed + trial.seen), labels)
    if trial.unmatched:
        log.warning("No matched run: %s", trial.unmatched)
    if trial.failed_control:
        log.warning("%s", trial.failed_control)
    return trial.by_image()


class Trial:
    """`reference` is batches of other images than those scored. Without it, the kinds that need it are left out."""

    def __init__(
        self,
        model: nn.Module,
        reference: Iterable[Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        layers: Iterable[str] | None = None,
        iters: int | None = None,
        seed: int = 0,
    ) -> None:
        self.kinds = _checked_kinds(_listed(kinds), reference is not None)
        self.layers, self.seed = _listed(layers), seed
        self.iterations = None if iters is None else _one_count(iters)
        self.reference = Reference({}, {}, {})
        if reference is not None and set(self.kinds) & set(NEED_REFERENCE):
            self.reference = learn_reference(model, reference, self.iterations, seed, "matched" in self.kinds)
        self.seen = 0
        self.failed_control = ""  # says so, if the identity changed the scores
        self.last_step: dict[str, int] = {}
        self.rows: dict[tuple[str, str], list[np.ndarray]] = {}

    def update(self, replay: Replay, labels: Tensor | None) -> None:
        before = replay.plain
        if not before.scores.isfinite().all():
            raise InputError("the model's scores are not finite: look for NaN in the images and weights")
        if labels is not None:
            check_labels(labels, before.scores.shape[-1])
        for title, layers, kind in self._plan(list(before.trace)):
            after = replay.edited(partial(self._replaced, kind), layers)
            self.rows.setdefault((title, kind), []).append(_compared(before, after, layers[-1], labels))
            if kind == "identity":
                self.failed_control = self.failed_control or _control_failure(before.scores, after.scores)
        self.seen += len(replay.images)

    @property
    def unmatched(self) -> str:
        """Why some layers have no matched run, if any lack one."""
        layers = ", ".join(name for name in self.last_step if name not in self.reference.scale)
        wanted = layers and "matched" in self.kinds
        return (
            f"in {layers}, no scale of uniform links gives the usual activations, or none are shown" if wanted else ""
        )

    def by_image(self) -> pd.DataFrame:
        columns = ["label", "before", "after", "score_change", "activation_change"]
        tables = {key: pd.DataFrame(np.concatenate(rows), columns=columns) for key, rows in self.rows.items()}
        table = pd.concat(tables, names=["layer", "intervention", "image"]).reset_index()
        scale = table.layer.map(self.reference.scale).astype(float).where(table.intervention == "matched")
        return table.astype({"label": "Int64", "before": int, "after": int}).assign(scale=scale)

    def _plan(self, routed: list[str]) -> Iterator[tuple[str, list[str], str]]:
        """(title, the layers to edit, kind) for each run. The identity comes first: it counts the steps."""
        for name in self.layers or []:
            if name not in routed:
                raise unknown("routed layer", name, routed)
        chosen = [name for name in routed if name in (self.layers or routed)]
        groups = {name: [name] for name in chosen}
        if len(chosen) > 1:
            groups = {WHOLE_MODEL if chosen == routed else " + ".join(chosen): chosen} | groups
        yield next(iter(groups)), chosen, "identity"
        for title, layers in groups.items():
            for kind in self.kinds:
                if kind != "matched" or set(layers) <= set(self.reference.scale):
                    yield title, layers, kind

    def _replaced(self, kind: str, layer: str, step: int, links: Tensor) -> Tensor:
        match kind:
            case "uniform" | "matched":
                return uniform_links(self.reference.scale[layer] if kind == "matched" else 1.0, layer, step, links)
            case "random":
                draws = [each.random(links.shape[1:], np.float32) for each in self._random(links, step, layer)]
                return (0.8 + 0.4 * torch.from_numpy(np.stack(draws)).to(links)) / links.shape[-1]
            case "frozen":
                return self.reference.mean[layer, step].to(links).expand_as(links).contiguous()
            case "shuffled":
                donors = self.reference.donors[layer, step]
                return donors[[each.integers(len(donors)) for each in self._random(links)]].to(links)
            case "hardened":
                return hardened(links) if step >= self.last_step[layer] else links
            case _:
                self.last_step[layer] = step
                return links

    def _random(self, links: Tensor, step: int = 0, layer: str = "") -> list[np.random.Generator]:
        """A generator for each image, so that its draws do not depend on its batch."""
        images = range(self.seen, self.seen + len(links))
        return [np.random.default_rng([self.seed, image, step, *layer.encode()]) for image in images]


def hardened(links: Tensor) -> Tensor:
    """All of each child's weight goes to its strongest parent. Parents that tie share it."""
    strongest = links == links.amax(-1, keepdim=True)
    return strongest * links.sum(-1, keepdim=True) / strongest.sum(-1, keepdim=True)


def _listed(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or []))


def _checked_kinds(kinds: list[str], has_reference: bool) -> list[str]:
    for kind in kinds:
        if kind not in KINDS:
            raise unknown("intervention", kind, KINDS)
        if kind in NEED_REFERENCE and not has_reference:
            raise InputError(f"the {kind} intervention needs reference=, batches of other images than those scored")
    return kinds or [kind for kind in KINDS if has_reference or kind not in NEED_REFERENCE]


def _one_count(iters: Any) -> int:
    count, *others = checked_counts(iters)
    if others:
        raise InputError("interventions take one iteration count at a time")
    return count


def _control_failure(before: Tensor, after: Tensor) -> str:
    change = (after - before).abs().max()
    if change <= max(ROUNDING, 4 * torch.finfo(before.dtype).eps) * before.abs().max():
        return ""
    return (
        f"The identity control failed: with its own links put back, the model's scores move by up to {change:.2g}, "
        "so the interventions cannot be trusted. It may carry state between calls: run `routelens check`."
    )


def _compared(before: Pass, after: Pass, layer: str, labels: Tensor | None) -> np.ndarray:
    """[batch, the columns of `Trial.by_image`]"""
    missing = torch.full_like(before.scores[:, 0], torch.nan)
    old, new = before.trace[layer].activations, after.trace[layer].activations
    columns = [
        missing if labels is None else labels,
        before.scores.argmax(-1),
        after.scores.argmax(-1).where(after.scores.isfinite().all(-1), NO_ANSWER),
        (after.scores - before.scores).abs().amax(-1),
        missing if old is None or new is None else (new - old).flatten(1).mean(1),
    ]
    return torch.stack([column.cpu().double() for column in columns], 1).numpy()


def summarise_trial(by_image: pd.DataFrame) -> pd.DataFrame:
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
        for (layer, kind), run in by_image.groupby(["layer", "intervention"], sort=False)
    )


def _accuracies(run: pd.DataFrame) -> dict[str, float]:
    names = ("accuracy_before", "accuracy", "change", "change_low", "change_high", "corrected", "spoiled")
    if run.label.isna().any():
        return dict.fromkeys(names, np.nan)
    was, now = run.before == run.label, run.after == run.label
    corrected, spoiled = int((now & ~was).sum()), int((was & ~now).sum())
    change = ((corrected - spoiled) / len(run), *paired_interval(corrected, spoiled, len(run)))
    values = (was.mean(), now.mean(), *change, corrected / len(run), spoiled / len(run))
    return dict(zip(names, values, strict=True))
