"""Questions about a recorded forward pass: what depends on what, and where an axis goes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from math import prod
from typing import NamedTuple

from routelens.capture.discover import operations as ops
from routelens.capture.discover.operations import Letters, Node, Shape, Site
from routelens.capture.discover.recorder import DATA, WEIGHTS, Key


class Span(NamedTuple):
    """An axis of a tensor, as steps through its elements in row-major order. No reshape changes that."""

    size: int
    stride: int  # 0: the tensor does not have this axis, and is the same all along it


def span_of(shape: Shape, axis: int) -> Span:
    return Span(shape[axis], prod(shape[axis + 1 :]))


def place(span: Span, shape: Shape) -> tuple[int, int] | None:
    """The axis of `shape` that holds all of `span`, and the span's stride within that axis."""
    for axis in range(len(shape)):
        size, stride = span_of(shape, axis)
        if size and stride and span.stride % stride == 0 and size % (span.stride // stride * span.size) == 0:
            return axis, span.stride // stride
    return None


class OpGraph:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.users: dict[int, list[int]] = defaultdict(list)
        self._ancestors: list[int] = []  # as bit sets
        self._subscripts: dict[int, tuple[list[Letters], Letters]] = {}
        for index, node in enumerate(nodes):
            ancestors = 1 << index
            for operand in dict.fromkeys(node.operands):
                self.users[operand].append(index)
                ancestors |= self._ancestors[operand]
            self._ancestors.append(ancestors)

    def depends(self, node: int, on: int) -> bool:
        return bool(self._ancestors[node] >> on & 1)

    def is_data(self, node: int) -> bool:
        return bool(self.nodes[node].flags & DATA)

    def is_learned(self, node: int) -> bool:
        """Whether it comes from parameters alone."""
        return self.nodes[node].flags & (DATA | WEIGHTS) == WEIGHTS

    def size(self, node: int) -> int:
        return prod(self.nodes[node].shape)

    def subscripts(self, index: int) -> tuple[list[Letters], Letters]:
        if index not in self._subscripts:
            node = self.nodes[index]
            self._subscripts[index] = ops.subscripts(node, [self.nodes[each].shape for each in node.operands])
        return self._subscripts[index]

    @cached_property
    def keys(self) -> dict[int, Key]:
        """What the tape calls each node when it offers it to `alter`."""
        calls: Counter[tuple[Site, str]] = Counter()
        keys = {}
        for index, node in enumerate(self.nodes):
            if node.name == "input" or (node.func is not None and node.name != "alias"):
                calls[node.site, node.name] += 1
                keys[index] = (node.site, node.name, calls[node.site, node.name])
        return keys

    @cached_property
    def batch_size(self) -> int:
        return next((node.shape[0] for node in self.nodes if node.name == "input" and node.shape), 1)

    @cached_property
    def batch(self) -> dict[int, Span]:
        """Where the first axis of the model's input is in each tensor that still has it."""
        inputs = {
            index: span_of(node.shape, 0)
            for index, node in enumerate(self.nodes)
            if node.name == "input" and node.shape[:1] == (self.batch_size,)
        }
        return self.follow(inputs) if self.batch_size > 1 and inputs else {}

    def follow(self, start: dict[int, Span], until: int | None = None) -> dict[int, Span]:
        """Where an axis of the `start` nodes is in every later node that has it."""
        spans = dict(start)
        for index in range(min(start) + 1, len(self.nodes) if until is None else until + 1):
            for position, operand in enumerate(self.nodes[index].operands):
                if operand in spans and (span := self.carried(index, position, spans[operand])):
                    spans[index] = span
                    break
        return spans

    def ends_in(self, reduction: int, start: dict[int, Span]) -> bool:
        """Whether a reduction runs over an axis of the `start` nodes."""
        spans = self.follow(start, reduction)
        operand = self.nodes[reduction].operands[0]
        found = self.lettered(reduction, 0, spans[operand]) if operand in spans else None
        return found is not None and found[0] not in self.subscripts(reduction)[1]

    def lettered(self, index: int, position: int, span: Span) -> tuple[Hashable, int] | None:
        """The letter that an operation gives to `span` of an operand, and the span's stride within it."""
        found = place(span, self.nodes[self.nodes[index].operands[position]].shape)
        return None if found is None else (self.subscripts(index)[0][position][found[0]], found[1])

    def carried(self, index: int, position: int, span: Span) -> Span | None:
        """Where `span` of an operand is in the result."""
        node = self.nodes[index]
        if node.name in ops.RESHAPES:
            return span
        shape = self.nodes[node.operands[position]].shape
        found, (operands, result) = place(span, shape), self.subscripts(index)
        if found is None or operands[position][found[0]] not in result:
            return None
        axis, inner = found
        size, stride = span_of(node.shape, result.index(operands[position][axis]))
        copies, rest = divmod(size, shape[axis])
        if rest or not size or (copies > 1 and node.name not in (*ops.TILES, "repeat_interleave")):
            return None
        return Span(span.size, stride * inner * (copies if node.name == "repeat_interleave" else 1))

    def earlier(self, index: int, span: Span) -> Iterator[tuple[int, Span]]:
        """The operands that have `span` of the result, and where they have it."""
        node = self.nodes[index]
        if node.name in ops.RESHAPES:
            yield node.operands[0], span
        elif node.operands and (found := place(span, node.shape)):
            operands, result = self.subscripts(index)
            for operand, letters in zip(node.operands, operands, strict=True):
                if result[found[0]] in letters:
                    size, stride = span_of(self.nodes[operand].shape, letters.index(result[found[0]]))
                    if size == node.shape[found[0]]:
                        yield operand, Span(span.size, stride * found[1])

    def holders(self, index: int, span: Span) -> set[str]:
        """Which sides of the nearest learned linear map have this axis: "weights", "data", both or neither."""
        sides: set[str] = set()
        waiting, seen = [(index, span)], set()
        while waiting:
            index, span = waiting.pop()
            node = self.nodes[index]
            if index in seen or node.reduces or node.name in ops.SOFTMAXES:
                continue
            seen.add(index)
            if node.name not in ops.CONTRACTIONS:
                waiting += self.earlier(index, span)
            elif any(map(self.is_learned, node.operands)):
                sides |= {"weights" if self.is_learned(each) else "data" for each, _ in self.earlier(index, span)}
        return sides

    def maker(self, index: int, without: int | None = None) -> frozenset[int]:
        """The parameters that most recently went into a node, by another way than `without`."""
        while operands := [each for each in self.nodes[index].operands if each != without]:
            if learned := [each for each in operands if self.is_learned(each)]:
                parameters = (each for each in range(index) if self.nodes[each].name == "parameter")
                return frozenset(each for each in parameters if any(self.depends(node, each) for node in learned))
            index = max(operands, key=self.size)
        return frozenset()

    def rearranges(self, index: int) -> bool:
        """Whether a node holds just the elements of its operand, in whatever order."""
        node = self.nodes[index]
        whole = node.name == "getitem" and len(node.operands) == 1 and self.size(index) == self.size(node.operands[0])
        return whole or node.name in ops.RESHAPES or node.name in ops.PERMUTES

    def original(self, index: int) -> int:
        """The earliest node that holds the same elements."""
        while self.rearranges(index):
            index = self.nodes[index].operands[0]
        return index
