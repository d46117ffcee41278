"""No kernel is relied on before it has been checked on the device where it will run."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from routelens.routing.kernels.form import Form

log = logging.getLogger("routelens")
TOLERANCE = 1e-4  # of the largest value; results stored in half precision may also be off by their own rounding

_verdicts: dict[tuple[Any, ...], bool] = {}


def passes(check: Callable[..., None], device: torch.device, form: Form, *more: Any) -> bool:
    """Whether `check(device, form, *more)` raises nothing. It runs once in a process, and a failure is logged."""
    key = (check, device, form, *more)
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # a check reads values back, which the recording of a CUDA graph forbids
        # A new thread has none of the caller's modes: no_grad, autocast, tracing.
        with ThreadPoolExecutor(1) as thread:
            failure = thread.submit(_on_this_thread, check, device, form, *more).exception()
        if isinstance(failure, torch.OutOfMemoryError):
            raise failure  # not the kernel's fault, and the loop would need more
        if failure is not None:
            log.warning("Routing with the plain loop, as the kernel for %s failed on %s: %s", form, device, failure)
        _verdicts[key] = failure is None
    return _verdicts[key]


def _on_this_thread(check: Callable[..., None], *arguments: Any) -> None:
    """Under reentrant checkpointing, autograd's thread for the device is the one that waits for this check."""
    with torch.autograd.set_multithreading_enabled(False):
        check(*arguments)


def require_close(found: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float | None = None) -> None:
    for name, right in expected.items():
        error = float((found[name] - right).detach().abs().max() / right.detach().abs().max().clamp_min(1e-3))
        if not error <= (tolerance or TOLERANCE) + torch.finfo(found[name].dtype).eps:
            raise ArithmeticError(f"{name} off by {error:.1e}")
