"""Writing files so that an interruption, or a second run, never damages a good one."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from routelens.errors import InputError


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """A binary file that takes the name `path` only once it is whole. `durable` also outlasts a power cut."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with blamed_on(path, temporary), temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def write_text(path: Path, text: str) -> Path:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
    return path


def remove_leftovers(path: Path) -> None:
    """Delete the temporary files that interrupted writes of `path` left. Only its sole writer may call this."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.tmp"):
        leftover.unlink()


@contextmanager
def sole_writer(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Refuse to go on, or `wait`, while another process is writing `path`. The claim ends with the process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        with blamed_on(path.parent, lock_path):
            claim = FileLock(lock_path).acquire(blocking=wait)
    except Timeout:
        raise InputError(f"another run is writing {path}; wait for it, or choose another --out") from None
    with claim:
        try:
            yield
        finally:
            if not wait:  # those who wait have it open, and would lock a file that is gone
                with suppress(OSError):  # Windows cannot remove a file that is open
                    lock_path.unlink()


@contextmanager
def blamed_on(path: Path, hidden: Path) -> Iterator[None]:
    """Make an `OSError` name `path`, where it would name no file or only our `hidden` temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and Path(error.filename or hidden).name.startswith(hidden.name):
            error.filename = str(path)
        raise


def shareable_path(file: str) -> str:
    """From the working folder, or else the file's name alone, so that results do not give away the user's folders."""
    path, here = Path(file), Path.cwd()
    if not path.is_absolute():
        return file
    return path.relative_to(here).as_posix() if path.is_relative_to(here) and here != here.parent else path.name
