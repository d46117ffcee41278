"""Fitting someone's model to the analyses: its inputs, its scores and its compiled code."""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from routelens.data.batch import MASK
from routelens.errors import InputError
from routelens.models.wrapping import Wrapper

log = logging.getLogger("routelens")
_PREPARED_BEFORE: WeakSet[nn.Module] = WeakSet()  # not an attribute, which trial runs would put back


class Adapted(Wrapper):
    """Someone's model, with what the analyses must be told about it. See `adapt`."""

    def __init__(
        self,
        module: nn.Module,
        prepare: Callable[[Any], Any] | None = None,
        scores: Callable[[Any], Tensor] | int | str | None = None,
        iters_attr: str | None = None,
        name: str = "",
    ) -> None:
        super().__init__()
        self.module, self.prepare, self.scores, self.iters_attr = module, prepare, scores, iters_attr
        self.name, self.training = name, module.training

    def __repr__(self) -> str:
        return f"<Adapted {self.name or type(self.module).__name__}>"

    def forward(self, images: Tensor | dict[str, Any]) -> Any:
        images = plain_inputs(images)
        inputs = images if self.prepare is None else self.prepare(images)
        if self not in _PREPARED_BEFORE:
            _PREPARED_BEFORE.add(self)
            _warn_if_divided_again(images, inputs)
        if isinstance(inputs, dict):
            output = self.module(**inputs)
        else:
            output = self.module(*inputs) if isinstance(inputs, tuple) else self.module(inputs)
        if self.scores is None:
            return output
        scores = self._picked(output)
        pictures = [each for each in (images, inputs) if isinstance(each, Tensor) and each.ndim == 4]
        if isinstance(scores, Tensor) and any(scores.shape[1:].numel() == x.shape[1:].numel() for x in pictures):
            raise InputError(
                f"the part picked as the scores has shape {list(scores.shape)}, a value for each pixel: "
                "that is a reconstruction, so pick another part"
            )
        return scores

    def _picked(self, output: Any) -> Any:
        if callable(self.scores):
            return self.scores(output)
        if not isinstance(output, Tensor):
            with suppress(LookupError, TypeError, AttributeError):
                by_name = isinstance(self.scores, str) and not isinstance(output, Mapping)
                return getattr(output, str(self.scores)) if by_name else output[self.scores]
        raise InputError(f"the model's output, a {type(output).__name__}, has no part {self.scores!r} for the scores")


def _warn_if_divided_again(images: Any, inputs: Any) -> None:
    both = isinstance(images, Tensor) and isinstance(inputs, Tensor) and inputs.numel()
    if both and 0 < inputs.abs().max() < 1 / 250 and images.max() > 0.1:
        log.warning("prepare seems to divide by 255, but the images that it gets are floats from 0 to 1 already")


def require_module(model: object) -> nn.Module:
    if isinstance(model, type):
        raise InputError(f"a model must be an instance, not a class: write {model.__name__}(...)")
    if not isinstance(model, nn.Module):
        raise InputError(f"a model must be a torch.nn.Module, not {type(model).__name__}")
    return model


def plain_inputs(images: Any) -> Any:
    """A copy of the inputs as a DataLoader would give them: floats for uint8, and strides that `.view` accepts."""
    if isinstance(images, dict):
        return {name: value if name == MASK else plain_inputs(value) for name, value in images.items()}
    if not isinstance(images, Tensor):
        return images
    return (images / 255 if images.dtype == torch.uint8 else images).clone(memory_format=torch.contiguous_format)


def adapt(
    model: nn.Module,
    *,
    prepare: Callable[[Any], Any] | None = None,
    scores: Callable[[Any], Tensor] | int | str | None = None,
    iters_attr: str | None = None,
    name: str = "",
) -> Adapted:
    """Tell the analyses how to call a model of your own. The model itself is not changed.

    - `model`: any `nn.Module`.
    - `prepare`: a function that turns a batch's tensor or dict into the model's input: a tensor, a tuple of arguments
      or a dict of keywords. It gets uint8 images as floats from 0 to 1.
    - `scores`: where the class scores are in the model's output: an index, a key, or a function of the output.
    - `iters_attr`: the name of the attribute that holds the iteration count. By default, it is found by trial.
    - `name`: what captions and saved tables call the model.

    Returns a wrapper to give to the analyses in place of the model.
    """
    return Adapted(require_module(model), prepare, scores, iters_attr, name)


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code calls neither hooks nor our recorder, so it runs eagerly while it is watched."""
    # Nothing can have been compiled without that module, and importing it takes seconds.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
