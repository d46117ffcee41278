"""From what the user asked for to complete settings, data and a new model."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from routelens.analyses.analysis import find_analysis
from routelens.data.classes import ModelClasses
from routelens.data.dataset import Dataset, at_most
from routelens.data.sources import FoundData, find_data, is_named
from routelens.data.transforms import unit_range
from routelens.errors import InputError
from routelens.models import Network, Task, build
from routelens.models.checkpoint import read_checkpoint
from routelens.models.registry import Architecture, find_architecture
from routelens.routing import Routing
from routelens.settings import FIELDS, Settings
from routelens.training.own_model import build_own
from routelens.user_code import find_name, names_code, source_file

log = logging.getLogger("routelens")
ARCHITECTURE_OPTIONS = (
    "stem",
    "capsule_layers",
    "regroup",
    "unsquashed",
    "weight_std",
    "decoder",
    "class_gain",
    "readout",
)
IMAGE_SETTINGS = ("size", "fit", "mean", "std", "flip", "shift", "rotate", "jitter", "test_shift", "test_rotate")


@dataclass(frozen=True)
class Rows:
    """Some rows of a data set, without a copy of their images."""

    dataset: Dataset
    rows: np.ndarray


def complete(asked: dict[str, Any], data_dir: str | Path | None) -> tuple[Settings, FoundData]:
    """Check what was `asked`, find the data, and fill in the defaults."""
    plain = Settings(**asked)
    (find_name if names_code(plain.arch) else find_architecture)(plain.arch)  # refuse wrong names before any download
    routing_of(plain)
    for name in plain.record:
        find_analysis(name)
    data = find_data(plain.data, data_dir)
    return replace(completed(asked, data), data=plain.data if is_named(plain.data) else str(data.path)), data


def completed(asked: dict[str, Any], data: FoundData) -> Settings:
    """Fill what was not asked for from the data set's defaults, then the architecture's, then our own."""
    plain = Settings(**asked)
    of_router: dict[str, Any] = {"detach_links": routing_of(plain).router_class.trains_detached}
    architecture = _of_own_model(plain, asked) if names_code(plain.arch) else find_architecture(plain.arch)
    if plain.model_arg and not names_code(plain.arch):
        raise InputError(f"model_arg is for a model of your own, as FILE.py:Class, not for {plain.arch}")
    settings = Settings(**of_router | architecture.defaults | data.defaults | asked)
    if names_code(plain.arch):
        settings = replace(settings, arch=f"{source_file(plain.arch)}:{plain.arch.rpartition(':')[2]}")
    settings = replace(settings, router_option=architecture.router_options.get(plain.router, {}) | plain.router_option)
    if settings.entropy_mix == "blend" and settings.entropy_weight >= 1:
        raise InputError("an entropy_weight of 1 or more leaves no task loss; lower it, or set entropy_mix to add")
    return settings


def _of_own_model(plain: Settings, asked: dict[str, Any]) -> Architecture:
    unusable = [name for name in ARCHITECTURE_OPTIONS if getattr(plain, name) != FIELDS[name].default]
    unusable += ["iters"] * ("iters" in asked) + ["router_option"] * bool(plain.router_option)
    if unusable := unusable + ["router"] * (routing_of(plain).router != Settings.router):
        raise InputError(f"{plain.arch} takes no setting {unusable[0]}; give its constructor a model_arg instead")
    return Architecture(build_own, 1, {"compile": "off"}, {}, "")


def routing_of(settings: Settings) -> Routing:
    return Routing(
        settings.router,
        settings.iters,
        settings.links,
        settings.link_scale,
        settings.detach_links,
        options=settings.router_option,
    )


def idle_settings(settings: Settings, model: Network) -> list[str]:
    """A warning for each setting that was changed but has no effect on this run."""
    routed = routing_of(settings).links == "routed"
    needs = {
        "momentum": (settings.optimizer == "sgd", "optimizer sgd"),
        "link_scale": (not routed, "uniform or random links"),
        "reconstruction_weight": (settings.decoder, "the decoder"),
        "entropy_weight": (routed and not settings.detach_links, "routed links that are not detached"),
        "plain_share": (settings.entropy_schedule == "ramp", "entropy_schedule ramp"),
        **dict.fromkeys(["lr_drops", "lr_decay"], (settings.lr_schedule == "steps", "lr_schedule steps")),
        **dict.fromkeys(["router", "iters", "links"], (model.is_routed, "a capsule network")),
    }
    return [
        f"{name} has no effect: it needs {need}"
        for name, (met, need) in needs.items()
        if not met and getattr(settings, name) != getattr(Settings(), name)
    ]


def split_data(settings: Settings, data: FoundData) -> tuple[Rows, Rows]:
    """The rows to train on, and the rows to score the run on."""
    dataset = data.read("train", settings.size)
    kept, held_out = dataset.partition(settings.validation)
    if settings.validation:
        scored = Rows(dataset, held_out)
    else:
        test = data.read("test", settings.size)
        ModelClasses(dataset.classes).places(torch.from_numpy(test.labels), test, None)  # refuses a class that is new
        scored = Rows(test, np.arange(len(test)))
    kept = at_most(kept, settings.limit)
    if dataset.labels.ndim == 2 and settings.loss not in ("auto", "margin", "cross-entropy"):
        raise InputError(f"the loss {settings.loss} picks one class, but an example of {data.title} may show several")
    if dataset.labels.ndim == 2 and settings.decoder:
        raise InputError(f"the decoder draws one class, but an example of {data.title} may show several")
    if (dataset.labels[kept] == dataset.labels[kept[:1]]).all():
        raise InputError(f"the training examples of {settings.data} are all of one class; a classifier needs two")
    if not len(scored.rows):
        raise InputError(f"{settings.data} has too few examples to leave any for testing or validation")
    return Rows(dataset, kept), scored


def fit_batch(settings: Settings, images: int, processes: int) -> Settings:
    if settings.batch_size % processes:
        raise InputError(f"batch_size {settings.batch_size} cannot be shared equally by {processes} processes")
    return replace(settings, batch_size=min(settings.batch_size, images // processes * processes))


def new_model(settings: Settings, training: Rows) -> Network:
    options = {name: getattr(settings, name) for name in ARCHITECTURE_OPTIONS}
    chosen = {name: value for name, value in options.items() if value != FIELDS[name].default}
    torch.manual_seed(settings.seed)
    model: Network
    if names_code(settings.arch):
        model = build_own(settings.arch, _task(settings, training), routing_of(settings), settings.model_arg)
        model.shows_links = bool(settings.entropy_weight)
    else:
        model = build(settings.arch, _task(settings, training), routing_of(settings), **chosen)
    for name in () if training.dataset.holds_images else IMAGE_SETTINGS:
        if getattr(settings, name) != getattr(Settings(), name):
            raise InputError(f"{name} is for images, and {training.dataset.name} holds sets of parts")
    if not model.is_routed and (settings.entropy_weight or settings.record_agreement):
        raise InputError(f"{settings.arch} has no routed layer, and so no links for entropy_weight or record_agreement")
    if settings.init_from:
        _start_from(model, Path(settings.init_from))
    return model


def _task(settings: Settings, training: Rows) -> Task:
    images = training.dataset.stored
    if not training.dataset.holds_images:
        return Task(training.dataset.classes, images.shape[1:], size=1)  # a set has no side
    _, channels, rows, columns = images.shape
    sample = unit_range(torch.from_numpy(images[at_most(training.rows, 2**25 // images[0].size + 2)]))
    mean = settings.mean or sample.mean((0, 2, 3)).tolist()
    std = settings.std or sample.std((0, 2, 3)).clamp_min(1e-3).tolist()
    if names_code(settings.arch):  # such a model gets its images from 0 to 1, as the analyses give them
        mean, std = settings.mean or [0.0], settings.std or [1.0]
    if not {len(mean), len(std)} <= {1, channels}:
        raise InputError(f"mean and std need one value, or one for each of the data's {channels} channels")
    size = settings.size or max(rows, columns)
    return Task(training.dataset.classes, (channels, rows, columns), size, settings.fit, tuple(mean), tuple(std))


def _start_from(model: Network, path: Path) -> None:
    own = model.state_dict()
    weights = read_checkpoint(path)["weights"]
    fitting = {name: tensor for name, tensor in weights.items() if name in own and own[name].shape == tensor.shape}
    if not any(tensor.ndim > 1 for tensor in fitting.values()):
        raise InputError(f"none of the weights in {path} fit {model.info['arch']} on this data")
    model.load_state_dict(fitting, strict=False)
    new = [name for name in own if name not in fitting]
    log.info(
        "Took %d of %d tensors from %s%s",
        len(fitting),
        len(own),
        path,
        f"; new: {', '.join(new)}" if new else "",
    )
