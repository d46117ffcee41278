"""What a torch call is named, and which line and module of the model made it."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from routelens.capture.discover.operations import Site

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
LIBRARIES = (_TORCH, f"{Path(__file__).parents[2]}{os.sep}")
_NOT_MODULES = (_TORCH, f"{Path(__file__).parent}{os.sep}")


@lru_cache(maxsize=4096)
def described(func: Any) -> tuple[str | None, bool]:
    """Its name without underscores, and whether it writes to its first argument. No name if it makes no tensor."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property
        name = getattr(func.__self__, "__name__", "")
        return name if name in ("T", "mT", "H", "mH", "data", "real", "imag") else None, False
    if name in ("size", "dim", "numel", "__len__", "__bool__", "item", "is_floating_point", "is_contiguous"):
        return None, False
    if name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"):
        return name[3:-2], True
    in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return name.strip("_"), in_place


def calling_line() -> Site:
    """The innermost line of the model's own code."""
    frame = sys._getframe(2)
    while _is_library(frame.f_code.co_filename) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def calling_module(names: dict[int, str]) -> str:
    """From the stack and not from hooks, which do not fire when a parent calls `.forward` itself."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_argcount and not frame.f_code.co_filename.startswith(_NOT_MODULES):
            name = names.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
            if name is not None:
                return name
        frame = frame.f_back
    return ""


@lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    return file.startswith(LIBRARIES) or Path(file).parent.name == "einops"
