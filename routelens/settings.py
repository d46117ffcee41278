"""Every setting of a training run. Each is a flag, a TOML key and a keyword of `routelens.train`."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args, get_origin

from routelens.errors import InputError, unknown
from routelens.iterations import MAX_ITERATIONS, either_spelling

MAX_SIZE = 4096
MAX_STEPS = 10**8


def setting(default: Any, help: str, *, low: float = 0, high: float = math.inf, choices: str = "") -> Any:
    metadata = {"help": help, "low": low, "high": high, "choices": choices.split()}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """The settings of a training run. `routelens train --help` explains each one."""

    arch: str = setting(
        "capsnet",
        "Architecture: capsnet, capsnet-small, caps1, caps2, caps3, face-caps1, face-caps2, resnet34-caps, "
        "cnn1, cnn2, cnn3, cnn4, scene-caps, set-transformer, set-transformer-small, "
        "glyph-caps, grid-caps, scene-cnn, or your own, as FILE.py:Class.",
    )
    model_arg: dict[str, Any] = setting(
        {}, "An argument of your own model's constructor, as NAME=VALUE. May be repeated."
    )
    stem: str = setting(
        "resnet34", "The feature extractor that resnet34-caps starts with.", choices="resnet34 two-layer small"
    )
    capsule_layers: int = setting(1, "Number of routed layers in resnet34-caps.", low=1, high=64)
    regroup: bool = setting(False, "Group the neurons of resnet34-caps into capsules in an arbitrary order.")
    unsquashed: bool = setting(False, "Do not squash the capsules that resnet34-caps gives to its first routed layer.")
    weight_std: float | None = setting(
        None, "Initial scale of the vote weights in resnet34-caps. By default 0.1, or 0.5 with the router em."
    )
    decoder: bool = setting(False, "Add the decoder and its reconstruction loss.")
    class_gain: float = setting(
        0.1, "Initial scale of the votes for the classes in the face models. Venkataraman et al. use 1."
    )
    readout: str = setting(
        "own",
        "How scene-caps decides that an object is present: from the router's own activation (own), or from the links "
        "in the same way for every router (common).",
        choices="own common",
    )
    init_from: str | None = setting(None, "Start from the weights of this checkpoint, wherever they fit.")

    router: str = setting(
        "dynamic",
        "Router: dynamic, em, optim, group, attention, sda, sda-p1, calibrated, leave-one-out, self-routing, "
        "inverted-attention, variational-bayes, sinkhorn, uniform, random, or a plugin's.",
    )
    iters: int = setting(3, "Routing iterations.", low=1, high=MAX_ITERATIONS)
    router_option: dict[str, Any] = setting({}, "An option of the router, as NAME=VALUE. May be repeated.")
    links: str = setting(
        "routed",
        "Use the router's links (coupling coefficients), or fixed uniform or random ones as a baseline.",
        choices="routed uniform random",
    )
    link_scale: float | None = setting(
        None, "Mean size of uniform or random links. By default, 1 / the number of outputs."
    )
    detach_links: bool = setting(
        False, "Let no gradient flow through the links. This is the default for the router calibrated."
    )

    data: str = setting(
        "sample",
        "Data: sample, mnist, mnist-rotated, mnist-translated, fashion-mnist, cifar10, smallnorb, scenes, "
        "scene-images, multi-mnist, or a path. The options of generated data follow its name, as in "
        "scenes:objects=7,noise=0.1.",
    )
    limit: int | None = setting(None, "Train on only this many examples.", low=2)
    validation: float = setting(
        0.0,
        "Hold out this share of the training examples to score the run on. The test split is then not read.",
        high=0.9,
    )
    size: int | None = setting(None, "Side of the network's input, in pixels.", low=1, high=MAX_SIZE)
    fit: str = setting(
        "resize",
        "Bring images to --size by resizing them (resize), or by padding and cropping them (window).",
        choices="resize window",
    )
    mean: list[float] = setting([], "Mean of each channel, for normalising; measured if not given.", low=-math.inf)
    std: list[float] = setting([], "Standard deviation of each channel; measured if not given.", low=1e-6)
    flip: bool = setting(False, "Flip half of the training images.")
    shift: int = setting(0, "Shift training images by up to this many pixels.", high=MAX_SIZE)
    rotate: float = setting(0.0, "Rotate training images by up to this many degrees.", high=180)
    jitter: bool = setting(False, "Vary the brightness and contrast of training images.")
    test_shift: int = setting(0, "Shift test images by up to this many pixels.", high=MAX_SIZE)
    test_rotate: float = setting(0.0, "Rotate test images by up to this many degrees.", high=180)

    loss: str = setting(
        "auto",
        "The loss of the task. auto is the margin loss for capsule lengths, and cross-entropy for logits (binary, if "
        "an example may have several labels).",
        choices="auto margin cross-entropy softmax-margin p1-cnn-margin",
    )
    reconstruction_weight: float = setting(0.0005, "Weight of the decoder's squared error.")
    entropy_weight: float = setting(
        0.0, "Final weight w of the entropy loss H, which pushes each child towards one parent."
    )
    entropy_schedule: str = setting(
        "ramp",
        "Raise the entropy weight from 0 at every step (ramp) or every epoch (staircase), or hold it (constant).",
        choices="ramp staircase constant",
    )
    plain_share: float = setting(0.4, "Share of the run that has no entropy loss, before a ramp starts.", high=0.99)
    ramp_epochs: int | None = setting(
        None, "Epochs over which the entropy weight rises. By default, the rest of the run.", low=1
    )
    entropy_mix: str = setting(
        "blend", "The total loss is (1 - w) task + w H with blend, and task + w H with add.", choices="blend add"
    )
    entropy_reduction: str = setting(
        "mean", "Average the entropy loss over the batch, or sum it as Venkataraman et al. do.", choices="mean sum"
    )

    epochs: int = setting(10, "Passes over the training data.", low=1, high=MAX_STEPS)
    steps: int | None = setting(None, "Train for this many steps, in place of --epochs.", low=1, high=MAX_STEPS)
    batch_size: int = setting(64, "Examples in a step, counted over all processes.", low=2)
    optimizer: str = setting("adam", "Optimiser.", choices="adam sgd")
    lr: float = setting(1e-3, "Learning rate.")
    lr_schedule: str = setting(
        "cosine",
        "cosine: warm up, then fall to 0. steps: follow --lr-decay and --lr-drops.",
        choices="cosine steps",
    )
    lr_decay: float = setting(1.0, "Multiply the rate by this at every epoch.", high=1)
    lr_drops: list[int] = setting([], "Epochs, counted from 0, at which the rate falls tenfold.")
    momentum: float = setting(0.0, "Momentum of SGD.", high=1)
    weight_decay: float = setting(0.0, "L2 penalty.")
    clip: float | None = setting(
        None, "Clip the gradient to this norm; 0 means no limit. By default, the router chooses."
    )
    seed: int = setting(0, "Seed of the weights, the order of the examples and their augmentation.", high=2**32 - 1)
    precision: str = setting(
        "auto",
        "Precision of everything but routing. auto uses bfloat16 on a GPU that supports it, and fastest also uses it "
        "on a CPU that does.",
        choices="auto fastest float32 bfloat16",
    )
    compile: str = setting("auto", "Compile the step; auto does so for long runs on a GPU.", choices="auto on off")

    record_every: int | None = setting(None, "Steps between rows of the history; one epoch if not given.", low=1)
    record_limit: int | None = setting(
        None, "Score each row of the history on only this many examples. The last row uses all.", low=1
    )
    record: list[str] = setting([], "Analyses to add to the history. Those that a plugin registers are always added.")
    keep_checkpoints: bool = setting(False, "Keep a checkpoint at step 0 and at each row of the history.")
    record_agreement: bool = setting(
        False, "Record and draw how often the vote sum and the links each pick the right class (Paik et al., Figure 1)."
    )


FIELDS = {each.name: each for each in fields(Settings)}
NOT_SETTINGS = ("out", "overwrite", "config", "device", "data_dir", "plugin")  # they do not change what is trained


def value_type(spec: Field[Any]) -> Any:
    """The type of a setting, or of its items if it is a list."""
    return dict if get_origin(spec.type) is dict else (get_args(spec.type) or [spec.type])[0]


def with_iters(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with the count under `iters` if it was given as `iterations`."""
    renamed = dict(values)
    if "iterations" in renamed:
        renamed["iters"] = either_spelling(renamed.pop("iterations"), renamed.get("iters"))
    return renamed


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Check the type and range of each of the `values`, and return them under their field names."""
    result: dict[str, Any] = {}
    for key, value in with_iters(values).items():
        name = key.replace("-", "_")
        if name in NOT_SETTINGS:
            raise InputError(f"{key} is not a setting of the run; give it as --{name.replace('_', '-')}")
        if name not in FIELDS:
            raise unknown("setting", key, FIELDS)
        if name in result:
            raise InputError(f"the setting {name} is given twice")
        spec = FIELDS[name]
        if get_origin(spec.type) is list:
            result[name] = [_checked(spec, item) for item in (value if isinstance(value, list | tuple) else [value])]
        else:
            result[name] = None if value is None and spec.default is None else _checked(spec, value)
    return result


def _checked(spec: Field[Any], value: Any) -> Any:
    kind, rules = value_type(spec), spec.metadata
    accepted: Any = {int: Integral, float: Real, str: str | Path}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        wanted = {
            int: "a whole number",
            float: "a number",
            str: "text",
            bool: "true or false",
            dict: "a table",
        }
        raise InputError(f"{spec.name} must be {wanted[kind]}, not {value!r}")
    if rules["choices"] and value not in rules["choices"]:
        raise unknown(spec.name, value, rules["choices"])
    if kind in (int, float) and not (rules["low"] <= value <= rules["high"] and abs(value) < math.inf):
        span = f"at least {rules['low']}" if rules["high"] == math.inf else f"from {rules['low']} to {rules['high']}"
        raise InputError(f"{spec.name} must be {span}, not {value}")
    return kind(value)
