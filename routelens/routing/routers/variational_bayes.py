"""Variational Bayes routing (Ribeiro, Leontidis and Kollias, 2020): a Gaussian mixture with conjugate priors.

The priors are the authors': α₀ = κ₀ = 1, m₀ = 0, ν₀ = dim + 1, and a diagonal Ψ₀⁻¹.
"""

import math

import torch
from torch import Tensor

from routelens.errors import InputError
from routelens.routing.router import Children, Parents, Router, register_router


@register_router("variational-bayes")
class VariationalBayes(Router):
    activation_bias: Tensor | float = 0.0  # β_a − β_u, [outputs]
    prior_scatter: float = 1.0  # the diagonal of Ψ₀⁻¹

    bounded_length = False

    def __post_init__(self) -> None:
        if not self.prior_scatter > 0:
            raise InputError(f"prior_scatter must be above 0, not {self.prior_scatter}")

    @staticmethod
    def learned(outputs: int) -> dict[str, Tensor]:
        return {"activation_bias": torch.zeros(outputs)}

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        """Update each output's posterior. It leaves `score` each vote's expected log joint density."""
        votes, dim = children.votes, children.votes.shape[-1]
        weights = links * children.activations.unsqueeze(-1)
        counts = 1 + weights.sum(-2, keepdim=True).mT  # α_j and κ_j, [..., outputs, 1]
        freedom = dim + counts  # ν_j
        means = votes.weighted_sum(weights) / counts
        # The authors take the scatter about the votes' own mean. Taken about m_j, it needs no division by their count.
        scatter = self.prior_scatter + votes.weighted_sum(weights, about=means) + means.square()
        halves = (freedom - torch.arange(dim, device=means.device)) / 2
        log_precision = (halves.digamma() + math.log(2) - scatter.log()).sum(-1)  # E ln |Λ_j|
        log_share = (counts.digamma() - counts.sum(-2, keepdim=True).digamma()).squeeze(-1)  # E ln π_j
        of_output = log_share + (log_precision - dim / counts.squeeze(-1)) / 2
        log_joint = of_output.unsqueeze(-2) - votes.agreement(freedom / scatter, about=means) / 2
        entropy = (dim * math.log(2 * math.pi * math.e) - log_precision) / 2
        return Parents(means, self.activation_bias - log_share.exp() * entropy, log_joint)

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        assert parents.memory is not None
        return parents.memory
