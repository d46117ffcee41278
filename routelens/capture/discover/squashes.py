"""Finds where a model rescales vectors by a function of their own length, whatever the formula."""

from collections import defaultdict
from typing import NamedTuple

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph


class Squash(NamedTuple):
    vectors: int
    norm: int  # the reduction that measures them
    output: int


def find_squashes(flow: OpGraph) -> list[Squash]:
    norms: dict[int, list[int]] = defaultdict(list)
    for index in range(len(flow.nodes)):
        if (vectors := _measured(flow, index)) is not None and flow.is_data(vectors):
            norms[vectors].append(index)
    outputs = {vectors: _rescaled(flow, vectors, found) for vectors, found in norms.items()}
    return [Squash(vectors, norms[vectors][0], output) for vectors, output in outputs.items() if output is not None]


def squash_of(flow: OpGraph, squashes: list[Squash], total: int) -> Squash | None:
    """The squash that a weighted sum goes into, perhaps after a bias or a change of layout."""
    same = {total}
    for index in range(total + 1, len(flow.nodes)):
        node = flow.nodes[index]
        by_constant = node.name in ops.SCALINGS and sum(map(flow.is_data, node.operands)) == 1
        simple = flow.rearranges(index) or by_constant or node.name in ("add", "radd")
        if simple and same.intersection(node.operands) and flow.size(index) == flow.size(total):
            same.add(index)
    return next((squash for squash in squashes if squash.vectors in same), None)


def _measured(flow: OpGraph, index: int) -> int | None:
    """The tensor whose lengths, or squared lengths, this node holds."""
    node = flow.nodes[index]
    if not node.reduces or node.name not in ops.NORMS | ops.SUMS:
        return None
    if node.name in ops.NORMS:
        return _without_epsilon(flow, node.operands[0])
    terms = flow.nodes[_without_epsilon(flow, node.operands[0])]
    squared = (
        terms.name == "square"
        or (terms.name == "pow" and len(terms.operands) == 1 and terms.args[1:] == (2,))
        or (terms.name in ops.PRODUCTS and len(terms.operands) == 2 and len(set(terms.operands)) == 1)
    )
    return _without_epsilon(flow, terms.operands[0]) if squared else None


def _without_epsilon(flow: OpGraph, index: int) -> int:
    node = flow.nodes[index]
    return node.operands[0] if node.name in ("add", "radd", "abs") and len(node.operands) == 1 else index


def _rescaled(flow: OpGraph, vectors: int, norms: list[int]) -> int | None:
    scales, scaled, output = set(norms), {vectors}, None
    for index in range(vectors + 1, len(flow.nodes)):
        node = flow.nodes[index]
        data = set(filter(flow.is_data, node.operands))
        if data and data <= scales and node.name in ops.ELEMENTWISE | ops.MOVES | {"max", "amax"}:
            scales.add(index)
        elif _without_epsilon(flow, index) == vectors:
            scaled.add(index)
        elif len(data & scaled) == 1 and data <= scales | scaled and flow.size(index) == flow.size(vectors):
            if node.name in ops.SCALINGS or flow.rearranges(index):
                scaled.add(index)
            if node.name in ops.SCALINGS and data & scales:
                output = index
    return output
