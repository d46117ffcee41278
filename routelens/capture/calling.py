"""Calling a model on a batch, whole or with some of its parts' outputs known already."""

import inspect
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from routelens.capture.hooks import is_foreign, own_layers
from routelens.capture.wrappers import Adapted, plain_inputs
from routelens.data.batch import MASK, PARENTS, Batch
from routelens.data.text import FILE
from routelens.errors import InputError
from routelens.models import Network
from routelens.models.layers import routing_holders
from routelens.models.network import network_of
from routelens.models.wrapping import Wrapper, unwrapped


def describe(model: nn.Module) -> tuple[str, str]:
    """What a saved table calls the model, and what a caption calls it."""
    if isinstance(model, Adapted) and model.name:
        return model.name, model.name
    if (inner := network_of(model)) is None or "arch" not in inner.info:
        return type(unwrapped(model)).__name__, type(unwrapped(model)).__name__
    words = inner.info["arch"]
    for layer in list(routing_holders(inner).values())[:1]:
        plan = layer.routing
        words += f", {plan.router} routing" * (layer is not inner) + (
            "" if plan.links == "routed" else f" with {plan.links} links"
        )
    return inner.checkpoint or words, words


def call(model: nn.Module, batch: Batch, unused_keys: Set[str]) -> Any:
    inputs = _keywords(model, batch.fields, unused_keys) if batch.tensor is None else batch.tensor
    if isinstance(model, Adapted):
        return model(inputs)
    inputs = plain_inputs(inputs) if is_foreign(model) else inputs  # it may change its input in place
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def as_positional(model: nn.Module, batch: Batch, unused_keys: Set[str]) -> tuple[nn.Module, list[Tensor]]:
    """The batch as a list of tensors, and a model that takes them in that order."""
    if batch.tensor is not None:
        return model, [plain_inputs(batch.tensor) if is_foreign(model) else batch.tensor]
    fields = {name: value for name, value in plain_inputs(batch.fields).items() if isinstance(value, Tensor)}
    return _ByPosition(model, batch, list(fields), unused_keys), list(fields.values())


class _ByPosition(Wrapper):
    def __init__(self, module: nn.Module, batch: Batch, names: list[str], unused_keys: Set[str]) -> None:
        super().__init__()
        self.module, self.batch, self.names, self.unused_keys = module, batch, names, unused_keys

    def forward(self, *tensors: Tensor) -> Any:
        fields = self.batch.fields | dict(zip(self.names, tensors, strict=True))
        return call(self.module, replace(self.batch, fields=fields), self.unused_keys)


def _keywords(model: nn.Module, fields: dict[str, Any], unused_keys: Set[str]) -> Any:
    """The keys of a dict batch that are meant for the model. A single one is passed by position if it has to be."""
    if isinstance(model, Adapted) and model.prepare:
        return fields
    _, *parameters = inspect.signature(type(network_of(model) or unwrapped(model)).forward).parameters.values()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    ours = {name for name in fields if name.partition("/")[0] == PARENTS}
    ours |= {*unused_keys, FILE, *([] if takes_any else [MASK])} - set(names)
    keywords = {name: value for name, value in fields.items() if name not in ours}
    unexpected = [] if takes_any else [name for name in keywords if name not in names]
    if unexpected and len(keywords) > 1:
        raise InputError(
            f"the batches have the key {unexpected[-1]!r}, but the model takes only: {', '.join(names)}. "
            "Call the labels 'labels', and leave out other keys, unless by= names them"
        )
    return keywords[unexpected[0]] if unexpected else keywords


def check_range(model: nn.Module, batch: Batch) -> None:
    """Refuse images that are normalised already, since a built-in model does that itself."""
    network, images = unwrapped(model), batch.images
    if images is None or not isinstance(network, Network) or (isinstance(model, Adapted) and model.prepare):
        return
    if images.is_floating_point() and ((images - 0.5).abs() > 1).any():
        raise InputError(
            "the images lie far outside 0..1, and this model normalises them itself: give uint8, or 0 to 1"
        )


@contextmanager
def reusing(model: nn.Module, known: dict[str, Any], keep: bool) -> Iterator[dict[str, Any]]:
    """Inside the block, the `known` parts of a built-in model return their known outputs and do not run.

    With `keep`, the dict that is yielded is filled with what each part returns.
    """
    network, outputs = unwrapped(model), dict[str, Any]()

    def remember(name: str, part: nn.Module, inputs: Any, output: Any) -> None:
        outputs[name] = output

    with ExitStack() as stack:
        for name, output in known.items():
            part = network.get_submodule(name)
            part.forward = lambda *inputs, output=output: output
            stack.callback(delattr, part, "forward")
        if keep and isinstance(network, Network):
            # Skipping a layer that draws random links would hand its draws to the next one.
            draws = any(layer.routing.links == "random" for layer in own_layers(network).values())
            for name in ["stem"] if draws else ["stem", *network.stage_names]:
                stack.enter_context(network.get_submodule(name).register_forward_hook(partial(remember, name)))
        yield outputs
