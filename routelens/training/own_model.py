"""A user's own model in the place of a built-in one, so that it trains, resumes and enters studies the same way."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from routelens.capture import editing
from routelens.capture.discover.recorder import tensors_in
from routelens.capture.live import LiveModel
from routelens.capture.scores import is_mask, scores_in
from routelens.data.batch import Batch
from routelens.devices import making_tensors_on
from routelens.errors import InputError
from routelens.models import Network, Task, build, capsule_layers, checkpoint
from routelens.models.network import NetworkOutput
from routelens.models.wrapping import Wrapper
from routelens.routing import Routing, RoutingResult
from routelens.routing.loop import baseline_links
from routelens.routing.votes import Votes
from routelens.user_code import blaming, construct, find_name, names_code, short_name, source_digest, source_file

log = logging.getLogger("routelens")
TRIAL_BATCH = 7  # a size that no other axis is likely to have


class OwnNetwork(Network, Wrapper):
    """The model is `module`. It gets floats from 0 to 1, and its weights keep their own names in a checkpoint."""

    def __init__(self, module: nn.Module, task: Task, routing: Routing) -> None:
        super().__init__(task, nn.Identity(), {}, nn.Identity())
        self.module, self._routing, self.shows_links = module, routing, False

    @property
    def is_routed(self) -> bool:
        return self.info["is_routed"]

    @property
    def routing(self) -> Routing:
        """Only its settings for the links apply. The model's own code decides the router and the iteration count."""
        return self._routing

    @routing.setter
    def routing(self, plan: Routing) -> None:
        changed = [x for x in ("router", "iterations", "options") if getattr(plan, x) != getattr(self._routing, x)]
        if changed and not capsule_layers(self.module):
            raise InputError(f"{self.info['arch']} routes in its own code, so its {changed[0]} cannot be replaced")
        self._routing = plan

    def state_dict(self, *args: Any, **options: Any) -> Any:
        return self.module.state_dict(*args, **options)

    def load_state_dict(self, *args: Any, **options: Any) -> Any:
        return self.module.load_state_dict(*args, **options)

    def run(self, images: Tensor, labels: Tensor | None = None) -> NetworkOutput:
        plan, routed = self.routing, dict[str, RoutingResult]()

        def edit(layer: str, step: int, links: Tensor) -> Tensor:
            if plan.links != "routed":
                links = baseline_links(plan, Votes(links.unsqueeze(-1))).to(links.dtype)
            links = links.detach() if plan.detach_links else links
            routed[layer] = RoutingResult(Votes(links.unsqueeze(-1)), [links], [])
            return links

        is_edited = plan.links != "routed" or (self.training and (plan.detach_links or self.shows_links))
        with editing(self.module, edit, first=True) if is_edited else nullcontext(), making_tensors_on(images.device):
            output = self.module(self.prepare(images).clone(memory_format=torch.contiguous_format))
        return NetworkOutput(self._scores(output, len(images)), routed)

    def _scores(self, output: Any, batch: int) -> Tensor:
        """The first part of the output that has a number, or a capsule, for each class."""
        classes, found = len(self.task.classes), []
        for part in tensors_in(output.activations if isinstance(output, RoutingResult) else output):
            if (scores := scores_in(part, batch, classes, capsules=True)) is not None:
                found.append(scores)
        for scores in found:
            if scores is found[-1] or not is_mask(scores):
                return scores
        shapes = ", ".join(str(list(part.shape)) for part in tensors_in(output)) or "no tensor"
        raise InputError(
            f"the data has {classes} classes, so the model must return scores [batch, {classes}] or capsules "
            f"[batch, {classes}, dim], but for a batch of {batch} it returned {shapes}"
        )


def build_own(arch: str, task: Task, routing: Routing, arguments: dict[str, Any]) -> OwnNetwork:
    """From FILE.py:Class. It is tried on noise, so that a model that does not fit the data costs no training."""
    if isinstance(made := find_name(arch), nn.Module):
        raise InputError(f"{arch} is an instance of a model; name its class, so that each seed gets new weights")
    network = OwnNetwork(construct(made, arch, arguments), task, Routing())
    network.info = {"arch": short_name(arch), "options": arguments, "routing": routing.described()}
    noise = torch.rand(TRIAL_BATCH, *task.image_shape, generator=torch.Generator().manual_seed(0), device="cpu")
    shape = list(network.prepare(noise).shape)
    failure = f"{short_name(arch)} cannot take a batch of shape {shape}"
    with blaming(failure, "it is given the images alone, and --size sets their side"), redirect_stdout(sys.stderr):
        trial = LiveModel(network).run(Batch(torch.arange(TRIAL_BATCH), noise))
    if not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(f"{short_name(arch)} has no weights to train")
    if not trial.trace and (routing.links != "routed" or routing.detach_links):
        raise InputError(
            f"no routing was found in {short_name(arch)}, so its links cannot be replaced; see `routelens check`"
        )
    network.scores_are_lengths = bool(((trial.scores >= 0) & (trial.scores <= 1)).all())
    network.info |= {"is_routed": bool(trial.trace), "scores_are_lengths": network.scores_are_lengths}
    network.info["model_digest"] = source_digest([source_file(arch)])
    network.routing = routing
    return network


def load(
    path: str | Path, device: str | torch.device = "cpu", *, arch: str | Callable[..., nn.Module] | None = None
) -> Network:
    """Load a checkpoint that `train` or `save` wrote. Opening one never runs code from it.

    - `path`: the checkpoint.
    - `device`: where to put the model.
    - `arch`: for a model of your own, its class or `"FILE.py:Class"`, since a checkpoint holds no code.

    Returns the model, in evaluation mode.
    """
    return checkpoint.rebuild(Path(path), device, partial(_rebuilt, Path(path), arch))


def _rebuilt(path: Path, arch: Any, info: Mapping[str, Any], task: Task, routing: Routing) -> Network:
    if not names_code(info["arch"]):
        if arch not in (None, info["arch"]):
            raise InputError(f"{path} is a checkpoint of the built-in {info['arch']}; give it alone, as --model {path}")
        return build(info["arch"], task, routing, **info["options"])
    if arch is None:
        raise InputError(
            f"{path} holds the weights of {info['arch']} but no code; give --model {info['arch']} --weights {path}, "
            f"or in Python, load(path, arch={info['arch']!r})"
        )
    made = find_name(arch) if isinstance(arch, str) else arch
    if isinstance(arch, str) and source_digest([source_file(arch)]) != info["model_digest"]:
        log.warning("The code of %s has changed since %s was trained", arch, path)
    network = OwnNetwork(construct(made, info["arch"], info["options"]), task, routing)
    network.scores_are_lengths = info["scores_are_lengths"]
    return network


def is_own_checkpoint(path: Path | None) -> bool:
    """Whether `path` is a checkpoint that `train` wrote for a user's own model."""
    with suppress(InputError, LookupError, TypeError):
        return path is not None and names_code(checkpoint.read_checkpoint(path)["info"]["arch"])
    return False
