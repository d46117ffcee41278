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
    """What one routing call produced: the output capsules, and the links that made them.

    - `votes`: the votes as they were given. `votes.tensor` is `[..., inputs, outputs, dim]`.
    - `links`: for each iteration, the coupling coefficients that weighed its sum, `[..., inputs, outputs]`.
    - `parents`: for each iteration, the output capsules after its sum, as `Parents`.
    - `places`: `[..., inputs, 2]`, each input's row and column in the image, from 0 to 1, if the layer knows them.
    """

    votes: Votes
    links: list[Tensor]
    parents: list[Parents]
    places: Tensor | None = None

    def __repr__(self) -> str:
        shapes = f"votes={list(self.votes.shape)}, outputs={list(self.outputs.shape)}"
        return f"RoutingResult(iterations={self.iterations}, {shapes})"

    @property
    def iterations(self) -> int:
        """The number of iterations."""
        return len(self.links)

    @property
    def outputs(self) -> Tensor:
        """The poses of the output capsules after the last iteration, `[..., outputs, dim]`."""
        return self.parents[-1].poses

    @property
    def logits(self) -> Tensor | None:
        """The logits of the outputs' activations, `[..., outputs]`. `None` if an activation is a pose's length."""
        return self.parents[-1].logits

    @property
    def activations(self) -> Tensor:
        """How strongly each output is present, `[..., outputs]`: the sigmoid of `logits`, or else its pose's length."""
        return length(self.outputs) if self.logits is None else self.logits.sigmoid()

    @property
    def couplings(self) -> Tensor:
        """The links of all iterations in one tensor, `[iteration, ..., inputs, outputs]`, starting with the first."""
        return torch.stack(self.links)

    @property
    def entropy(self) -> Tensor:
        """The entropy of the last links, averaged over inputs, `[...]`. It runs from 0 (one parent) to 1 (uniform)."""
        return normalised_entropy(self.links[-1]).mean(-1)

    @property
    def vote_sums(self) -> Tensor:
        """The plain sum of each output's votes, which no link has weighed, `[..., outputs, dim]`."""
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
