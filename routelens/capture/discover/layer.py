"""A routed layer that was found in a recorded pass, and how its values are read from the tape."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph
from routelens.capture.discover.layout import Layout
from routelens.capture.discover.squashes import Squash
from routelens.capture.discover.steps import Step
from routelens.capture.trace import LayerTrace
from routelens.errors import InputError

HOW_TO_MARK = "name the links with one line, c = routelens.mark(c, batch=0, inputs=1, outputs=2)"


@dataclass
class Layer:
    flow: OpGraph
    kind: str  # "softmax", "gate" or "mark"
    owner: str
    steps: list[Step]
    name: str = ""
    squash: Squash | None = None  # of the last sum

    def read(self, values: dict[int, Tensor], vote_sums: bool = False) -> LayerTrace:
        last = self.steps[-1]
        if last.layout.repeats and not last.layout.repeats_agree(values[last.node]):
            raise InputError(f"the links of {self.name} differ from one entry of a pose to the next; {HOW_TO_MARK}")
        links = [step.layout.read(self._dense(step, values)) for step in self.steps]
        activations = None
        if self.squash and self._squashed and self.squash.output in values:
            poses = self._squashed.read(values[self.squash.output].detach())
            activations = poses.square().sum(-1).sqrt()  # vector_norm is slow on an axis that is not last in memory
        return LayerTrace(links, activations, self._vote_sums(values) if vote_sums else None)

    def _dense(self, step: Step, values: dict[int, Tensor]) -> Tensor:
        """Experts outside the top k get a link of 0."""
        links = values[step.node].detach()
        if step.chosen is None:
            return links
        scores = self.flow.nodes[self.flow.nodes[step.chosen].operands[0]]
        axis = ops.softmax_axis(self.flow.nodes[step.node])
        return links.new_zeros(scores.shape).scatter(axis, values[step.chosen], links)

    @cached_property
    def _squashed(self) -> Layout | None:
        return self.squash and self.outputs_at(self.squash.output)

    def outputs_at(self, node: int) -> Layout | None:
        """[batch, *positions, outputs, dim] of the last sum, in a node that was made from it."""
        total, roles = self.steps[-1].total, self.steps[-1].roles
        if total is None or roles is None:
            return None
        groups = [
            [self.flow.follow({total.node: x.in_sum}, node).get(node) if x.size > 1 else x.in_sum for x in group]
            for group in ([roles.batch], roles.positions, roles.outputs, roles.pose)
        ]
        batch, *rest = ([span for span in group if span] for group in groups)
        return None if any(None in group for group in groups) else Layout.of(batch[0], *rest)

    def _vote_sums(self, values: dict[int, Tensor]) -> Tensor | None:
        """The last weighted sum again, with every link 1."""
        total = self.steps[-1].total
        layout = self.outputs_at(total.node) if total and total.votes_differ else None
        if total is None or layout is None:
            return None
        again = {each: torch.ones_like(values[each]) for each in (total.weights, *total.activations)}
        for index in total.between:
            again[index] = self.flow.nodes[index].rerun(lambda each: again.get(each, values[each]).detach())
        return layout.read(again[total.node])
