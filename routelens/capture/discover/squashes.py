"""Finds where a model rescales vectors by a function of their own length, whatever the formula."""

from collections import defaultdict
from typing import NamedTuple

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph
from routelens.capture.discover.shares import squared


class Squash(NamedTuple):
    vectors: int
    norm: int  # the reduction that measures them
    output: int


def find_squashes(graph: OpGraph) -> list[Squash]:
    norms: dict[int, list[int]] = defaultdict(list)
    for index in range(len(graph.nodes)):
        if (vectors := _measured(graph, index)) is not None and graph.is_data(vectors):
            norms[vectors].append(index)
    outputs = {vectors: _rescaled(graph, vectors, found) for vectors, found in norms.items()}
    return [Squash(vectors, norms[vectors][0], output) for vectors, output in outputs.items() if output is not None]


def squash_of(graph: OpGraph, squashes: list[Squash], total: int) -> Squash | None:
    """The squash that a weighted sum goes into, perhaps after a bias or a change of layout."""
    same = {total}
    for index in graph.reached(same):
        node = graph.nodes[index]
        by_constant = node.name in ops.SCALINGS and sum(map(graph.is_data, node.operands)) == 1
        simple = graph.rearranges(index) or by_constant or node.name in ("add", "radd")
        if simple and same.intersection(node.operands) and graph.size(index) == graph.size(total):
            same.add(index)
    return next((squash for squash in squashes if squash.vectors in same), None)


def _measured(graph: OpGraph, index: int) -> int | None:
    """The tensor whose lengths, or squared lengths, this node holds."""
    node = graph.nodes[index]
    if node.name in ("einsum", "linalg_vecdot") and len(node.operands) == 2 and len(set(node.operands)) == 1:
        return node.operands[0] if len(set(graph.subscripts(index)[0])) == 1 else None
    if not node.reduces or node.name not in ops.NORMS | {"sum"}:  # with a mean, it is an RMS norm
        return None
    terms = _without_epsilon(graph, node.operands[0])
    vectors = terms if node.name in ops.NORMS else squared(graph.nodes[terms])
    return None if vectors is None else _without_epsilon(graph, vectors)


def _without_epsilon(graph: OpGraph, index: int) -> int:
    node = graph.nodes[index]
    return node.operands[0] if node.name in ("add", "radd", "abs") and len(node.operands) == 1 else index


def _rescaled(graph: OpGraph, vectors: int, norms: list[int]) -> int | None:
    scales, scaled, output = set(norms), {vectors}, None
    for index in graph.reached(scales, scaled):
        node = graph.nodes[index]
        data = set(filter(graph.is_data, node.operands))
        if data and data <= scales and node.name in ops.ELEMENTWISE | ops.MOVES | {"max", "amax"}:
            scales.add(index)
        elif _without_epsilon(graph, index) == vectors:
            scaled.add(index)
        elif len(data & scaled) == 1 and data <= scales | scaled and graph.size(index) == graph.size(vectors):
            if node.name in ops.SCALINGS or graph.rearranges(index):
                scaled.add(index)
            if node.name in ops.SCALINGS and data & scales:
                output = index
    return output
