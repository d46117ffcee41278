"""The few values of a forward pass that outlive it. Which are links is known only afterwards, so this errs wide."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable, Iterable, MutableMapping

from torch import Tensor

Trail = dict[int, Tensor]  # by node: the values that a tensor of shares was made from, and its own


class ValueStore:
    """A trail is held while its tensor lives, and for good once it weighs a product.

    With `everything`, all values stay, with their gradients. With `last_steps`, only so many trails of each loop do.
    """

    def __init__(self, everything: bool = False, last_steps: int | None = None) -> None:
        self.everything, self.last_steps = everything, last_steps
        self.by_node: MutableMapping[int, Tensor] = {} if everything else weakref.WeakValueDictionary()
        self._trails: dict[int, tuple[weakref.ref[Tensor], Trail]] = {}
        self._loops: dict[Hashable, deque[Trail]] = {}
        self._loop_of: dict[int, Trail] = {}
        self._kept: list[Tensor] = []
        self._borrowed: dict[int, list[int]] = {}  # by storage: values that the model could still overwrite

    def borrow(self, node: int, tensor: Tensor) -> Tensor:
        """Note a value without copying it. It lasts while the result is held."""
        held = self.by_node.get(node)
        if held is None:
            held = self.by_node[node] = tensor if self.everything else tensor.detach()
        self._borrowed.setdefault(storage_of(tensor), []).append(node)
        return held

    def keep(self, node: int, tensor: Tensor) -> None:
        self._kept.append(self.borrow(node, tensor))

    def extend_trail(self, node: int, tensor: Tensor, operands: Iterable[tuple[int, Tensor]]) -> None:
        trail = {node: self.borrow(node, tensor)}
        for operand, value in operands:
            if operand in self._trails:
                trail.update(self._trails[operand][1])
            else:
                trail[operand] = self.borrow(operand, value)
        if not self.everything:
            self._trails[node] = weakref.ref(tensor, lambda _: self._trails.pop(node, None)), trail

    def keep_trail(self, node: int, origin: int, loop: Hashable) -> None:
        """Shares that began at `origin` weigh a product. `loop` is the same for all the steps of one layer."""
        if node not in self._trails:
            return
        trails = self._loops.setdefault(loop, deque(maxlen=self.last_steps))
        if origin not in self._loop_of:
            if len(trails) == self.last_steps:
                trails[0].clear()
            trails.append(self._loop_of.setdefault(origin, {}))
        self._loop_of[origin].update(self._trails[node][1])

    def end_pass(self) -> None:
        self._trails.clear()

    def rescue(self, tensor: Tensor) -> None:
        """Copy the values that the model is about to overwrite."""
        for node in self._borrowed.pop(storage_of(tensor), ()):
            if (held := self.by_node.get(node)) is None:
                continue
            if self.everything:
                self.by_node[node] = held.clone()
            else:
                held.data = held.clone()


def storage_of(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # sparse tensors, and those inside vmap, have none
        return id(tensor)
