"""The class scores among whatever a model returns."""

from typing import Any

from torch import Tensor

from routelens.capture.discover.recorder import tensors_in
from routelens.capture.trace import Trace
from routelens.errors import InputError
from routelens.routing import RoutingResult
from routelens.routing.maths import length

HOW_TO_PICK = "pick them with --scores, or routelens.adapt(model, scores=...): an index, a key or a function"


def class_scores(output: Any, trace: Trace) -> Tensor:
    """[batch, classes]: a lone matrix, or else the parts that fit the last routed layer, if they agree."""
    output = output.activations if isinstance(output, RoutingResult) else output
    if isinstance(output, Tensor) and output.ndim == 2 and output.is_floating_point():
        return output
    found = _candidates(output, trace)
    # A decoder's one-hot mask has the shape of scores too.
    found = [each for each in found if not ((each == 0) | (each == 1)).all()] or found
    if not found:
        shapes = ", ".join(str(list(part.shape)) for part in tensors_in(output)) or "no tensor"
        raise InputError(f"cannot find class scores [batch, classes] in the model's output ({shapes}); {HOW_TO_PICK}")
    winners = found[0].argmax(-1, keepdim=True)
    for other in found[1:]:
        if other.shape != found[0].shape or (other.gather(-1, winners) < other.amax(-1, keepdim=True) - 1e-6).any():
            raise InputError(f"several parts of the model's output could be its class scores; {HOW_TO_PICK}")
    return found[0]


def _candidates(output: Any, trace: Trace) -> list[Tensor]:
    parts = [part for part in tensors_in(output) if part.is_floating_point()]
    if not trace:
        return [part for part in parts if part.ndim == 2]
    last = [*trace.values()][-1]
    batch, classes = last.links[-1].shape[0], last.links[-1].shape[-1]
    found = []
    for part in parts:
        part = part[None] if batch == 1 and part.shape[:1] == (classes,) else part  # squeeze() took the batch axis
        if part.shape[:2] == (batch, classes):
            vectors = part.reshape(batch, classes, -1)
            if vectors.shape[-1] == 1:
                found.append(vectors[..., 0])
            elif last.activations is not None:  # a length means something only after a squash
                found.append(length(vectors))
    return found
