"""What each vote rests on, found by gradients, so that no layer's geometry has to be known."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from routelens.capture import capture, editing
from routelens.capture.calling import call
from routelens.capture.discover.watch import Edit
from routelens.capture.live import LiveModel
from routelens.capture.scores import class_scores
from routelens.capture.trace import Trace
from routelens.data.batch import Batch
from routelens.data.scenes import are_scenes
from routelens.data.transforms import unit_range
from routelens.errors import NotApplicable
from routelens.routing import RoutingResult

Link = tuple[int, ...]  # (*position, input, output)
Box = tuple[int, int, int, int]  # x, y, width and height, in pixels
COVERED = 0.8  # the share of the squared gradient that a region spans, along each axis
SILENT = 1e-6  # not 0, at which many a squash gives NaN


@dataclass
class Grounds:
    region: Box | None
    capsules: dict[str, Tensor]  # by layer, [*positions, outputs]: how much the vote depends on each


class Sensitivity:
    """A batch of one image, run with its links held as constants that gradients can reach."""

    def __init__(self, model: LiveModel, one: Batch, iterations: int | None) -> None:
        images = [each for each in (one.tensor, *one.fields.values()) if _is_picture(each)]
        if len(images) != 1 or not (images[0].is_floating_point() or images[0].dtype == torch.uint8):
            raise NotApplicable("a parse tree needs a model of images [batch, channels, rows, columns], or of scenes")
        self.model, self.iterations = model, iterations
        self.image = unit_range(images[0]).detach().clone().requires_grad_()
        self.twice = one.take(torch.tensor([0, 0]))  # since many a model squeezes away a batch of one
        self.held: dict[str, list[Tensor]] = {}
        self.results: dict[str, RoutingResult] = {}
        self.scores, self.trace = self._run(self._hold, self.results)
        if all(layer.kind == "slots" for layer in self.trace.values()):
            raise NotApplicable("slots form no parse tree; `routelens slots` draws each one's mask on the image")
        self.links = {name: self.held[name][-1] for name in self.trace}

    def support(self, label: int) -> dict[str, Tensor]:
        """c_ij ∂score/∂c_ij for every link: to first order, what the score would lose without it."""
        gradients = self._gradients(self.scores[label])[1]
        return {name: (links.detach() * gradients.get(name, 0.0))[0].nan_to_num() for name, links in self.links.items()}

    def grounds(self, layer: str, link: Link, label: int) -> Grounds:
        """The pixels and the earlier capsules on which the vote of `link` depends."""
        if layer in self.results:
            vote = self.results[layer].votes.tensor[0][link].square().sum()
        else:  # Another's model does not show its votes. With the other links silenced, the score stands for this one.
            vote = self._run(partial(self._only, layer, link), {})[0][label]
        pixels, gradients = self._gradients(vote)
        earlier = list(self.links)[: list(self.links).index(layer)]
        weights = {name: self.links[name].detach() * gradients[name] for name in earlier if name in gradients}
        return Grounds(_region(pixels), {name: each[0].abs().nan_to_num().sum(-2) for name, each in weights.items()})

    def _run(self, edit: Edit, results: dict[str, RoutingResult]) -> tuple[Tensor, Trace]:
        """`results` is filled with those of our own layers, which show their votes."""

        def keep(name: str, layer: nn.Module, inputs: object, result: RoutingResult) -> None:
            if torch.is_grad_enabled():  # a trial pass before ours has none
                results.setdefault(name, result)

        module = self.model.module
        with self.model.running(self.twice, self.iterations), torch.enable_grad(), ExitStack() as stack:
            for name, layer in self.model.own_layers.items():
                stack.enter_context(layer.register_forward_hook(partial(keep, name)))
            stack.enter_context(editing(module, edit))
            trace = stack.enter_context(capture(module))
            batch = self.twice.with_inputs(lambda each: torch.cat([self.image] * 2) if _is_picture(each) else each)
            return class_scores(call(module, batch, self.model.unused_keys), trace)[0], trace

    def _hold(self, layer: str, step: int, links: Tensor) -> Tensor:
        self.held.setdefault(layer, []).append(links.detach().clone().requires_grad_())
        return self.held[layer][-1].clone()

    def _only(self, chosen: str, link: Link, layer: str, step: int, links: Tensor) -> Tensor:
        if layer != chosen:
            return self.held[layer][step].clone()
        alone = torch.full_like(links, SILENT)
        if self.trace[layer].kind == "experts":  # a sparse gate cannot run more experts than it did, however faintly
            alone *= links != 0
            alone.movedim(0, -1)[link[:-1]] = 0
        alone.movedim(0, -1)[link] = 1
        return alone

    def _gradients(self, value: Tensor) -> tuple[Tensor | None, dict[str, Tensor]]:
        if not value.requires_grad:
            return None, {}
        pixels, *links = torch.autograd.grad(
            value, [self.image, *self.links.values()], retain_graph=True, allow_unused=True
        )
        return pixels, {name: each for name, each in zip(self.links, links, strict=True) if each is not None}


def _is_picture(inputs: object) -> TypeGuard[Tensor]:
    return (isinstance(inputs, Tensor) and inputs.ndim == 4) or are_scenes(inputs)


def _region(gradient: Tensor | None) -> Box | None:
    if gradient is None or gradient.ndim != 4:
        return None
    energy = gradient[0].cpu().double().square().sum(0)
    if not 0 < energy.sum() < torch.inf:
        return None
    ends = energy.sum() * torch.tensor([1 - COVERED, 1 + COVERED]) / 2
    (left, right), (top, bottom) = (torch.searchsorted(energy.sum(axis).cumsum(0), ends).tolist() for axis in (0, 1))
    return left, top, right - left + 1, bottom - top + 1
