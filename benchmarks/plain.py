"""The baselines: dynamic routing and its layers as the papers' code has them, with broadcast products and sums."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from routelens.models import ConvCapsules, Network, capsule_layers
from routelens.models.symmetry import LayerNorm


def squash(s: Tensor, axis: int) -> Tensor:
    norm = s.norm(dim=axis, keepdim=True)
    return norm**2 / (1 + norm**2) * s / (norm + 1e-8)


def route(votes: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """`votes` [batch, inputs, outputs, dim, *positions] to outputs [batch, outputs, dim, *positions] and last links."""
    logits = torch.zeros_like(votes[:, :, :, :1])
    for step in range(iterations):
        links = logits.softmax(2)
        outputs = squash((links * votes).sum(1, keepdim=True), 3)
        if step + 1 < iterations:
            logits = logits + (votes * outputs).sum(3, keepdim=True)
    return outputs.squeeze(1), links


def entropy(links: Tensor) -> Tensor:
    return -(links * (links + 1e-12).log()).sum(2).mean() / math.log(links.shape[2])


class Routed(NamedTuple):
    outputs: Tensor
    entropy: Tensor
    activations: None = None
    logits: None = None


class ConvLayer(nn.Module):
    """A `ConvCapsules` on the plane, with its weights. Poses are [batch, types, dim, row, column] in memory."""

    def __init__(self, ours: ConvCapsules) -> None:
        super().__init__()
        self.votes = nn.Sequential(ours.conv, ours.norm, ours.nonlinearity)
        self.iterations = ours.routing.iterations

    def forward(self, poses: Tensor, activations: None) -> Routed:
        poses = poses.permute(0, 3, 4, 1, 2)
        votes = self.votes(poses.flatten(0, 1).contiguous())
        outputs, links = route(votes.view(*poses.shape[:2], -1, 16, *votes.shape[2:]), self.iterations)
        return Routed(outputs.permute(0, 3, 4, 1, 2), entropy(links))


def convolutional(ours: Network) -> Network:
    """The same network with the same weights, from stock modules in their usual memory order."""
    model = copy.deepcopy(ours)
    for name, layer in capsule_layers(model).items():
        model.set_submodule(name, ConvLayer(layer))
    for module in model.modules():
        if isinstance(module, LayerNorm):
            module.__class__ = nn.LayerNorm
        elif isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.flatten().view(module.weight.shape)
    return model


class CapsNet(nn.Module):
    """Sabour's CapsNet with the weights of ours. It returns the class lengths and the last links."""

    def __init__(self, ours: Network) -> None:
        super().__init__()
        self.stem = copy.deepcopy(ours.stem[:3])
        for conv in self.stem[::2]:
            conv.weight.data = conv.weight.data.flatten().view(conv.weight.shape)
        self.weight = nn.Parameter(ours.classes.weight.detach().clone())
        self.iterations = 3

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        primary = squash(self.stem(images).permute(0, 2, 3, 1).reshape(len(images), -1, 8), 2)
        votes = torch.matmul(self.weight, primary[:, :, None, :, None]).squeeze(-1)
        outputs, links = route(votes, self.iterations)
        return outputs.norm(dim=-1), links
