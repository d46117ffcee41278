"""Running a model for our own purposes without leaving a mark on it."""

import math
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from routelens.capture.discover.recorder import tensors_in
from routelens.devices import forked_generators

Attributes = dict[tuple[nn.Module, str], Any]


class ModelState:
    """A model's attributes, and copies of its tensors up to `most_bytes`, to be put back after it has run."""

    def __init__(self, model: nn.Module, most_bytes: float = math.inf) -> None:
        # A lazy module must keep what its first call makes of it.
        modules = [each for each in model.modules() if not any(map(nn.parameter.is_lazy, each.parameters(False)))]
        self.attributes = [(module, dict(vars(module))) for module in modules]
        values = [value for _, saved in self.attributes for value in saved.values()]
        self.containers = [(each, each.copy()) for each in values if isinstance(each, list | dict | set)]
        tensors = {id(x): x for x in tensors_in(values) if x.layout == torch.strided and not x.is_meta}
        self.copies: list[tuple[Tensor, Tensor, Tensor | None]] = []
        # What a forward pass changes is nearly always small, and no trained weight.
        for tensor in sorted(
            tensors.values(), key=lambda each: (each.nbytes > 2**20 and each.requires_grad, each.nbytes)
        ):
            most_bytes -= tensor.nbytes
            self.copies.append((tensor, tensor.data, tensor.detach().clone() if most_bytes >= 0 else None))

    def restore(self) -> Attributes:
        """Put the model back as it was, and return the attributes that it had gained."""
        gained: Attributes = {}
        for module, saved in self.attributes:
            gained |= {(module, name): vars(module).pop(name) for name in vars(module).keys() - saved.keys()}
            vars(module).update(saved)
        for container, contents in self.containers:
            if container or contents:
                container.clear()
                container.extend(contents) if isinstance(container, list) else container.update(contents)
        for tensor, data, values in self.copies:
            # Through .data, so that a graph that is waiting for its backward pass stays valid.
            if values is not None and not torch.equal(data, values):
                data.copy_(values)
            if not tensor.is_set_to(data):
                tensor.data = data
        return gained


@contextmanager
def own_randomness(devices: Iterable[torch.device], seed: int | None = None) -> Iterator[None]:
    """Random numbers drawn inside the block, from `seed` if there is one, are not taken from the caller's."""
    before = random.getstate(), np.random.get_state()
    try:
        with forked_generators(devices) as set_seed:
            if seed is not None:
                set_seed(seed)
                random.seed(seed)
                np.random.seed(seed)
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Put back every attribute, parameter and buffer of the model, and the random generators."""
    state = ModelState(model)
    try:
        with own_randomness(tensor.device for tensor, *_ in state.copies):
            yield
    finally:
        state.restore()
