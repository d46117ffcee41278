"""Scaled distance agreement (Peer, Stabinger and Rodríguez-Sánchez, 2018), and Venkataraman et al.'s form of it."""

import math

import torch
from torch import Tensor

from routelens.routing.maths import SHORTEST, TINY
from routelens.routing.router import Children, Parents, Router, register_router


@register_router("sda")
class SDA(Router):
    # One mean distance for the whole call, as in Peer's code. It makes an image depend on its batch-mates.
    global_mean: bool = False

    def prepare(self, children: Children) -> Children:
        """No vote may be longer than its capsule's activation."""
        lengths = children.votes.lengths()
        cap = torch.minimum(lengths, children.activations.unsqueeze(-1))
        return Children(children.votes.scaled(self.factor(cap, lengths)), children.activations)

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        distances = children.votes.distances(parents.poses)
        mean = distances.mean() if self.global_mean else distances.mean(-1, keepdim=True)
        return -2 * math.log(9 * self.rivals(logits.shape[-1])) * distances / mean.clamp_min(TINY)

    def factor(self, cap: Tensor, lengths: Tensor) -> Tensor:
        return cap / lengths.clamp_min(SHORTEST)

    def rivals(self, outputs: int) -> int:
        """With J − 1 here, an output at half the distance of the others gets a link of 0.9."""
        return max(outputs - 1, 1)


@register_router("sda-p1")
class SDAAsP1(SDA):
    """Venkataraman et al.'s code does not divide the vote by its length, and has J in place of J − 1."""

    def factor(self, cap: Tensor, lengths: Tensor) -> Tensor:
        return cap

    def rivals(self, outputs: int) -> int:
        return outputs
