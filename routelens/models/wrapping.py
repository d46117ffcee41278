"""Seeing through the modules that only wrap a model, so that its layers keep their names."""

from collections.abc import Iterator

from torch import nn


class Wrapper(nn.Module):
    module: nn.Module


def wrappings(model: nn.Module) -> list[nn.Module]:
    """The wrappers around a model from the outermost inwards, and then the model itself."""
    if isinstance(model, Wrapper | nn.DataParallel | nn.parallel.DistributedDataParallel):
        return [model, *wrappings(model.module)]
    return [model, *wrappings(model.get_submodule("_orig_mod"))] if "_orig_mod" in model._modules else [model]


def unwrapped(model: nn.Module) -> nn.Module:
    return wrappings(model)[-1]


def undistributed(model: nn.Module) -> nn.Module:
    """The model inside `DistributedDataParallel`, whose forward pass would wait for the other processes."""
    distributed = [each for each in wrappings(model) if isinstance(each, nn.parallel.DistributedDataParallel)]
    return distributed[-1].module if distributed else model


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `nn.Module.named_modules`, but with the names that the layers have when nothing wraps them."""
    seen: set[int] = set()
    waiting = [("", model)]
    while waiting:
        name, module = waiting.pop()
        module = unwrapped(module)
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = [(key, child) for key, child in module._modules.items() if child is not None]
            waiting += [(f"{name}.{key}" if name else key, child) for key, child in reversed(children)]
