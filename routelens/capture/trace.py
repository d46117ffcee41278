"""What `capture` records: detached tensors, with no model attached."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from routelens.routing import RoutingResult


@dataclass
class LayerTrace:
    """One routed layer in one forward pass."""

    links: list[Tensor]  # for each iteration, [batch, *positions, inputs, outputs]
    activations: Tensor | None = None  # [batch, *positions, outputs], after routing
    vote_sums: Tensor | None = None  # [batch, *positions, outputs, dim]: Σ_i u_ij, if it was asked for
    probabilities: Tensor | None = None  # [batch, tokens, experts]: a gate's scores before it chose its experts
    kind: str = "capsules"  # or "experts", or "slots"

    @classmethod
    @torch.no_grad()
    def of(cls, result: RoutingResult, vote_sums: bool = False) -> LayerTrace:
        sums = result.vote_sums if vote_sums else None
        return cls([links.detach() for links in result.links], result.activations, sums)

    @cached_property
    def couplings(self) -> Tensor:
        """[iteration, batch, *positions, inputs, outputs]; index 0 weighs the first sum."""
        return torch.stack(self.links)

    @property
    def iterations(self) -> int:
        return len(self.links)


Trace = dict[str, LayerTrace]  # by layer name, in the order in which the layers ran
