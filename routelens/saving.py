"""Saving a set of result files together, so that they replace the earlier set whole and that set is kept."""

import filecmp
import json
import logging
import shutil
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from routelens.files import blamed_on, write_text

log = logging.getLogger("routelens")
EARLIER = "earlier"


class Saving:
    """Write to `staging` inside the block. At its end the files move to `folder`, and `written` lists them.

    Whatever they would replace, and the rest of what was last saved under `name`, moves to a numbered folder under
    `earlier`. With `overwrite`, or if nothing differs, it is deleted instead.
    """

    def __init__(self, folder: Path, name: str, overwrite: bool = False) -> None:
        self.folder, self.overwrite, self.listing = folder, overwrite, folder / f".{name}.files"
        self.written: list[Path] = []

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        with blamed_on(self.folder, Path(".saving-")):
            self.staging = Path(tempfile.mkdtemp(prefix=".saving-", suffix=".tmp", dir=self.folder))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._publish()
            elif isinstance(error, OSError) and error.filename:
                error.filename = str(error.filename).replace(str(self.staging), str(self.folder))
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)

    def _publish(self) -> None:
        files = sorted(
            (path for path in self.staging.rglob("*") if path.is_file()), key=lambda path: path.stat().st_mtime_ns
        )
        new = [path.relative_to(self.staging).as_posix() for path in files]
        old = [name for name in dict.fromkeys([*self._listed(), *new]) if (self.folder / name).is_file()]
        same = all(name in new and filecmp.cmp(self.folder / name, self.staging / name, shallow=False) for name in old)
        kept = None
        if not (same or self.overwrite):
            kept = next(path for number in count(1) if not (path := self.folder / EARLIER / str(number)).exists())
            log.info("Moved the earlier results to %s", kept)
        for name in old:
            _move(self.folder / name, kept / name) if kept else (self.folder / name).unlink()
            if "/" in name:
                with suppress(OSError):  # it still holds something
                    (self.folder / name).parent.rmdir()
        write_text(self.listing, json.dumps(new))
        self.written = [_move(self.staging / name, self.folder / name) for name in new]

    def _listed(self) -> list[str]:
        """The files last saved under this name. Names that lead out of the folder are ignored, for safety."""
        with suppress(OSError, ValueError, TypeError):
            names = json.loads(self.listing.read_bytes())
            return [name for name in names if (self.folder / name).resolve().is_relative_to(self.folder.resolve())]
        return []


def _move(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return source.replace(target)
