"""A layer of capsules or slots that was found in a recorded pass, and how its values are read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, Span, Unreadable, span_of
from routelens.capture.discover.layout import Layout
from routelens.capture.discover.squashes import Squash
from routelens.capture.discover.steps import Step
from routelens.capture.discover.sums import WeightedSum
from routelens.capture.trace import LayerTrace


@dataclass
class Layer:
    graph: OpGraph
    owner: str
    steps: list[Step]
    marked: bool = False
    name: str = ""
    squash: Squash | None = None  # of the last sum

    @property
    def start(self) -> int:
        return self.steps[0].node

    @property
    def layout(self) -> Layout:
        return self.steps[-1].layout

    @property
    def weighted(self) -> list[Step]:
        """The steps whose links the model computes."""
        return [step for step in self.steps if not step.unweighted]

    @property
    def kind(self) -> str:
        """Either "slots" or "capsules". Slots share their inputs' values, have no weights and are not squashed."""
        total, roles = self.steps[-1].total, self.steps[-1].roles
        if not (total and roles and roles.pose) or total.votes_differ or total.activations:
            return "capsules"
        if self.squash or self.is_over_edges:
            return "capsules"
        return "capsules" if any(map(self.graph.is_learned, self.graph.nodes[total.node].operands)) else "slots"

    @property
    def is_over_edges(self) -> bool:
        total = self.steps[-1].total
        return total is not None and self.graph.nodes[total.node].adds_rows

    def read(
        self, values: Mapping[int, Tensor], first_links: Mapping[int, Tensor], vote_sums: bool = False
    ) -> LayerTrace:
        """Read the layer's trace from `values`. `first_links` are those that an edit put into a plain sum of votes."""
        last = self.steps[-1]
        if last.layout.repeats and not last.layout.repeats_agree(values[last.node]):
            raise Unreadable("they differ from one entry of a pose to the next")
        final = last.layout.read(values[last.node].detach())

        def links_of(step: Step) -> Tensor:
            if step.unweighted:
                return first_links.get(step.node, final.new_full((), 1 / final.shape[-1]).expand(final.shape)).detach()
            if step.node not in values:  # only the last steps were to be kept
                return final.new_full((), torch.nan).expand(final.shape)
            return step.layout.read(values[step.node].detach())

        activations = None
        if self.squash and self._squashed and self.squash.output in values:
            poses = self._squashed.read(values[self.squash.output].detach())
            activations = poses.square().sum(-1).sqrt()  # vector_norm is slow on an axis that is not last in memory
        sums = self._vote_sums(values) if vote_sums else None
        return LayerTrace([*map(links_of, self.steps[:-1]), final], activations, sums, kind=self.kind)

    @cached_property
    def _squashed(self) -> Layout | None:
        return self.squash and self.outputs_at(self.squash.output)

    def outputs_at(self, node: int) -> Layout | None:
        """The layout [batch, *positions, outputs, dim] of a `node` that was made from the last sum."""
        total, roles = self.steps[-1].total, self.steps[-1].roles
        if total is None or roles is None or self.is_over_edges or roles.outputs[-1].is_looped:
            return None
        groups = [
            [self.graph.follow({total.node: x.in_sum}, node).get(node) if x.size > 1 else x.in_sum for x in group]
            for group in ([roles.batch], roles.positions, roles.outputs, roles.pose)
        ]
        batch, *rest = ([span for span in group if span] for group in groups)
        return None if any(None in group for group in groups) else Layout.of(batch[0], *rest)

    def poses(self, values: Mapping[int, Tensor]) -> Tensor | None:
        """The squashed outputs, or else the last weighted sum."""
        total = self.steps[-1].total
        node = self.squash.output if self.squash else total.node if total else None
        layout = None if node is None else self.outputs_at(node)
        return None if node is None or layout is None else layout.read(values[node].detach())

    def votes(self, values: Mapping[int, Tensor]) -> Tensor | None:
        """The terms of the last weighted sum, with every link 1."""
        total, roles = self.steps[-1].total, self.steps[-1].roles
        if total is None or roles is None or self.is_over_edges:
            return None
        again, operands = self._with_links_of_one(total, values), self.graph.nodes[total.node].operands
        source = total.votes if total.product == total.node else operands[0]
        terms, letters = again.get(source, values[source]), self.graph.subscripts(total.node)[0][operands.index(source)]
        strides = {x: span_of(terms.shape, axis).stride for axis, x in enumerate(letters) if terms.shape[axis] > 1}
        groups = [[roles.batch], *([each] for each in roles.positions), roles.inputs, roles.outputs, roles.pose]
        layout = Layout(tuple(tuple(Span(x.size, strides.get(x.letter, 0) * x.inner) for x in axis) for axis in groups))
        return layout.read(terms.detach()) if layout.shape[:-1] == self.layout.shape else None

    def _with_links_of_one(self, total: WeightedSum, values: Mapping[int, Tensor]) -> dict[int, Tensor]:
        again = {each: torch.ones_like(values[each]) for each in (total.weights, *total.activations)}
        for index in total.between:
            again[index] = self.graph.nodes[index].rerun(lambda each: again.get(each, values[each]).detach())
        return again

    def _vote_sums(self, values: Mapping[int, Tensor]) -> Tensor | None:
        """The last weighted sum again, with every link 1."""
        total = self.steps[-1].total
        layout = self.outputs_at(total.node) if total and total.votes_differ else None
        if total is None or layout is None or self.graph.nodes[total.node].name in ops.PRODUCTS:  # that is one term
            return None
        return layout.read(self._with_links_of_one(total, values)[total.node])
