"""Keeping freed memory, so that a training step does not fault its large tensors in again page by page."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
USUAL = {M_MMAP_MAX: 65536, M_TRIM_THRESHOLD: 128 * 1024}  # from mallopt(3)

_keeping = False


def keep_freed_memory(keep: bool = True) -> None:
    """Make glibc reuse large blocks. This affects the whole process, so only a program's entry point may ask for it.

    Kept blocks fragment, which adds to the peak. `keep=False` undoes an earlier call, if there was one.
    """
    global _keeping
    if keep != _keeping and platform.libc_ver()[0] == "glibc":
        for option, value in ({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1} if keep else USUAL).items():
            ctypes.CDLL(None).mallopt(option, value)
        _keeping = keep


def return_freed_memory() -> None:
    """Have glibc hand back the free blocks that lie between live ones, which it otherwise keeps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
