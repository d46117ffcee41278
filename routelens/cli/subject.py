"""The model and images that an analysis command's options name. Imports torch: load it late."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from routelens.capture import Recording
from routelens.cli.foreign import names_code, open_foreign
from routelens.data.batches import Batches
from routelens.data.catalogue import SOURCES
from routelens.data.dataset import Dataset, at_most
from routelens.data.sources import Data, find_data
from routelens.devices import find_device
from routelens.errors import InputError
from routelens.models import Network, Task
from routelens.models.checkpoint import load

log = logging.getLogger("routelens")


@dataclass
class Subject:
    model: nn.Module
    batches: Batches
    caption: str  # says in a line what was measured, for tables and figures


def open_subject(
    model: str,
    data: str | None = None,
    data_dir: Path | None = None,
    split: str = "test",
    limit: int | None = None,
    batch_size: int = 64,
    device: str = "auto",
    seed: int = 0,
    rotate: float | None = None,
    shift: int | None = None,
    must_run: bool = False,
    **foreign: Any,
) -> Subject:
    """`must_run` refuses a saved trace. `foreign` are the options of `open_foreign`."""
    if names_code(model) and not data:
        raise InputError("a model of your own names no data set; give --data")
    opened, described = open_model(model, device, seed, **foreign)
    if isinstance(opened, Recording):
        if must_run:
            raise opened.cannot_run()
        choices = {"data": data, "split": split != "test", "limit": limit, "rotate": rotate, "shift": shift}
        if given := [f"--{name}" for name, value in choices.items() if value]:
            raise InputError(f"{model} is a saved trace, whose images are fixed; leave out {' and '.join(given)}")
        return Subject(opened, StoredBatches(opened), described)

    if isinstance(opened, Network):
        source = _source(opened, data, data_dir)
        dataset, rows = _split(opened, source, split)
        task = opened.task
        # The test images are moved as they were in training's own tests, or as the newly named data set has it.
        usual = source.defaults if data else opened.info.get("settings", {})
    else:
        if split == "validation":
            raise InputError("only a checkpoint of `train --validation` has a validation split")
        source = find_data(str(data), data_dir)
        dataset = source.read("test" if split == "test" else "train", foreign.get("input_size"))
        _, channels, height, width = dataset.images.shape
        rows, task, usual = (
            np.arange(len(dataset)),
            Task(dataset.classes, (channels, height, width), width, "window"),
            {},
        )
    moves = task.moves(
        rotate=usual.get("test_rotate", 0.0) if rotate is None else rotate,
        shift=usual.get("test_shift", 0) if shift is None else shift,
    )
    batches = Batches(dataset, batch_size, at_most(rows, limit), moves, seed)
    torch.manual_seed(seed)
    name = source.name or source.path.name
    return Subject(opened, batches, f"{described}; {len(batches.rows):,} {split} images of {name}")


def open_model(model: str, device: str = "auto", seed: int = 0, **foreign: Any) -> tuple[nn.Module, str]:
    """What `--model` names, and a few words on it."""
    if names_code(model):
        torch.manual_seed(seed)
        weights = foreign.get("weights")
        described = f"{Path(model).name}, {weights.name if weights else 'untrained'}"
        return open_foreign(model, find_device(device), **foreign), described
    if Path(model).suffix == ".py":
        raise InputError(f"name the model's class too: --model {model}:Class")
    if given := [name for name, value in foreign.items() if value]:
        option = given[0].replace("_", "-").replace("-args", "-arg")
        raise InputError(f"--{option} is for --model FILE.py:Class, not for {model}")
    if Path(model).suffix == ".npz":
        recording = Recording(model)
        return recording, str(recording.index.get("caption", recording.path.name))
    network = load(model, find_device(device))
    if network.info.get("collapsed"):
        log.warning("%s is a collapsed run: it is hardly better than guessing", model)
    return network, _described(network)


def by_short_name(models: Iterable[str]) -> dict[str, str]:
    """Each of several `--model`s once, by its file's name where those differ."""
    distinct = list(dict.fromkeys(models))
    names = [Path(model).name.removesuffix(".pt") for model in distinct]
    return dict(zip(names if len(set(names)) == len(names) else distinct, distinct, strict=True))


class StoredBatches(Batches):
    """A trace keeps no images, only their places in the split."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.moved, self.batch_size = recording, None, 1

    @cached_property
    def rows(self) -> np.ndarray:  # type: ignore[override]
        first_count = self.recording.counts[:1] or None
        count = sum(len(next(iter(each.trace.values())).links[0]) for each in self.recording.stored(first_count))
        rows = self.recording.index.get("rows")
        return np.array(rows) if isinstance(rows, list) and len(rows) == count else np.arange(count)

    @property
    def dataset(self) -> Dataset:  # type: ignore[override]
        raise self.recording.cannot_run()


def _source(network: Network, data: str | None, data_dir: Path | None) -> Data:
    if data:
        return find_data(data, data_dir)
    if "settings" not in network.info:
        raise InputError("the checkpoint names no data set; give --data")
    name, path = network.info["settings"]["data"], Path(network.info["data_path"])
    if name in SOURCES:
        as_in_training = path.is_dir() and not data_dir
        return replace(find_data(path), name=name) if as_in_training else find_data(name, data_dir)
    if not path.exists():
        raise InputError(f"the model was trained on {path}, which is not there now; give --data")
    return find_data(path)


def _split(network: Network, source: Data, split: str) -> tuple[Dataset, np.ndarray]:
    settings: dict[str, Any] = network.info.get("settings", {})
    held_out_share = settings.get("validation", 0.0)
    if split == "validation" and not held_out_share:
        raise InputError("the model was trained without --validation, so it has no validation split")
    _, rows, columns = network.task.image_shape
    dataset = source.read("test" if split == "test" else "train", rows if rows == columns else None)
    network.task.check(dataset.images.shape)
    if split == "validation" and dataset.digest != network.info["data_digest"]:
        raise InputError(f"{source.path} is not what the model trained on, so its held-out images cannot be found")
    kept, held_out = dataset.partition(0.0 if split == "test" else held_out_share)
    return dataset.relabelled(network.task.classes), held_out if split == "validation" else kept


def _described(network: Network) -> str:
    routing = network.info["routing"]
    if not network.stage_names:
        return network.info["arch"]
    links = "" if routing["links"] == "routed" else f" with {routing['links']} links"
    return f"{network.info['arch']}, {routing['router']} routing{links}"
