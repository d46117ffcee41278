"""The model and data that a command's options name. Imports torch: load it late."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from routelens.analyses.figures import MOST_GROUPS
from routelens.capture.recording import Recording, cannot_run
from routelens.cli.foreign import open_foreign
from routelens.cli.hugging_face import PREFIX, HuggingFaceModel
from routelens.data.batches import Batches
from routelens.data.catalogue import SOURCES
from routelens.data.dataset import at_most
from routelens.data.generated import is_generated
from routelens.data.images import read_image, resize
from routelens.data.sources import FoundData, find_data, last_seen_at
from routelens.data.text import Texts
from routelens.devices import find_device
from routelens.errors import InputError
from routelens.training.own_model import is_own_checkpoint, load
from routelens.user_code import names_code

log = logging.getLogger("routelens")
REFERENCE_IMAGES = 256
USUAL_PASSAGES = 64  # where a command limits its images, since a passage is far more work


@dataclass
class Subject:
    """The model that a command analyses, and its data."""

    model: nn.Module
    batches: Batches | None = None  # a saved trace brings its own
    source: FoundData | None = None
    size: int | None = None  # at which a folder's images are read

    @property
    def images(self) -> Batches:
        if self.batches is None:
            raise cannot_run(self.model.path)
        return self.batches

    @property
    def texts(self) -> Texts | None:
        return self.batches.dataset if self.batches and isinstance(self.batches.dataset, Texts) else None

    @property
    def has_file_groups(self) -> bool:
        """Whether the data is a folder of texts, few enough to compare without being asked."""
        return self.texts is not None and 1 < len(self.texts.files) <= MOST_GROUPS

    def set_reference_aside(self) -> Batches | None:
        """Reference examples for the interventions, from the training split.

        If that split is the one being scored, or there is none, some examples are taken out of `batches` instead.
        """
        if self.batches is None or self.source is None:
            return None
        scored, dataset = self.batches, self.batches.dataset
        if dataset.split != "train":
            with suppress(InputError):
                training = replace(self.source.read("train", self.size), moves=dataset.moves)
                kept, _ = training.partition(_settings(self.model).get("validation", 0.0))
                return Batches(training, scored.batch_size, at_most(kept, REFERENCE_IMAGES))
        rows = at_most(scored.rows, min(REFERENCE_IMAGES, len(scored.rows) // 4))
        if not len(rows):
            return None
        log.info(
            "%d of the examples are not scored: they supply the links of the matched, frozen and shuffled "
            "interventions",
            len(rows),
        )
        scored.rows = scored.rows[~np.isin(scored.rows, rows)]
        return Batches(dataset, scored.batch_size, rows)

    def chosen_images(self, files: tuple[Path, ...], rows: tuple[int, ...] = ()) -> dict[str, Tensor | Batches]:
        """The images [channels, rows, columns] of those `files` and `rows`, by title. By default, the first row."""
        if self.texts:
            raise InputError("a parse tree needs a model of images, and this one reads text")
        dataset = self.images.dataset
        images: dict[str, Tensor | Batches] = {}
        for file in files:
            if not dataset.holds_images:
                raise InputError(f"{dataset.name} holds sets of parts, which no image file does; give --index")
            channels, height, width = dataset[0][0].shape
            pixels = torch.from_numpy(resize(read_image(file), height, width).copy()).permute(2, 0, 1) / 255
            if channels not in (1, 3):
                raise InputError(f"the model's images have {channels} channels, which no image file has; give --index")
            title = os.path.relpath(file, os.path.commonpath([each.absolute().parent for each in files]))
            images[title] = pixels if channels == 3 else pixels.mean(0, keepdim=True)
        for row in rows or ([] if files else [0]):
            if row >= len(dataset):
                raise InputError(f"--index {row} is beyond the split, whose examples are 0..{len(dataset) - 1}")
            title = f"{'image' if dataset.holds_images else 'scene'} {row}"
            images[title] = Batches(dataset, rows=[row]) if dataset.parents else dataset[row][0]
        return images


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
    usual_limit: int | None = None,
    context: int | None = None,
    **foreign: Any,
) -> Subject:
    """Open the model and its data. `usual_limit` is the default `limit`, and `foreign` goes to `open_foreign`."""
    if (weights := foreign.get("weights")) and names_code(model) and not weights.exists():
        raise InputError(f"no checkpoint at {weights}")
    if (names_code(model) or model.startswith(PREFIX)) and not data and not is_own_checkpoint(weights):
        raise InputError("a model of your own names no data set; give --data")
    opened = open_model(model, device, seed, **foreign)
    of_images = {"split": split != "test", "rotate": rotate, "shift": shift}
    if isinstance(opened, Recording):
        _refuse(
            f"{model} is a saved trace, whose examples are fixed", data=data, limit=limit, context=context, **of_images
        )
        return Subject(opened)
    if isinstance(opened, HuggingFaceModel) and opened.reads_text and data:
        _refuse(f"{model} reads text", **of_images)
        texts = opened.texts(data, context)
        rows = at_most(np.arange(len(texts)), limit or (usual_limit and min(usual_limit, USUAL_PASSAGES)))
        return Subject(opened, Batches(texts, batch_size, rows))
    _refuse(f"{model} reads no text", context=context)

    settings, task = _settings(opened), getattr(opened, "task", None)
    if split == "validation" and not settings.get("validation"):
        raise InputError("the model was not trained with `train --validation`, so it has no validation split")
    source = find_data(data, data_dir) if data else _trained_on(opened, data_dir)
    size = foreign.get("input_size") or (task and len(set(task.image_shape[1:])) == 1 and task.image_shape[1]) or None
    dataset = replace(source.read("test" if split == "test" else "train", size), split=split).moved(seed=seed)
    if split == "validation":
        if dataset.digest != opened.info["data_digest"]:  # type: ignore[index]
            raise InputError(
                f"{source.path} is not what the model trained on, so its held-out examples cannot be found"
            )
        dataset = source.as_tested(dataset)
    if not data and split != "train":  # a checkpoint's own data is moved as it was in training's tests
        rotate = settings["test_rotate"] if rotate is None else rotate
        shift = settings["test_shift"] if shift is None else shift
    dataset = task.tested_on(dataset, rotate, shift) if task else dataset.moved(rotate=rotate, shift=shift)
    kept, held_out = dataset.partition(0.0 if split == "test" else settings.get("validation", 0.0))
    rows = at_most(held_out if split == "validation" else kept, limit or usual_limit)
    return Subject(opened, Batches(dataset, batch_size, rows), source, size)


def without_data_options(inputs: dict[str, Any]) -> dict[str, Any]:
    """Of the keywords of `open_subject`, those that `open_model` takes."""
    of_data = ("data", "data_dir", "split", "limit", "batch_size", "rotate", "shift", "context")
    return {name: value for name, value in inputs.items() if name not in of_data}


def open_model(model: str, device: str = "auto", seed: int = 0, **foreign: Any) -> nn.Module:
    """What `--model` names."""
    arch = None
    if names_code(model) and is_own_checkpoint(foreign.get("weights")):  # it knows all that the other options say
        arch, model = model, str(foreign.pop("weights"))
    if names_code(model):
        torch.manual_seed(seed)
        return open_foreign(model, find_device(device), **foreign)
    arguments = foreign.pop("model_args", None) if model.startswith(PREFIX) else None
    if Path(model, "config.json").is_file():
        raise InputError(f"{model} is a Hugging Face folder; write --model {PREFIX}{model}")
    if Path(model).suffix == ".py":
        raise InputError(f"name the model's class too: --model {model}:Class")
    if given := [name for name, value in foreign.items() if value]:
        option = given[0].replace("_", "-").replace("-args", "-arg")
        known = f"{model} says how its model is built and fed; leave out --{option}"
        raise InputError(known if arch else f"--{option} is for --model FILE.py:Class, not for {model}")
    if model.startswith(PREFIX):
        return HuggingFaceModel(model.removeprefix(PREFIX), arguments or {}).to(find_device(device))
    if Path(model).suffix == ".npz":
        return Recording(model)
    network = load(model, find_device(device), arch=arch)
    if network.info.get("collapsed"):
        log.warning("%s is a collapsed run: it is hardly better than guessing", model)
    return network


def by_short_name(models: Iterable[str]) -> dict[str, str]:
    """Each of several `--model`s once, by its file's name where those differ."""
    distinct = list(dict.fromkeys(models))
    names = [Path(model).name.removesuffix(".pt") for model in distinct]
    return dict(zip(names if len(set(names)) == len(names) else distinct, distinct, strict=True))


def _refuse(why: str, **options: Any) -> None:
    if given := [f"--{name}" for name, value in options.items() if value]:
        raise InputError(f"{why}; leave out {' and '.join(given)}")


def _settings(model: nn.Module) -> dict[str, Any]:
    """The settings that a checkpoint was trained with."""
    return getattr(model, "info", {}).get("settings", {})


def _trained_on(network: Any, data_dir: Path | None) -> FoundData:
    if not (name := _settings(network).get("data")):
        raise InputError("the checkpoint names no data set; give --data")
    path = Path(network.info["data_path"]) if "data_path" in network.info else last_seen_at(network.info["data_digest"])
    is_there = path is not None and path.exists()
    if is_generated(name):
        return find_data(name, data_dir or (path if is_there else None))
    if name in SOURCES:
        return replace(find_data(path), name=name) if path and is_there and not data_dir else find_data(name, data_dir)
    if not is_there:
        raise InputError(f"the model was trained on {path}, which is not there now; give --data")
    return find_data(Path(name))
