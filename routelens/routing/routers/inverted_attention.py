"""Inverted dot-product attention (Tsai, Srivastava, Goh and Salakhutdinov, 2020), one layer at a time."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from routelens.routing.router import Children, Parents, Router, register_router


@register_router("inverted-attention")
class InvertedAttention(Router):
    bounded_length = False
    works_untrained = True

    def build(self, inputs: int, input_dim: int, outputs: int, dim: int) -> None:
        self.gain = nn.Parameter(torch.ones(dim))
        self.shift = nn.Parameter(torch.zeros(dim))
        # Layer norm gives every output about the same length, so the authors read classes with one shared linear map.
        self.readout = nn.Parameter(torch.zeros(dim))

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        poses = children.votes.weighted_sum(links)
        if poses.shape[-1] > 1:
            poses = layer_norm(poses, poses.shape[-1:]) * self.gain + self.shift
        return Parents(poses, (poses * self.readout).sum(-1))

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        return children.votes.agreement(parents.poses * parents.poses.shape[-1] ** -0.5)
