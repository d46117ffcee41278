"""The files of one run. Its checkpoint appears only when training ends, so a failed run replaces nothing."""

import shutil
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
        """A file beside the checkpoint. Only .pt is dropped from its name, so that lr0.1 and lr0.01 stay apart."""
        return self.checkpoint.with_name(f"{self.checkpoint.name.removesuffix('.pt')}.{ending}")

    @property
    def progress(self) -> Path:
        """The checkpoint of an unfinished run, which also holds the optimiser's state."""
        return self.beside("partial.pt")

    @property
    def history(self) -> Path:
        return self.beside("history.csv")

    @property
    def steps(self) -> Path:
        """The folder of the checkpoints that were kept on the way."""
        return self.beside("steps")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        if self.checkpoint.is_dir():
            raise InputError(f"{self.checkpoint} is a folder; give a file, such as {self.checkpoint / 'ckpt.pt'}")
        with sole_writer(self.checkpoint):
            # Kept checkpoints beside an unfinished run are its own, put there just before it was killed.
            kept = [] if self.progress.exists() else _kept_in(self.steps)
            if (taken := [self.checkpoint] * self.checkpoint.exists() + kept) and not self.overwrite:
                raise InputError(f"{taken[0]} exists; choose another --out, or give --overwrite to replace it")
            for path in (self.checkpoint, self.progress):
                remove_leftovers(path)
            yield

    def read_progress(self) -> dict[str, Any]:
        return read_checkpoint(self.progress)

    def unfinished(self, model: Network) -> dict[str, Any] | None:
        """The saved progress of a run with the same settings and data, if there is any."""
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

    def keep(self, model: Network, step: int) -> None:
        for earlier in _kept_in(self.beside("partial.steps")) if step == 0 else ():
            earlier.unlink()
        save(model, self.beside("partial.steps") / f"step{step:07}.pt")

    def finish(self, model: Network) -> None:
        keeps, new = model.info["settings"]["keep_checkpoints"], _kept_in(self.beside("partial.steps"))
        for earlier in _kept_in(self.steps) if new or not keeps else ():
            earlier.unlink()
        if keeps and new:
            shutil.copytree(new[0].parent, self.steps, dirs_exist_ok=True)
        shutil.rmtree(self.beside("partial.steps"), ignore_errors=True)
        write_csv(pd.DataFrame(model.info["history"]), self.history)
        save(model, self.checkpoint)  # last, since a run that has its checkpoint is not resumed
        self.beside("partial.history.csv").unlink(missing_ok=True)
        self.progress.unlink()


def _kept_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step{'[0-9]' * 7}*.pt"))


def _identity(info: dict[str, Any]) -> dict[str, Any]:
    """What must be the same for a run to resume. Where its files lie does not count."""
    settings = info["settings"]
    if settings["entropy_weight"] and settings["entropy_schedule"] == "ramp":
        settings = {"plain_share": 0.0} | settings  # the ramps of version 0.1 began at once
    code = {f"the code of its {part}": info[key] for part in ("router", "model") if (key := f"{part}_digest") in info}
    return (
        settings
        | code
        | {"data": None, "the images": info["data_digest"], "init_from": Path(settings["init_from"] or "").name}
    )
