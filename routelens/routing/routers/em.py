"""EM routing (Hinton, Sabour and Frosst, 2018): outputs are Gaussians fitted to the votes.

As in Paik et al.'s listing, λ is the same at every iteration.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from routelens.errors import InputError
from routelens.routing.maths import TINY
from routelens.routing.router import Children, Parents, Router, register_router


@register_router("em")
class EM(Router):
    beta_u: Tensor | float = 0.0  # [outputs]
    beta_a: Tensor | float = 0.0  # [outputs]
    inverse_temperature: float = 0.01  # λ
    variance_eps: float = 0.01  # ε

    bounded_length = False

    def __post_init__(self) -> None:
        if self.variance_eps <= 0:
            raise InputError(f"variance_eps must be above 0, not {self.variance_eps}")

    @staticmethod
    def learned(outputs: int) -> dict[str, Tensor]:
        return {"beta_u": torch.zeros(outputs), "beta_a": torch.zeros(outputs)}

    def combine(self, children: Children, links: Tensor, previous: Parents | None) -> Parents:
        """The M step. It leaves the E step each vote's log density under each output."""
        weights = links * children.activations.unsqueeze(-1)
        mass = weights.sum(-2)
        weights = weights / mass.unsqueeze(-2).clamp_min(TINY)
        means = children.votes.weighted_sum(weights)
        variances = children.votes.weighted_sum(weights, about=means) + self.variance_eps
        half_log_det = 0.5 * variances.log().sum(-1)
        cost = mass * (means.shape[-1] * self.beta_u + half_log_det)
        # The constant ln 2π is left out: the softmax over outputs cancels it.
        log_density = -0.5 * children.votes.agreement(1 / variances, about=means) - half_log_det.unsqueeze(-2)
        return Parents(means, self.inverse_temperature * (self.beta_a - cost), log_density)

    def score(self, children: Children, parents: Parents, logits: Tensor) -> Tensor:
        """The E step, kept in logarithms because densities overflow when votes coincide."""
        assert parents.logits is not None and parents.memory is not None
        return logsigmoid(parents.logits).unsqueeze(-2) + parents.memory
