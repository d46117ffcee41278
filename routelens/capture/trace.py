"""What `capture` records: detached tensors, with no model attached."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from routelens.data.batch import keep_tokens
from routelens.routing import RoutingResult

TENSOR_FIELDS = ("activations", "vote_sums", "probabilities", "first_scores", "padding", "poses", "votes", "places")
DENSE = 0.99  # a gate with this share of links above 0 runs every expert; the other weights have underflowed
NO_PARENT = -1


@dataclass(repr=False)
class LayerTrace:
    """What one routed layer did in one forward pass. The tensors are detached from the model.

    - `links`: a list of the coupling coefficients of each iteration, `[batch, *positions, inputs, outputs]`.
    - `kind`: what the layer routes to: `"capsules"`, `"experts"` or `"slots"`.
    - `activations`: the output capsules' activations after routing, `[batch, *positions, outputs]`, or None.
    - `probabilities`: a gate's scores before it chose its experts, `[batch, tokens, experts]`, or None.
    - `poses`, `votes`, `vote_sums`: the outputs, the votes and their plain sums, if they were asked for.
    """

    links: list[Tensor]  # for each iteration, [batch, *positions, inputs, outputs]
    activations: Tensor | None = None  # [batch, *positions, outputs], after routing
    vote_sums: Tensor | None = None  # [batch, *positions, outputs, dim]: Σ_i u_ij, if it was asked for
    probabilities: Tensor | None = None  # [batch, tokens, experts]: a gate's scores before it chose its experts
    kind: str = "capsules"  # or "experts", or "slots"
    first_scores: Tensor | None = None  # [batch, *positions, outputs]: how the router rates them before it has routed
    poses: Tensor | None = None  # [batch, *positions, outputs, dim], if they were asked for
    votes: Tensor | None = None  # [batch, *positions, inputs, outputs, dim], likewise
    token_axis: int | None = None  # the axis of the links that runs over a padded batch's tokens
    padding: Tensor | None = None  # [batch, tokens]: true where a gate's token is padding, and its links are 0
    places: Tensor | None = None  # [batch, inputs, 2]: each input's row and column in the image, from 0 to 1

    @classmethod
    @torch.no_grad()
    def of(cls, result: RoutingResult, vote_sums: bool = False) -> LayerTrace:
        """Make the trace of a `RoutingResult`. With `vote_sums`, it also has what the layer held before routing."""
        layer = cls([links.detach() for links in result.links], result.activations, places=result.places)
        if vote_sums:
            first = result.after(1)
            layer.vote_sums = result.vote_sums
            layer.first_scores = first.activations if first.logits is None else first.logits.detach()
        return layer

    def __repr__(self) -> str:
        return f"<LayerTrace of {self.kind}: couplings {[self.iterations, *self.links[-1].shape]}>"

    @cached_property
    def couplings(self) -> Tensor:
        """All the `links` as one tensor, `[iteration, batch, *positions, inputs, outputs]`."""
        return torch.stack(self.links)

    @property
    def iterations(self) -> int:
        """The number of routing iterations that the layer made."""
        return len(self.links)

    @property
    def chosen_parents(self) -> Tensor:
        """Each input's strongest parent in the last iteration, `[batch, *positions, inputs]`. A tie is -1."""
        strongest, parents = self.links[-1].max(-1)
        return parents.where((self.links[-1] == strongest.unsqueeze(-1)).sum(-1) == 1, NO_PARENT)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that it holds besides the links, by name."""
        return {name: value for name in TENSOR_FIELDS if (value := getattr(self, name)) is not None}

    def first_steps(self, count: int) -> LayerTrace:
        """Return the trace of only the first `count` iterations."""
        if count >= self.iterations:
            return replace(self)
        return LayerTrace(self.links[:count], kind=self.kind, token_axis=self.token_axis, places=self.places)

    def take(self, rows: Tensor, tokens: Tensor | None = None) -> LayerTrace:
        """Return the trace of the examples `rows`, keeping only the tokens where `tokens` `[rows, tokens]` is true."""
        inputs_axis = self.links[-1].ndim - 2
        # A gate whose padding is known, but is not the batch's, has other tokens, as in a decoder.
        is_unmarked_gate = self.kind == "experts" and self.token_axis is None and self.padding is None
        axis = inputs_axis if is_unmarked_gate else self.token_axis

        def part(values: Tensor, has_inputs: bool) -> Tensor:
            # Links that are the same for all examples, or forgotten, stay as small as they are.
            values = values[rows] if values.stride(0) else values[:1].expand(len(rows), *values.shape[1:])
            if tokens is None or axis is None or (axis == inputs_axis and not has_inputs):
                return values
            return keep_tokens(values, tokens, axis) if values.shape[axis] == tokens.shape[1] else values

        others: dict[str, Any] = {
            name: part(x, name in ("probabilities", "padding", "votes")) for name, x in self.tensors.items()
        }
        return replace(self, links=[part(links, True) for links in self.links], **others)


Trace = dict[str, LayerTrace]  # by layer name, in the order in which the layers ran


def sums_to_one(links: Tensor, axis: int) -> bool:
    return bool(((links.sum(axis) - 1).abs() < 1e-3).all())


def normalised_over(links: Tensor, axis: int) -> bool:
    """Whether they sum to 1 over `axis`, and not over the outputs."""
    return links.shape[axis] > 1 and sums_to_one(links, axis) and not sums_to_one(links, -1)
