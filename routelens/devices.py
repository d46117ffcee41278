"""From what `--device` says to a device that is really there, and what that device can do."""

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from routelens.errors import InputError, first_line

log = logging.getLogger("routelens")


def find_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and _gpu_runs() else "cpu"
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(name))):
        raise InputError(f"unknown device {name!r}; choose from: auto, cpu, cuda, cuda:N")
    if match[0] == "cpu":
        return torch.device("cpu")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"there is no GPU for --device {name}: PyTorch {torch.__version__} sees {count or 'none'}")
    return torch.device("cuda", index)


@cache
def _gpu_runs() -> bool:
    """torch counts a GPU as available even if it was built without code for that generation."""
    try:
        return bool(torch.ones(2, device="cuda").sum())
    except (RuntimeError, AssertionError) as error:
        log.warning("Using the CPU, since this PyTorch cannot use the GPU: %s", first_line(error))
        return False


@cache
def why_not_compiled(device: torch.device) -> str:
    """Blank if `torch.compile` works there. It needs a C compiler and Python's headers, and on a GPU Triton."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each missing piece has an error of its own
        return first_line(error)
    return ""


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Whether the setting `precision` means bfloat16 there. Emulated, it is many times slower than float32."""
    if precision not in ("auto", "fastest"):
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "fastest" and device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def making_tensors_on(device: torch.device | None) -> AbstractContextManager[Any]:
    """For code that calls `torch.zeros` with no device, and so runs only where new tensors are made."""
    return nullcontext() if device is None or device.type == torch.get_default_device().type else device


@contextmanager
def true_float32() -> Iterator[None]:
    """By default, cuDNN's convolutions round float32 to ten bits, and may differ from one run to the next."""
    cudnn = torch.backends.cudnn
    try:
        before = cudnn.allow_tf32, cudnn.deterministic
    except RuntimeError:  # the user has chosen a precision through torch's newer settings
        yield
        return
    cudnn.allow_tf32, cudnn.deterministic = False, True
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.deterministic = before
