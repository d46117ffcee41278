"""From what `--device` says to a device that is really there, and what that device can do."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

from routelens.errors import InputError, JobError, first_line

log = logging.getLogger("routelens")
T = TypeVar("T")
APPLE = "mps"
GPUS = ("cuda", APPLE)
ALSO_ON_CPU = "This happened on the CPU, after a failure on Apple's GPU."
_asked_for = ContextVar("asked_for", default="")  # the device that `or_on_cpu` was given, during its first try


def find_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = next((kind for kind in GPUS if torch.get_device_module(kind).is_available() and _runs(kind)), "cpu")
    if str(name) == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(rf"({'|'.join(GPUS)})(?::([0-9]+))?", str(name))):
        raise InputError(f"unknown device {name!r}; choose from: auto, cpu, cuda, cuda:N, mps")
    index, count = int(match[2] or 0), torch.get_device_module(match[1]).device_count()
    if index >= count:
        raise InputError(f"there is no GPU for --device {name}: {_why_absent(match[1], count)}; use --device cpu")
    if match[1] == "cuda":
        _note_missing_triton()
    return torch.device(match[1], index)


def _why_absent(kind: str, count: int) -> str:
    if count:
        return f"PyTorch sees {count}, numbered from 0"
    if kind == APPLE and sys.platform != "darwin":
        return "mps is Apple's GPU, and needs a Mac"
    if kind == "cuda" and not torch.backends.cuda.is_built():
        build = "has no CUDA on a Mac" if sys.platform == "darwin" else "is a CPU-only build"
        return f"PyTorch {torch.__version__} {build}"
    return f"PyTorch {torch.__version__} sees none"


@cache
def _note_missing_triton() -> None:
    if find_spec("triton") is None:
        log.warning("Routing with the plain loop, since the GPU's faster kernels need Triton, which is not installed")


@cache
def _runs(kind: str) -> bool:
    """torch counts a GPU as available even if it was built without code for that generation."""
    try:
        return bool(torch.ones(2, device=kind).sum())
    except (RuntimeError, AssertionError) as error:
        log.warning("Using the CPU, since this PyTorch cannot use the GPU: %s", first_line(error))
        return False


def or_on_cpu(work: Callable[[str], T], device: str) -> T:
    """`work(device)`, done again on the CPU if "auto" took Apple's GPU and torch failed there.

    That GPU lacks float64 and some operators, and only running a model shows whether it needs them.
    """
    before = _asked_for.set(device)
    try:
        return work(device)
    except Exception as error:
        if not is_retried_on_cpu(error):
            raise
        log.warning("Trying the CPU, since this failed on Apple's GPU: %s", first_line(_first_cause(error)))
    finally:
        _asked_for.reset(before)
    try:
        return work("cpu")
    except Exception as error:
        error.add_note(ALSO_ON_CPU)
        raise


def is_retried_on_cpu(error: Exception) -> bool:
    """Whether an `or_on_cpu` around the caller would answer this error by starting again on the CPU."""
    cause = _first_cause(error)
    may_be_torch = isinstance(cause, RuntimeError | TypeError) and not isinstance(cause, JobError)
    is_new = ALSO_ON_CPU not in getattr(error, "__notes__", ())
    return _asked_for.get() == "auto" and may_be_torch and is_new and find_device().type == APPLE


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def in_float64(values: Tensor) -> Tensor:
    """On their own device, or on the CPU if that is Apple's GPU, which has no float64."""
    return (values.cpu() if values.device.type == APPLE else values).double()


def free_memory(device: torch.device) -> int:
    """A GPU's, in bytes."""
    if device.type == APPLE:
        return torch.get_device_module(device).recommended_max_memory()
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The host does not wait for the copy, except to Apple's GPU, for which torch cannot pin memory."""
    if tensor.device == device or device.type == APPLE:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def forked_generators(devices: Iterable[torch.device]) -> Iterator[Callable[[int], None]]:
    """Put torch's generators for the CPU and these devices back afterwards. It gives a function that seeds them."""
    gpus = list({device for device in devices if device.type in GPUS})

    def set_seed(seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            module = torch.get_device_module(gpu)
            (module.default_generators[gpu.index] if gpu.type == "cuda" else module).manual_seed(seed)

    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        yield set_seed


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
    return precision == "fastest" and device.type == "cpu" and _cpu_has_bfloat16()


def _cpu_has_bfloat16() -> bool:
    is_allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY may rule it out
    return is_allowed and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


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
