"""Each layer's output, averaged over positions, for any vision model."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from routelens.capture.calling import call
from routelens.capture.discover.recorder import tensors_in
from routelens.capture.live import LiveModel
from routelens.capture.wrappers import uncompiled
from routelens.data.batch import Batch
from routelens.errors import InputError, NotFinite, unknown
from routelens.models.inputs import Prepare
from routelens.models.network import Capsules
from routelens.models.parts import AsCapsules
from routelens.models.wrapping import named_modules, unwrapped
from routelens.routing import RoutingResult

OUTPUT = "output"  # the name of the model itself, as a layer
LISTS = nn.Sequential | nn.ModuleList | nn.ModuleDict
NO_LAYERS = nn.Identity | nn.Flatten | nn.Dropout | nn.Dropout2d | Prepare | AsCapsules


class LayerFeatures:
    """Call it on a batch of images for each layer's [batch, features], in the order in which the layers ran.

    `layers` are names of modules. By default they are the model's blocks, and the modules between them.
    """

    def __init__(self, model: LiveModel, layers: Sequence[str] = ()) -> None:
        self.model, self.asked = model, layers
        self.modules = {name or OUTPUT: module for name, module in named_modules(model.module)}
        for name in set(layers) - self.modules.keys():
            raise unknown("layer", name, self.modules)
        names = {id(module): name for name, module in self.modules.items()}
        blocks = {names[id(module)]: opened for module, opened in _blocks(unwrapped(model.module), whole_model=True)}
        self.opened = dict.fromkeys(layers, False) if layers else blocks
        self.batch_axes: dict[str, int] = {}

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        (batch,) = self.model.batches(images)
        if not self.batch_axes:
            self._find_layers(batch.take(torch.arange(min(2, len(batch)))))
        features: dict[str, Tensor] = {}

        def keep(name: str, module: str, output: Any) -> None:
            if name in self.batch_axes:  # at once, since the next layer may change the output in place
                features[name] = pooled(output, self.batch_axes[name])

        self._run(batch, keep)
        if features.keys() != self.batch_axes.keys() or any(len(each) != len(batch) for each in features.values()):
            raise InputError("the model's layers differ from one batch to the next; name some with --layer")
        for name, each in features.items():
            if not each.sum().isfinite():
                raise NotFinite(f"the output of layer {name!r} is not finite")
        return {name: each.cpu() for name, each in features.items()}

    def _find_layers(self, batch: Batch) -> None:
        seen: list[Tensor] = []

        def note(name: str, module: str, output: Any) -> None:
            tensor = _values(output)
            if tensor is None or (self.opened[module] and any(tensor is each for each in seen)):
                return  # a container that only hands on what one of its layers made
            seen.append(tensor)
            if len(batch) in tensor.shape[:2]:  # some transformers put the tokens first
                self.batch_axes[name] = tensor.shape.index(len(batch))

        self._run(batch, note)
        for name in self.asked if self.batch_axes or self.asked else [OUTPUT]:
            if name not in self.batch_axes:
                raise InputError(f"the layer {name!r} gave no tensor with a row for each image")

    def _run(self, batch: Batch, take: Callable[[str, str, Any], None]) -> None:
        calls = Counter[str]()

        def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            calls[name] += 1
            take(name if calls[name] == 1 else f"{name}#{calls[name]}", name, output)

        with self.model.running(batch), uncompiled(), ExitStack() as stack:
            for name in self.opened:
                stack.enter_context(self.modules[name].register_forward_hook(partial(hook, name)))
            call(self.model.module, batch, frozenset())


def _blocks(module: nn.Module, listed: bool = False, whole_model: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """Each module to watch, and whether its children are watched too. An item of a list is a block, and stays whole."""
    children = [unwrapped(child) for child in module.children()]
    only_a_list = len(children) == 1 and isinstance(children[0], LISTS)
    holds_a_list = any(isinstance(each, LISTS) for each in module.modules())
    opened = whole_model or isinstance(module, LISTS) or only_a_list or (holds_a_list and not listed)
    if not isinstance(module, NO_LAYERS):
        yield module, opened
    for child in children if opened else ():
        yield from _blocks(child, listed=isinstance(module, LISTS))


def _values(output: Any) -> Tensor | None:
    if isinstance(output, tuple) and output and isinstance(output[0], Capsules):
        output = output[0]
    if isinstance(output, RoutingResult | Capsules):
        return output.outputs
    return next((each for each in tensors_in(output) if each.is_floating_point() and each.ndim), None)


def pooled(output: Any, batch_axis: int = 0) -> Tensor:
    """[batch, features]: the mean over the grid or the tokens, so that nothing is left of where a feature was."""
    values: Any = _values(output)
    values = values.movedim(batch_axis, 0)
    shape = values.shape
    if isinstance(output[0] if type(output) is tuple else output, RoutingResult | Capsules):
        axes = list(range(1, len(shape) - 2))
    elif len(shape) > 3:  # the images are square, so the grid is two axes of one length
        first = next((axis for axis in (len(shape) - 2, 1, 2) if shape[axis] == shape[axis + 1]), len(shape) - 2)
        axes = [first, first + 1]
    else:
        axes = [1] if len(shape) == 3 else []
    return (values.mean(axes, dtype=torch.float32) if axes else values.float().clone()).reshape(len(values), -1)
