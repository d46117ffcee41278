"""The values that are kept from a forward pass: all that may be links, since that is known only afterwards."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping, MutableMapping

from torch import Tensor

from routelens.capture.discover import operations as ops, shares
from routelens.capture.discover.operations import SHARES, WEIGHED, Node
from routelens.kernels.memory import return_freed_memory

Trail = dict[int, Tensor]  # by node: the values that a tensor of shares was made from, and its own

_PICKING = shares.PICKS | ops.MASKINGS | {"getitem"}  # these need the scores that they pick from
_SUMMING = ops.REDUCTIONS | (shares.MULTIPLYING - ops.PRODUCTS)
_SAME_TERMS = ops.MOVES | ops.SCALINGS
NOTABLE = _SUMMING | ops.SCALINGS | {"mark"}  # no other operation matters here, unless it makes shares


class ValueStore:
    """Keeps the values behind each tensor of shares (its trail) while it lives, and for good once it weighs a product.

    With `everything`, all values are kept, with their gradients. With `last_steps`, only that many trails of each loop
    are kept.
    """

    def __init__(self, everything: bool = False, last_steps: int | None = None) -> None:
        self.everything, self.last_steps = everything, last_steps
        self.by_node: MutableMapping[int, Tensor] = {} if everything else weakref.WeakValueDictionary()
        self._trails: dict[int, tuple[weakref.ref[Tensor] | None, int, Trail]] = {}  # with the node where each began
        self._loops: dict[int, deque[Trail]] = {}  # by the node of the votes
        self._steps: dict[int, Trail] = {}  # by the node where the shares began
        self._kept: list[Tensor] = []
        self._borrowed: dict[int, list[int]] = {}  # by storage: values that the model could still overwrite
        self._sum_sizes: set[int] = set()
        self._latest_sum = ""
        self._forgotten = 0  # steps

    def note(self, nodes: list[Node], index: int, results: list[Tensor], operands: Mapping[int, Tensor]) -> None:
        """Keep what may be links, the choices that they went through, and what may be squashed outputs."""
        node = nodes[index]
        name, flags, tensor = node.name, node.flags, results[node.part or 0]
        if name == "mark" or name == "constant":  # a copy, since it may be a buffer that the model fills again
            self._kept.append(self.by_node.setdefault(index, tensor.detach().clone()))
        elif self.everything:
            self.by_node[index] = tensor
        if flags & SHARES:
            self._extend_trail(nodes, index, results, operands)
        if flags & WEIGHED:
            self._keep_trail(nodes, node)
        if name in _SUMMING:
            self._latest_sum = name
            while not node.flags & WEIGHED and node.operands and (node is nodes[index] or node.name in _SAME_TERMS):
                node = max([nodes[each] for each in node.operands], key=lambda each: each.size)
            if node.flags & WEIGHED:
                self._sum_sizes.add(tensor.numel())
        elif name in ops.SCALINGS and self._latest_sum != "mean" and tensor.numel() in self._sum_sizes:
            self._kept.append(self._borrow(index, tensor))  # after a mean, it would be an RMS norm

    def rescue(self, tensor: Tensor) -> None:
        """Copy the values that the model is about to overwrite."""
        for index in self._borrowed.pop(storage_of(tensor), ()):
            if (held := self.by_node.get(index)) is None:
                continue
            if self.everything:
                self.by_node[index] = held.clone()
            else:
                held.data = held.clone()

    def end_pass(self) -> None:
        self._trails.clear()

    def _borrow(self, index: int, tensor: Tensor) -> Tensor:
        """Note a value without copying it. It lasts while the result is held."""
        held = self.by_node.get(index)
        if held is None:
            held = self.by_node[index] = tensor if self.everything else tensor.detach()
        self._borrowed.setdefault(storage_of(tensor), []).append(index)
        return held

    def _extend_trail(
        self, nodes: list[Node], index: int, results: list[Tensor], operands: Mapping[int, Tensor]
    ) -> None:
        node, origin = nodes[index], index
        tensor, picks = results[node.part or 0], node.name in _PICKING
        trail = {index: self._borrow(index, tensor)}
        if picks and len(results) == 2:
            trail[index + 1] = self._borrow(index + 1, results[1])
        for operand in node.operands:
            if operand in self._trails:
                _, began, earlier = self._trails[operand]
                origin = began if origin == index and node.name not in ops.SOFTMAXES else origin
                trail.update(earlier)
            elif operand in operands and (picks or nodes[operand].is_mask):
                trail[operand] = self._borrow(operand, operands[operand])
        if not self.everything:
            self._trails[index] = weakref.ref(tensor, lambda _: self._trails.pop(index, None)), origin, trail

    def _keep_trail(self, nodes: list[Node], product: Node) -> None:
        if (weights := shares.weights_of(nodes, product)) not in self._trails:
            return
        _, origin, trail = self._trails[weights]
        if origin not in self._steps:
            self._steps[origin] = {}
            if self.last_steps:
                self._forget_earlier_steps(nodes, [each for each in product.operands if each != weights], origin)
        self._steps[origin].update(trail)

    def _forget_earlier_steps(self, nodes: list[Node], others: list[int], origin: int) -> None:
        """Drop a layer's oldest trail beyond `last_steps`. A layer is known by the votes that its steps share."""
        votes = max(others, key=lambda each: nodes[each].size)
        while nodes[votes].name in ops.MOVES and len(nodes[votes].operands) == 1:
            votes = nodes[votes].operands[0]
        steps = self._loops.setdefault(votes, deque())
        steps.append(self._steps[origin])
        if len(steps) > (self.last_steps or 0):
            steps.popleft().clear()
            self._forgotten += 1
            # Our small notes of each step split the blocks that the model frees, so that it cannot use them again.
            if self._forgotten % 16 == 0:
                return_freed_memory()


def storage_of(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # sparse tensors, and those inside vmap, have none
        return id(tensor)
