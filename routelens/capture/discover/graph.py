"""Questions about a recorded forward pass: what depends on what, and where an axis goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from functools import cached_property
from heapq import heappop, heappush
from math import prod
from typing import NamedTuple

from routelens.capture.discover import operations as ops
from routelens.capture.discover.operations import DATA, WEIGHTS, Letters, Node

Shape = tuple[int, ...]


class Unreadable(Exception):
    """Links were found, but not which axis is which."""


class Span(NamedTuple):
    """An axis of a tensor, given by its size and its stride in row-major order. A reshape changes neither."""

    size: int
    stride: int  # 0: the tensor does not have this axis, and is the same all along it


def span_of(shape: Shape, axis: int) -> Span:
    return Span(shape[axis], prod(shape[axis + 1 :]))


def span_over(shape: Shape, axes: list[int]) -> Span | None:
    """The span of several `axes` together, or None if another axis lies between them."""
    if not axes or prod(shape[axes[0] : axes[-1] + 1]) != prod(shape[axis] for axis in axes):
        return None
    return Span(prod(shape[axis] for axis in axes), prod(shape[axes[-1] + 1 :]))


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
        self._subscripts: dict[int, tuple[list[Letters], Letters]] = {}

    @cached_property
    def users(self) -> dict[int, list[int]]:
        users = defaultdict(list)
        for index, node in enumerate(self.nodes):
            for operand in dict.fromkeys(node.operands):
                users[operand].append(index)
        return users

    @cached_property
    def _ancestors(self) -> list[int]:
        """Each node's ancestors, itself included, as a set of bits."""
        found: list[int] = []
        for index, node in enumerate(self.nodes):
            ancestors = 1 << index
            for operand in node.operands:
                ancestors |= found[operand]
            found.append(ancestors)
        return found

    def reached(self, *groups: Collection[int]) -> Iterator[int]:
        """Yield the users of the nodes in `groups`, in running order. The caller may add to `groups` on the way."""
        waiting, last = sorted(user for group in groups for each in group for user in self.users[each]), -1
        while waiting:
            if (index := heappop(waiting)) != last and self.size(index):
                yield (last := index)
                for user in self.users[index] if any(index in group for group in groups) else ():
                    heappush(waiting, user)

    def depends(self, node: int, on: int) -> bool:
        return bool(self._ancestors[node] >> on & 1)

    def is_data(self, node: int) -> bool:
        return bool(self.nodes[node].flags & DATA)

    def is_learned(self, node: int) -> bool:
        """Whether it comes from parameters alone."""
        return self.nodes[node].flags & (DATA | WEIGHTS) == WEIGHTS

    def size(self, node: int) -> int:
        return self.nodes[node].size

    def subscripts(self, index: int) -> tuple[list[Letters], Letters]:
        if index not in self._subscripts:
            node = self.nodes[index]
            self._subscripts[index] = ops.subscripts(node, [len(self.nodes[each].shape) for each in node.operands])
        return self._subscripts[index]

    @cached_property
    def _first_input(self) -> Shape:
        shapes = [node.shape for node in self.nodes if node.name == "input" and node.shape]
        return next((shape for shape in shapes if len(shape) > 1), shapes[0] if shapes else (1,))

    @property
    def batch_size(self) -> int:
        return self._first_input[0]

    @cached_property
    def batch(self) -> dict[int, Span]:
        """Where the first axis of the model's input is in each tensor that still has it."""
        spans: dict[int, Span] = {}
        for index, node in enumerate(self.nodes if self.batch_size > 1 else ()):
            given = node.name == "input" and node.shape[:1] == (self.batch_size,)
            if span := span_of(node.shape, 0) if given else self._carried_from(index, spans) or self._regained(node):
                spans[index] = span
        # An axis that later meets the batch is the batch too, as that of a node's neighbours is.
        for index in range(max(spans, default=0), 0, -1):
            lacking = [each for each in self.nodes[index].operands if each not in spans and self.is_data(each)]
            if index in spans and lacking and self.nodes[index].name not in ops.SCATTERS:
                spans |= {each: span for each, span in self.earlier(index, spans[index]) if each in lacking}
        return spans

    def _regained(self, node: Node) -> Span | None:
        """The batch axis of a reshape back to [batch, tokens, ...], after the tokens were shared out among experts."""
        if node.name in ops.RESHAPES and len(node.shape) > 2 and node.shape[:2] == self._first_input[:2]:
            rows = self.nodes[node.operands[0]].shape[:1]
            return span_of(node.shape, 0) if node.flags & DATA and rows == (node.shape[0] * node.shape[1],) else None
        return None

    def follow(self, start: dict[int, Span], until: int) -> dict[int, Span]:
        """Where an axis of the `start` nodes is in every later node that has it."""
        spans = dict(start)
        for index in range(min(start) + 1, until + 1):
            if span := self._carried_from(index, spans):
                spans[index] = span
        return spans

    def _carried_from(self, index: int, spans: dict[int, Span]) -> Span | None:
        for position, operand in enumerate(self.nodes[index].operands):
            if operand in spans and (span := self.carried(index, position, spans[operand])):
                return span
        return None

    def ends_in(self, reduction: int, start: dict[int, Span]) -> bool:
        """Whether a reduction runs over an axis of the `start` nodes."""
        spans = self.follow(start, reduction)
        found = self.locate(reduction, spans)
        return found is not None and found[0] not in self.subscripts(reduction)[1]

    def locate(self, index: int, spans: dict[int, Span]) -> tuple[Hashable, int] | None:
        """The letter that an operation gives to a followed axis, and that axis's stride within the letter."""
        for position, operand in enumerate(self.nodes[index].operands):
            if operand in spans and (found := place(spans[operand], self.nodes[operand].shape)):
                return self.subscripts(index)[0][position][found[0]], found[1]
        return None

    def carried(self, index: int, position: int, span: Span) -> Span | None:
        """Where `span` of an operand is in the result."""
        node = self.nodes[index]
        shape = self.nodes[node.operands[position]].shape
        if node.name in ops.RESHAPES or (node.name in ops.ELEMENTWISE and shape == node.shape):
            return span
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
        elif node.name in ops.ELEMENTWISE and not place(span, node.shape):
            yield from ((each, span) for each in node.operands if self.nodes[each].shape == node.shape)
        elif node.operands and (found := place(span, node.shape)):
            operands, result = self.subscripts(index)
            for operand, letters in zip(node.operands, operands, strict=True):
                if result[found[0]] in letters:
                    size, stride = span_of(self.nodes[operand].shape, letters.index(result[found[0]]))
                    if size == node.shape[found[0]]:
                        yield operand, Span(span.size, stride * found[1])

    def traced_back(self, index: int, span: Span, target: int) -> Span | None:
        """Where an axis of one node was in an earlier one."""
        if index <= target:
            return span if index == target else None
        earlier = (each for each in self.earlier(index, span) if self.depends(each[0], target))
        return next(filter(None, (self.traced_back(*each, target) for each in earlier)), None)

    def sides_with_axis(self, index: int, span: Span) -> set[str]:
        """Which sides of the nearest learned linear map have this axis: "weights", "data", both or neither.

        It is "maps" where each entry comes from a map of its own.
        """
        sides: set[str] = set()
        waiting, seen = [(index, span)], set()
        while waiting:
            index, span = waiting.pop()
            node = self.nodes[index]
            if index in seen or node.name in ops.SOFTMAXES:
                continue
            seen.add(index)
            if node.reduces or node.name in ops.CONTRACTIONS:  # a map may also be written as (weights * x).sum(-1)
                if node.reduces and self.nodes[node.operands[0]].name in ops.PRODUCTS:
                    index, span = next(self.earlier(index, span), (index, span))
                if any(map(self.is_learned, self.nodes[index].operands)):
                    sides |= {"weights" if self.is_learned(each) else "data" for each, _ in self.earlier(index, span)}
            elif earlier := list(self.earlier(index, span)):
                waiting += earlier
            elif (
                node.name in ops.JOINS
                and len({self.latest_parameters(each) for each in node.operands}) == span.size > 1
            ):
                sides.add("maps")
        return sides

    def latest_parameters(self, index: int, without: int | None = None) -> frozenset[int]:
        """The parameters that most recently went into a node, not counting any way through the node `without`."""
        while operands := [each for each in self.nodes[index].operands if each != without]:
            waiting = [each for each in operands if self.is_learned(each)]
            for each in waiting:
                waiting += [x for x in self.nodes[each].operands if x not in waiting]
            if waiting:
                return frozenset(each for each in waiting if self.nodes[each].name == "parameter")
            index = max(operands, key=lambda each: (self.size(each), self.nodes[each].flags & WEIGHTS))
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
