"""What each vote rests on, found by gradients, so that no layer's geometry has to be known."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from routelens.analyses.passes import evaluating
from routelens.capture import capture, editing
from routelens.capture.discover.watch import Edit
from routelens.capture.hooks import own_layers
from routelens.capture.scores import class_scores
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
    """One image [1, channels, rows, columns], run with its links held as constants that gradients can reach."""

    def __init__(self, model: nn.Module, image: Tensor) -> None:
        self.model, self.image = model, image.detach().clone().requires_grad_()
        self.held: dict[str, list[Tensor]] = {}
        self.results: dict[str, RoutingResult] = {}
        with ExitStack() as hooks:
            for name, layer in own_layers(model).items():
                hooks.enter_context(layer.register_forward_hook(partial(self._keep, name)))
            self.trace = hooks.enter_context(capture(model))
            self.scores = self._run(self._hold)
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
            vote = self._run(partial(self._only, layer, link))[label]
        pixels, gradients = self._gradients(vote)
        earlier = list(self.links)[: list(self.links).index(layer)]
        weights = {name: self.links[name].detach() * gradients[name] for name in earlier if name in gradients}
        return Grounds(_region(pixels), {name: each[0].abs().nan_to_num().sum(-2) for name, each in weights.items()})

    def _run(self, edit: Edit) -> Tensor:
        with evaluating(self.model), torch.enable_grad(), editing(self.model, edit):
            # Twice over, since many a model squeezes away a batch of one.
            return class_scores(self.model(self.image.repeat(2, 1, 1, 1)), self.trace)[0]

    def _keep(self, name: str, layer: nn.Module, inputs: object, result: RoutingResult) -> None:
        self.results[name] = result

    def _hold(self, layer: str, step: int, links: Tensor) -> Tensor:
        self.held.setdefault(layer, []).append(links.detach().clone().requires_grad_())
        return self.held[layer][-1].clone()

    def _only(self, chosen: str, link: Link, layer: str, step: int, links: Tensor) -> Tensor:
        if layer != chosen:
            return self.held[layer][step].clone()
        alone = torch.full_like(links, SILENT)
        alone.movedim(0, -1)[link] = 1
        return alone

    def _gradients(self, value: Tensor) -> tuple[Tensor | None, dict[str, Tensor]]:
        if not value.requires_grad:
            return None, {}
        pixels, *links = torch.autograd.grad(
            value, [self.image, *self.links.values()], retain_graph=True, allow_unused=True
        )
        return pixels, {name: each for name, each in zip(self.links, links, strict=True) if each is not None}


def _region(gradient: Tensor | None) -> Box | None:
    if gradient is None:
        return None
    energy = gradient[0].cpu().double().square().sum(0)
    if not 0 < energy.sum() < torch.inf:
        return None
    ends = energy.sum() * torch.tensor([1 - COVERED, 1 + COVERED]) / 2
    (left, right), (top, bottom) = (torch.searchsorted(energy.sum(axis).cumsum(0), ends).tolist() for axis in (0, 1))
    return left, top, right - left + 1, bottom - top + 1
