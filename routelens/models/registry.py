"""Architectures by name."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch

from routelens.errors import InputError, unknown
from routelens.models.inputs import Task
from routelens.models.network import Network
from routelens.routing import Routing
from routelens.settings import checked

Builder = Callable[..., Network]
MAX_PARAMETERS = 10**9
SURELY_SMALL = 2**18  # Below this many pixel values times classes, the slow count of parameters is skipped.


@dataclass(frozen=True)
class Architecture:
    build: Builder  # (task, routing, **its options)
    smallest_size: int
    defaults: dict[str, Any]  # training settings
    router_options: dict[str, dict[str, Any]]  # by router: the options that it trains with here
    inputs: str  # as `Task.inputs`


ARCHITECTURES: dict[str, Architecture] = {}


def architecture(
    name: str,
    smallest_size: int,
    router_options: dict[str, dict[str, Any]] | None = None,
    inputs: str = "images",
    **defaults: Any,
) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        ARCHITECTURES[name] = Architecture(builder, smallest_size, defaults, router_options or {}, inputs)
        return builder

    return register


def find_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise unknown("architecture", name, ARCHITECTURES)
    return ARCHITECTURES[name]


def build(name: str, task: Task, routing: Routing | None = None, **options: Any) -> Network:
    """Build one of the built-in architectures, with random weights.

    - `name`: the architecture, such as `"capsnet"` or `"caps1"`. `routelens train --help` lists them.
    - `task`: a `Task`, which gives the classes and the shape of the inputs.
    - `routing`: a `Routing`; by default, three iterations of dynamic routing.
    - `options`: the architecture's own settings, such as `decoder=True`.

    Returns the network, an `nn.Module` that maps a batch of inputs to class scores.
    """
    found = find_architecture(name)
    if task.inputs != found.inputs:
        others = ", ".join(other for other, each in ARCHITECTURES.items() if each.inputs == task.inputs)
        raise InputError(
            f"{name} takes {found.inputs}, but the data holds {task.inputs}; give --arch, one of: {others}"
        )
    if task.size < found.smallest_size:
        side = found.smallest_size
        raise InputError(f"{name} needs images of at least {side} px, not {task.size}; give --size {side}")
    for option in options:
        if option not in signature(found.build).parameters:
            takers = [other for other, each in ARCHITECTURES.items() if option in signature(each.build).parameters]
            raise InputError(f"{name} has no setting {option!r}; it applies to: {', '.join(takers) or 'nothing'}")
    checked({"size": task.size, **options})  # a checkpoint may claim anything
    routing = routing or Routing()
    if task.size**2 * task.channels * len(task.classes) > SURELY_SMALL:
        with torch.device("meta"):
            count = sum(weight.numel() for weight in found.build(task, routing, **options).parameters())
        if count > MAX_PARAMETERS:
            raise InputError(
                f"{name} would have {count:,} parameters at {task.size} px, and the limit is {MAX_PARAMETERS:,}; "
                "give a smaller --size"
            )
    network = found.build(task, routing, **options)
    network.info = {"arch": name, "options": options, "routing": routing.described()}
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network
