"""Self-routing (Hahn, Pyeon and Kim, 2019): each input chooses its links from its own pose, in one pass."""

import torch
from torch import Tensor, nn

from routelens.routing.maths import TINY
from routelens.routing.router import Children, Parents, Router, register_router


@register_router("self-routing")
class SelfRouting(Router):
    bounded_length = False

    def build(self, inputs: int, input_dim: int, outputs: int, dim: int) -> None:
        # They start at zero, as in the authors' code, so the first links are uniform.
        self.weight = nn.Parameter(torch.zeros(inputs, outputs, input_dim))
        self.bias = nn.Parameter(torch.zeros(inputs, outputs))

    def first_logits(self, children: Children, start: Parents | None) -> Tensor:
        by_type = children.poses.unflatten(-2, (-1, len(self.weight)))
        logits = torch.einsum("ijk,...ik->...ij", self.weight.to(by_type.dtype), by_type) + self.bias
        return logits.flatten(-3, -2)

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        """An output's pose is its weighted mean vote, and its activation its share of the inputs' activations."""
        weights = links * children.activations.unsqueeze(-1)
        mass = weights.sum(-2)
        share = mass / children.activations.sum(-1, keepdim=True).clamp_min(TINY)
        means = children.votes.weighted_sum(weights) / mass.unsqueeze(-1).clamp_min(TINY)
        return Parents(means, share.logit(eps=1e-7))

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        return logits

    def settled(self, parents: Parents) -> bool:
        return True
