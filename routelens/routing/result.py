"""What one routing call produced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import GetAttrKey, register_pytree_node

from routelens.routing.maths import length, normalised_entropy
from routelens.routing.router import Parents
from routelens.routing.votes import Votes


@dataclass
class RoutingResult:
    votes: Votes  # as given, before the router changed them
    links: list[Tensor]  # for each iteration, the links that weighed its sum
    parents: list[Parents]  # for each iteration, the outputs after its sum
    places: Tensor | None = None  # [..., inputs, 2]: each input's row and column in the image, from 0 to 1, if known

    def __repr__(self) -> str:
        shapes = f"votes={list(self.votes.shape)}, outputs={list(self.outputs.shape)}"
        return f"RoutingResult(iterations={self.iterations}, {shapes})"

    @property
    def iterations(self) -> int:
        return len(self.links)

    @property
    def outputs(self) -> Tensor:
        """[..., outputs, dim]"""
        return self.parents[-1].poses

    @property
    def logits(self) -> Tensor | None:
        """[..., outputs], for routers that keep an activation apart from the pose."""
        return self.parents[-1].logits

    @property
    def activations(self) -> Tensor:
        """[..., outputs]: σ(logits) where the router has them, else the outputs' lengths."""
        return length(self.outputs) if self.logits is None else self.logits.sigmoid()

    @property
    def couplings(self) -> Tensor:
        """[iteration, ..., inputs, outputs]; index 0 weighs the first sum."""
        return torch.stack(self.links)

    @property
    def entropy(self) -> Tensor:
        """[...]: the normalised entropy of the last links, averaged over inputs."""
        return normalised_entropy(self.links[-1]).mean(-1)

    @property
    def vote_sums(self) -> Tensor:
        """[..., outputs, dim]: Σ_i u_ij, which no link has weighed."""
        return self.votes.weighted_sum(self.votes.filled(1.0))

    def after(self, iterations: int) -> RoutingResult:
        """The result that the same votes give with fewer iterations."""
        return RoutingResult(self.votes, self.links[:iterations], self.parents[:iterations], self.places)


def _parts(result: RoutingResult) -> dict[str, Any]:
    """The tensors that an exported layer returns. Its outputs come first, where a user of ONNX looks for them."""
    return {
        "outputs": result.outputs,
        "logits": [each.logits for each in result.parents if each.logits is not None],
        "earlier_outputs": [each.poses for each in result.parents[:-1]],
        "links": result.links,
        "votes": result.votes.tensor,
    }


def _from_parts(parts: Any, context: None) -> RoutingResult:
    outputs, logits, earlier_outputs, links, votes = parts
    steps = zip([*earlier_outputs, outputs], logits or [None] * len(links), strict=True)
    return RoutingResult(Votes(votes), links, [Parents(*step) for step in steps])


register_pytree_node(
    RoutingResult,
    lambda result: (list(_parts(result).values()), None),
    _from_parts,
    serialized_type_name="routelens.RoutingResult",
    flatten_with_keys_fn=lambda result: ([(GetAttrKey(name), x) for name, x in _parts(result).items()], None),
)
