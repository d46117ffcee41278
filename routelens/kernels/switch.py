"""Which tensors the kernels may be given, and the switch that turns them off."""

import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., Any])

enabled = os.environ.get("ROUTELENS_KERNELS") != "0"
route_is_watched = False
# Wrong machine code can end the process before any check sees it, so ours runs only where it has been tested.
TESTED = (sys.platform, platform.machine()) == ("linux", "x86_64") or os.environ.get("ROUTELENS_KERNELS") == "1"
INSTALLED = {"cpu": TESTED and find_spec("llvmlite") is not None, "cuda": find_spec("triton") is not None}
SMALLEST = {"cpu": 2**18, "cuda": 2**16}  # vote elements; with fewer, the loop is done long before a kernel compiles
WIDEST = 2048  # outputs · dim, which must fit in registers or near them


@contextmanager
def kernels(on: bool) -> Iterator[None]:
    """`with kernels(False): ...` routes with the plain loop, as ROUTELENS_KERNELS=0 does for a whole process."""
    global enabled
    before, enabled = enabled, on
    try:
        yield
    finally:
        enabled = before


@contextmanager
def routing_by_loop() -> Iterator[None]:
    """Calls of `routelens.route` use no kernel, so that their steps can be watched. Capsule layers still do."""
    global route_is_watched
    before, route_is_watched = route_is_watched, True
    try:
        yield
    finally:
        route_is_watched = before


def untraced(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def allows(tensor: Tensor) -> bool:
    single_or_half = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return enabled and INSTALLED.get(tensor.device.type, False) and single_or_half and is_plain(tensor)


def suits(votes: Tensor) -> bool:
    """Of votes [..., outputs, dim]. It goes by the call alone, never by timing, so that runs repeat bit for bit."""
    return (
        allows(votes) and votes.numel() >= SMALLEST[votes.device.type] and votes.shape[-2] * votes.shape[-1] <= WIDEST
    )


def is_plain(tensor: Tensor) -> bool:
    """False under torch.func, forward-mode differentiation, tracing and export, which need ordinary operators."""
    if torch.compiler.is_compiling():
        return not torch.compiler.is_exporting()
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return type(tensor) in (Tensor, torch.nn.Parameter) and not transformed and not torch.jit.is_tracing()
