"""The products of `routelens.routing.votes.Votes` in plain torch, for any device, type and transform."""

import torch
from torch import Tensor


class Products:
    """Broadcast products: torch.compile fuses each into its sum, and tiny matrix products have slower gradients."""

    def __init__(self, votes: Tensor) -> None:
        self.votes = votes

    def weighted_sum(self, weights: Tensor, about: Tensor | None) -> Tensor:
        return (weights.unsqueeze(-1) * self._terms(about)).sum(-3)

    def agreement(self, poses: Tensor, about: Tensor | None) -> Tensor:
        return (poses.unsqueeze(-3) * self._terms(about)).sum(-1)

    def distances(self, poses: Tensor) -> Tensor:
        # The floor gives the square root a gradient of 0 at 0.
        return self._squared_distances(poses).clamp_min(torch.finfo(torch.float32).tiny).sqrt()

    def _squared_distances(self, poses: Tensor) -> Tensor:
        return self._terms(poses).sum(-1)

    def _terms(self, about: Tensor | None) -> Tensor:
        return self.votes if about is None else (self.votes - about.unsqueeze(-3)).square()
