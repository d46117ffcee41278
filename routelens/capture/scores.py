"""The class scores among whatever a model returns, and the answers that they give."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from routelens.capture.discover.recorder import tensors_in
from routelens.capture.trace import Trace
from routelens.errors import InputError, NotApplicable
from routelens.routing import RoutingResult
from routelens.routing.maths import length

NO_ANSWER = -1
HOW_TO_PICK = "pick them with --scores, or routelens.adapt(model, scores=...): an index, a key or a function"


def class_scores(output: Any, trace: Trace) -> Tensor:
    """The scores [batch, classes] in a model's `output`. If several parts could be them, they must agree."""
    output = output.activations if isinstance(output, RoutingResult) else output
    if (logits := named_logits(output)) is not None and all(layer.kind != "capsules" for layer in trace.values()):
        output = logits
    if isinstance(output, Tensor) and output.ndim == 2 and output.is_floating_point():
        return output
    found = _candidates(output, trace)
    found = [each for each in found if not is_mask(each)] or found
    if not found:
        shapes = ", ".join(str(list(part.shape)) for part in tensors_in(output)) or "no tensor"
        raise NotApplicable(
            f"cannot find class scores [batch, classes] in the model's output ({shapes}); {HOW_TO_PICK}"
        )
    winners = found[0].argmax(-1, keepdim=True)
    for other in found[1:]:
        if other.shape != found[0].shape or (other.gather(-1, winners) < other.amax(-1, keepdim=True) - 1e-6).any():
            raise NotApplicable(f"several parts of the model's output could be its class scores; {HOW_TO_PICK}")
    return found[0]


def named_logits(output: Any) -> Any:
    """The part of `output` that is called `logits`, as in Hugging Face's models, or None."""
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def is_mask(part: Tensor) -> bool:
    """Whether `part` is all zeros and ones, like a decoder's mask, which has the shape of scores too."""
    return bool(((part == 0) | (part == 1)).all())


def _candidates(output: Any, trace: Trace) -> list[Tensor]:
    parts = [part for part in tensors_in(output) if part.is_floating_point()]
    last = next(reversed(trace.values()), None)
    if last is None or last.kind == "experts":  # experts are no classes
        return [part for part in parts if part.ndim == 2]
    batch, classes = last.links[-1].shape[0], last.links[-1].shape[-1]
    # A length means something only after a squash, which a layer with activations has.
    found = (scores_in(part, batch, classes, capsules=last.activations is not None) for part in parts)
    return [scores for scores in found if scores is not None]


def scores_in(part: Tensor, batch: int, classes: int, capsules: bool) -> Tensor | None:
    """`part` as scores [batch, classes], if it has a number for each class, or with `capsules` a vector's length."""
    part = part[None] if batch == 1 and part.shape[:1] == (classes,) else part  # squeeze() took the batch axis
    if not part.is_floating_point() or part.shape[:2] != (batch, classes):
        return None
    vectors = part.reshape(batch, classes, -1)
    return vectors[..., 0] if vectors.shape[-1] == 1 else length(vectors) if capsules else None


def answers(scores: Tensor, labels: Tensor | None) -> np.ndarray:
    """The classes that `scores` [batch, classes] choose, in the form in which `label_names` gives `labels`.

    Where labels are true and false, a class is chosen if it is likelier than not. Otherwise the best are chosen, as
    many as the example has labels.
    """
    if labels is None or labels.dtype != torch.bool:
        return best_classes(scores, labels)
    are_probabilities = ((scores >= 0) & (scores <= 1)).all(-1, keepdim=True)  # or else logits
    return _joined(scores > 0.5 * are_probabilities)


def best_classes(scores: Tensor, labels: Tensor | None) -> np.ndarray:
    """For each example, as many of the highest-scoring classes as it has labels."""
    if labels is None or labels.ndim == 1:
        return scores.argmax(-1).numpy(force=True)
    ranks = scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return _joined(ranks < flags(labels, scores.shape[-1]).sum(-1, keepdim=True))


def label_names(labels: Tensor, classes: int) -> np.ndarray:
    """Each example's class number or, where examples may have several, text such as "3+5"."""
    if labels.dtype == torch.bool:
        if labels.shape[-1] != classes:
            raise InputError(f"the labels are for {labels.shape[-1]} classes, but the model has {classes}")
    elif (outside := labels[(labels >= classes) | ((labels < 0) & (labels.ndim == 1))]).numel():
        raise InputError(f"the data has the label {int(outside[0])}, but the model has only classes 0..{classes - 1}")
    return labels.numpy(force=True) if labels.ndim == 1 else _joined(flags(labels, classes))


def flags(labels: Tensor, classes: int) -> Tensor:
    """Several labels for each example, as true and false [batch, classes]."""
    if labels.dtype == torch.bool:
        return labels
    return (labels.unsqueeze(-1) == torch.arange(classes, device=labels.device)).any(1)


def _joined(chosen: Tensor) -> np.ndarray:
    return np.array(["+".join(map(str, np.flatnonzero(row))) or "none" for row in chosen.numpy(force=True)], object)
