"""Running a module once more than its caller asked, without leaving a trace of that."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from routelens.capture.state import preserved as trying_out

__all__ = ["copied", "trying_out"]


class _Cloning(TorchFunctionMode):
    """Torch refuses a deep copy of a tensor that has a gradient history. A clone keeps that history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copied(arguments: Any, model: nn.Module) -> Any:
    """Arguments that the model may change, as it does a cache of keys and values."""
    shared = {id(each): each for each in (*model.modules(), *model.parameters())}
    with _Cloning():
        return deepcopy(arguments, shared)
