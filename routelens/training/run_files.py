"""The files of one run. Its checkpoint appears only when training ends, so a failed run replaces nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from routelens.csv_files import write_csv
from routelens.errors import InputError
from routelens.files import remove_leftovers, sole_writer
from routelens.models import Network
from routelens.models.checkpoint import read_checkpoint, save


@dataclass(frozen=True)
class RunFiles:
    checkpoint: Path
    overwrite: bool = False

    def beside(self, ending: str) -> Path:
        """Only .pt is dropped from the name, so that runs named lr0.1 and lr0.01 share no file."""
        return self.checkpoint.with_name(f"{self.checkpoint.name.removesuffix('.pt')}.{ending}")

    @property
    def progress(self) -> Path:
        """A checkpoint too, with the optimiser's state. It exists while the run is unfinished."""
        return self.beside("partial.pt")

    @property
    def history(self) -> Path:
        return self.beside("history.csv")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        if self.checkpoint.is_dir():
            raise InputError(f"{self.checkpoint} is a folder; give a file, such as {self.checkpoint / 'ckpt.pt'}")
        with sole_writer(self.checkpoint):
            if self.checkpoint.exists() and not self.overwrite:
                raise InputError(f"{self.checkpoint} exists; choose another --out, or give --overwrite to replace it")
            for path in (self.checkpoint, self.progress):
                remove_leftovers(path)
            yield

    def read_progress(self) -> dict[str, Any]:
        return read_checkpoint(self.progress)

    def unfinished(self, model: Network) -> dict[str, Any] | None:
        """The saved progress of this very run, if there is any."""
        if not self.progress.exists():
            return None
        saved = self.read_progress()
        ours, theirs = _identity(model.info), _identity(saved["info"])
        differing = [name for name in ours if name in theirs and ours[name] != theirs[name]]
        if not differing:
            return saved
        if self.overwrite or saved["progress"]["step"] == 0:
            return None
        raise InputError(
            f"{self.progress} is an unfinished run that differs in {', '.join(differing)}; repeat its settings "
            "to resume it, choose another --out, or give --overwrite to discard it"
        )

    def save_progress(self, model: Network, state: dict[str, Any]) -> None:
        save(model, self.progress, progress=state)
        if model.info["history"]:
            write_csv(pd.DataFrame(model.info["history"]), self.beside("partial.history.csv"))

    def finish(self, model: Network) -> None:
        write_csv(pd.DataFrame(model.info["history"]), self.history)
        save(model, self.checkpoint)  # last, since a run that has its checkpoint is not resumed
        self.beside("partial.history.csv").unlink(missing_ok=True)
        self.progress.unlink()


def _identity(info: dict[str, Any]) -> dict[str, Any]:
    """What must be the same for a run to resume. Where its files lie does not count."""
    settings = info["settings"]
    code = {"the code of its router": info["router_digest"]} if "router_digest" in info else {}
    return (
        settings
        | code
        | {"data": None, "the images": info["data_digest"], "init_from": Path(settings["init_from"] or "").name}
    )
