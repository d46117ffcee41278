"""Follows a gate's scores, one by one, through the model's own choices of experts."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import Unreadable
from routelens.capture.discover.operations import SHARES
from routelens.capture.discover.shares import Nodes, path_to


class Numbering:
    """Numbers the scores from 1, and moves the numbers as the model moved the scores. Other entries get 0."""

    def __init__(self, nodes: Nodes, values: Mapping[int, Tensor], scores: int, device: torch.device) -> None:
        self.nodes, self.values, self.scores, self.device = nodes, values, scores, device
        self._numbers = {scores: torch.arange(1, nodes[scores].size + 1, device=device).view(nodes[scores].shape)}

    def covers(self, index: int) -> bool:
        return index in self._numbers or path_to(self.nodes, index)[0] == self.scores

    def of(self, index: int) -> Tensor:
        if index not in self._numbers:
            self._numbers[index] = self._moved(index, path_to(self.nodes, index, limit=2)[0])
        return self._numbers[index]

    def _moved(self, index: int, source: int) -> Tensor:
        node, numbers = self.nodes[index], self.of(source)
        if node.name in ops.RESHAPES:
            return numbers.reshape(node.shape)
        if node.name in ops.CHOICES and (axis := ops.axis_of(node, numbers.ndim)) is not None and node.part == 0:
            chosen = self.values[index + 1]
            chosen = chosen if chosen.ndim == numbers.ndim else chosen.unsqueeze(axis)
            return numbers.gather(axis, chosen).view(node.shape)
        if node.reduces or node.name == "einsum":
            return self._summed(index, source)
        filled = node.name in ops.SCATTERS and source == node.operands[0]  # some scores are overwritten by a constant
        if node.name in ops.MOVES | ops.GATHERS | ops.SCATTERS | {"pad"} and not (filled and self._alone(index)):
            return node.rerun(lambda each: self._operand(each, node, source))
        if node.name in ops.ADDITIONS and node.flags & SHARES and not self._alone(index):
            return self._added(index)
        return numbers.expand(node.shape)

    def _alone(self, index: int) -> bool:
        """Whether just one operand holds weights of this gate."""
        operands = self.nodes[index].operands
        return sum(bool(self.nodes[each].flags & SHARES) and self.covers(each) for each in operands) < 2

    def _operand(self, index: int, user: ops.Node, source: int) -> Tensor:
        if index == source or (self.nodes[index].flags & SHARES and self.covers(index)):
            return self.of(index).clone() if user.name in ops.SCATTERS else self.of(index).detach()
        value = self.values.get(index)
        if value is not None and not value.is_floating_point():
            return value
        return torch.zeros(self.nodes[index].shape, dtype=torch.int64, device=self.device)

    def _added(self, index: int) -> Tensor:
        """The numbers of a sum of the first and second choices' weights, where each entry comes from one of them."""
        first, second = self.nodes[index].operands
        if max(self.nodes[first].size, self.nodes[second].size) < self.nodes[index].size:
            raise Unreadable("it scores pairs of keys, and not each expert")
        return torch.where(self.values[first] != 0, self.of(first), self.of(second))

    def _summed(self, index: int, source: int) -> Tensor:
        """The numbers of a sum in which all scores but one are masked, so that it picks that one."""
        node, present = self.nodes[index], (self.values[source] != 0).cpu().double()

        def summed(terms: Tensor) -> Tensor:
            return node.rerun(lambda each: terms if each == source else self.values[each].cpu().double())

        numbers = present * self.of(source).cpu()
        if node.name in ops.SUMS | {"einsum"} and (summed(present) > 1).any():
            raise Unreadable("it adds up the weights of several experts before it uses them")
        return summed(numbers).long().to(self.device)
