"""What every worker process does as it starts."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_SWAPPING = threading.Lock()


def end_with_parent() -> None:
    """A pool's workers would outlive a parent that was killed, and hold their memory and their locks."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def without_main_script() -> Iterator[None]:
    """Processes started inside do not run the user's script again, so it needs no `if __name__ == "__main__"`."""
    with _SWAPPING:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main
