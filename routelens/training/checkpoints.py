"""Routing over training, from the checkpoints of one run."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from routelens.errors import InputError
from routelens.training.monitor import Monitor
from routelens.training.own_model import load

Checkpoint = str | Path | nn.Module


def over_training(
    checkpoints: str | Path | Iterable[Checkpoint] | Mapping[int, Checkpoint],
    batches: Any,
    *,
    arch: Any = None,
    **options: Any,
) -> pd.DataFrame:
    """Measure how routing changed over training, from the checkpoints of one run.

    - `checkpoints`: a folder of checkpoints, a list of paths or models, or a dict of them by step. Only checkpoints
      from `train` know their step, so other models need the dict.
    - `batches`: the examples to measure on, as for `analyze`.
    - `arch`: the class of a model of your own, as for `load`.
    - `options`: those of `Monitor`.

    Returns the DataFrame that a `Monitor` would have made, with a row for each checkpoint.
    """
    listed = files_in(Path(checkpoints)) if isinstance(checkpoints, str | Path) else checkpoints
    by_step = listed.items() if isinstance(listed, Mapping) else ((None, each) for each in listed)
    models = ((step, load(each, arch=arch) if isinstance(each, str | Path) else each) for step, each in by_step)
    return monitor_of(models, batches, **options).table


def files_in(path: Path) -> list[Path]:
    """The checkpoints of a folder, or else that one file."""
    if not path.is_dir():
        return [path]
    if not (files := sorted(x for x in path.iterdir() if x.suffix in (".pt", ".pth", ".ckpt", ".safetensors"))):
        raise InputError(f"{path} holds no checkpoint")
    return files


def monitor_of(models: Iterable[tuple[int | None, Any]], batches: Any, **options: Any) -> Monitor:
    """A `Monitor` that has looked at each (step, model). Only one model is in memory at a time."""
    monitor = None
    for step, model in models:
        if step is None and not getattr(model, "info", {}).get("history"):
            raise InputError("only a checkpoint of `train` knows its step; give a dict such as {100: model}")
        step = model.info["history"][-1]["step"] if step is None else step
        monitor = monitor or Monitor(model, batches, **options)
        if any(row["step"] == step for row in monitor.rows):
            raise InputError(f"two of the checkpoints are from step {step}; give the checkpoints of one run, each once")
        monitor.model = model
        monitor.look(step)
    if monitor is None:
        raise InputError("there are no checkpoints to look at")
    order = sorted(range(len(monitor.rows)), key=lambda place: monitor.rows[place]["step"])
    monitor.rows, monitor.parents = [monitor.rows[x] for x in order], [monitor.parents[x] for x in order]
    return monitor
