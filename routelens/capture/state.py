"""Running a model for our own purposes without leaving a mark on it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from routelens.capture.discover.recorder import tensors_in


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Put back every attribute, parameter and buffer of the model, and the random generators."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    containers = [(x, x.copy()) for _, saved in attributes for x in saved.values() if isinstance(x, list | dict | set)]
    tensors = {id(x): x for x in tensors_in([saved for _, saved in attributes]) if not nn.parameter.is_lazy(x)}
    copies = [(tensor, tensor.data, tensor.detach().clone()) for tensor in tensors.values()]
    generators = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices={x.device for x in tensors.values() if x.is_cuda}):
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
        for container, contents in containers:
            container.clear()
            container.extend(contents) if isinstance(container, list) else container.update(contents)
        for tensor, data, values in copies:
            _restore(tensor, data, values)


def _restore(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    # Through .data, so that a graph that is waiting for its backward pass stays valid.
    if tensor.layout == torch.strided and not torch.equal(tensor, values):
        tensor.data = data.copy_(values)
