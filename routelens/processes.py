"""What every worker process does as it starts."""

import multiprocessing
import os
import threading


def end_with_parent() -> None:
    """A pool's workers would outlive a parent that was killed, and hold their memory and their locks."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
