"""Running a `PhotoSwapper` in each of several processes. Threads would queue at dlib's landmark predictor."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import Any

import cv2

from routelens.errors import JobError
from routelens.parts.photo import PhotoSwapper
from routelens.processes import end_with_parent, without_main_script

PHOTOS_PER_TASK = 16

# Like `map`, for a method of PhotoSwapper.
MethodMap = Callable[..., Iterator[Any]]

_swapper: PhotoSwapper | None = None  # one for each worker process


@contextmanager
def swappers(build: Callable[[], PhotoSwapper], workers: int) -> Iterator[MethodMap]:
    """Yield a `map` that calls a method of the swappers which `build` makes, one in each of `workers` processes."""
    if workers == 1:
        swapper = build()
        yield lambda method, *columns: map(partial(method, swapper), *columns)
        return

    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer=_start_worker)

    def run(method: Callable[..., Any], *columns: Iterable[Any]) -> Iterator[Any]:
        with without_main_script(), _huge_pages_for_new_processes():  # the pool starts its workers as tasks arrive
            return pool.map(partial(_call, build, method), *columns, chunksize=PHOTOS_PER_TASK)

    try:
        yield run
    except BrokenProcessPool:
        raise JobError("a worker process died, perhaps for lack of memory; run again with fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _huge_pages_for_new_processes() -> Iterator[None]:
    """The predictor jumps about a 100 MB model, and takes a third less time on huge pages. Only glibc reads this."""
    if "GLIBC_TUNABLES" in os.environ:  # the user's own choice
        yield
        return
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    try:
        yield
    finally:
        del os.environ["GLIBC_TUNABLES"]


def _call(build: Callable[[], PhotoSwapper], method: Callable[..., Any], *arguments: Any) -> Any:
    global _swapper
    _swapper = _swapper or build()  # not in the initializer, whose errors never reach the parent
    return method(_swapper, *arguments)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    cv2.setNumThreads(1)
    end_with_parent()
