"""Finds the weighted sum that a tensor of links goes into. The axis that it sums over is the inputs'."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, Span, Unreadable, span_of
from routelens.capture.discover.operations import Letters

_LINEAR = ops.SCALINGS | ops.ADDITIONS | ops.MASKINGS | {"sub", "rsub", "neg", "dropout"}


class Product(NamedTuple):
    """A multiplication of the links by something that depends on the image."""

    node: int
    position: int  # of the links among its operands
    partner: int
    numbers: Tensor  # for each element of that operand, which link it is


class LinkPath(NamedTuple):
    """How the links reached a node."""

    numbers: Tensor  # for each element of the node, which link it is
    products: tuple[Product, ...] = ()
    nodes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Factor:
    """An axis of the weighted sum's terms. Axes that the model merged are taken apart again."""

    letter: Hashable
    inner: int  # its stride within that letter's axis
    size: int
    link_stride: int
    sum_stride: int = 0  # 0 if it is summed over
    is_batch: bool = False
    normalised: bool = False

    @property
    def in_links(self) -> Span:
        return Span(self.size, self.link_stride)

    @property
    def is_looped(self) -> bool:
        """Whether a loop in Python runs over it."""
        return self.letter is None and self.size > 1

    @property
    def in_sum(self) -> Span:
        return Span(self.size, self.sum_stride)


@dataclass
class WeightedSum:
    node: int
    product: int  # where links meet votes; the same node if one call multiplies and sums
    weights: int  # the links, as they go into that product
    votes: int
    activations: list[int]  # whatever else, of the image, multiplies the links
    between: tuple[int, ...]  # the nodes from the product to the sum
    entry: tuple[int, list[int]]  # the first product on the way, and the links' stride along each axis there
    changed: bool  # the links are scaled or shifted before they weigh the votes
    votes_differ: bool  # each output has votes of its own, unlike the values of attention
    offset: int
    factors: list[Factor]


def find_sum(graph: OpGraph, links: int, normalised: Span | None) -> WeightedSum | None:
    """The weighted sum that `links` go into. Of several, as in EM routing, it is the first with the most terms."""
    best = max(_candidates(graph, links), key=lambda candidate: candidate[0], default=None)
    if best is None:
        return None
    _, node, position, numbers, path = best
    votes = max(path.products, key=lambda product: (_terms(graph, product.node), graph.size(product.partner)))
    factors = _factors(graph, node, position, numbers, normalised)
    # Only an output that stands for "none of these" may be sliced off.
    used, outputs = prod(each.size for each in factors if each.link_stride), normalised.size if normalised else 0
    if normalised and used * outputs == graph.size(links) > used and not any(each.normalised for each in factors):
        # A loop takes the outputs one by one. Its sums are the rows of an axis that no tensor has.
        factors.append(Factor(None, 1, outputs, normalised.stride, graph.size(node), normalised=True))
    elif used != graph.size(links) and (outputs < 3 or used * outputs != graph.size(links) * (outputs - 1)):
        raise Unreadable("its values are used a slice at a time")
    first, operands = path.products[0], graph.subscripts(votes.node)[0]
    strides = [int(_along(first.numbers, axis)[:2].diff().sum()) for axis in range(first.numbers.ndim)]
    others = {
        letter
        for which, operand in enumerate(graph.nodes[votes.node].operands)
        for letter, size in zip(operands[which], graph.nodes[operand].shape, strict=True)
        if which != votes.position and size > 1
    }
    own = zip(operands[votes.position], votes.numbers.shape, strict=True)
    return WeightedSum(
        node=node,
        product=votes.node,
        weights=graph.nodes[votes.node].operands[votes.position],
        votes=votes.partner,
        activations=[product.partner for product in path.products if product is not votes],
        between=tuple(each for each in path.nodes if each >= votes.node),
        entry=(first.node, strides),
        changed=any(_changes_links(graph, each) for each in path.nodes if each < votes.node),
        votes_differ=all(letter in others for letter, size in own if size > 1),
        offset=int(numbers[(0,) * numbers.ndim]) * (used * outputs != graph.size(links)),
        factors=factors,
    )


def sum_along(graph: OpGraph, links: int, axis: int) -> WeightedSum | None:
    """The sum that some links weigh, if it runs over this axis of theirs."""
    with suppress(Unreadable):
        total = find_sum(graph, links, span_of(graph.nodes[links].shape, axis))
        return total if total and any(each.normalised and not each.sum_stride for each in total.factors) else None
    return None


def _candidates(graph: OpGraph, links: int) -> Iterator[tuple[tuple[bool, int], int, int, Tensor, LinkPath]]:
    """Yield each sum that the links weigh. The links are numbered, and the numbers are moved as the links were."""
    paths = {links: LinkPath(torch.arange(graph.size(links), dtype=torch.int32).view(graph.nodes[links].shape))}
    for index in graph.reached(paths):
        node = graph.nodes[index]
        position = next(which for which, operand in enumerate(node.operands) if operand in paths)
        numbers, products, nodes = paths[node.operands[position]]
        nodes = (*nodes, index)
        if node.name in ops.MOVES:
            if (moved := _moved(graph, index, paths)) is not None:
                paths[index] = LinkPath(moved, products, nodes)
            continue
        contracted = bool(products) and graph.nodes[products[-1].node].name in ops.CONTRACTIONS
        if node.name in ops.PRODUCTS | ops.CONTRACTIONS and not contracted:
            partners = [each for each in node.operands if graph.is_data(each) and not graph.depends(each, links)]
            if partners:
                products = (*products, Product(index, position, max(partners, key=graph.size), numbers))
        multiplied_here = bool(products) and products[-1].node == index
        if node.name in (_LINEAR if products else ops.ELEMENTWISE) and not contracted:
            paths[index] = LinkPath(numbers.expand(node.shape), products, nodes)
            # Where a loop takes the inputs one by one, each product is a whole term of the sum.
            if multiplied_here and any(graph.nodes[each].name in ops.ADDITIONS for each in graph.users[index]):
                yield (False, 0), index, position, numbers, paths[index]
        elif ((node.name in ops.SUMS or node.adds_rows) and products) or (
            node.name in ops.CONTRACTIONS and multiplied_here
        ):
            operands, result = graph.subscripts(index)
            summed = [axis for axis, letter in enumerate(operands[position]) if letter not in result]
            several = any(len(_along(numbers, axis).unique()) > 1 for axis in summed)
            # A layer may have a single input, and first links may be the same for all inputs.
            if several or _terms(graph, index) == graph.size(index) or graph.nodes[links].name == "constant":
                yield (several, _terms(graph, index)), index, position, numbers, LinkPath(numbers, products, nodes)
            again = _terms(graph, index) == node.size and all(graph.nodes[x].reduces for x in graph.users[index])
            if (multiplied_here or again) and all(numbers.shape[axis] == 1 for axis in summed):
                paths[index] = LinkPath(
                    _arranged(numbers, operands[position], result).expand(node.shape), products, nodes
                )


def _moved(graph: OpGraph, index: int, paths: dict[int, LinkPath]) -> Tensor | None:
    node = graph.nodes[index]
    if any(operand not in paths for operand in node.operands):
        return None
    numbers = paths[node.operands[0]].numbers
    if node.name in ops.RESHAPES:
        return numbers.reshape(node.shape)
    if node.name == "expand_as":
        return numbers.expand(node.shape)
    return node.rerun(lambda operand: paths[operand].numbers.detach())  # a new object, which transpose_ may change


def _changes_links(graph: OpGraph, index: int) -> bool:
    """Whether a node changes the links by more than a guard against a division by zero."""
    node = graph.nodes[index]
    tiny = node.name in ops.ADDITIONS | ops.CLAMPS and len(node.operands) == 1
    return node.name in ops.ELEMENTWISE and node.name != "dropout" and not tiny


def _along(numbers: Tensor, axis: int) -> Tensor:
    return numbers[tuple(slice(None) if each == axis else 0 for each in range(numbers.ndim))]


def _arranged(tensor: Tensor, letters: Letters, wanted: Letters) -> Tensor:
    order = sorted(range(tensor.ndim), key=lambda axis: wanted.index(letters[axis]) if letters[axis] in wanted else -1)
    return tensor.permute(order).reshape([tensor.shape[letters.index(x)] if x in letters else 1 for x in wanted])


def _sizes(graph: OpGraph, index: int, first: int = 0) -> dict[Hashable, int]:
    """The size of each letter of an operation, beginning with those of operand `first`."""
    node, (operands, _) = graph.nodes[index], graph.subscripts(index)
    sizes: dict[Hashable, int] = {}
    for which in (first, *range(len(operands) * (not node.adds_rows))):
        for letter, size in zip(operands[which], graph.nodes[node.operands[which]].shape, strict=True):
            sizes[letter] = max(size, sizes.get(letter, 1))
    return sizes


def _terms(graph: OpGraph, index: int) -> int:
    return prod(_sizes(graph, index, -1).values())


def _factors(graph: OpGraph, index: int, position: int, numbers: Tensor, normalised: Span | None) -> list[Factor]:
    operands, result = graph.subscripts(index)
    batch = None if graph.nodes[index].adds_rows else graph.locate(index, graph.batch)
    low, high = (normalised.stride, normalised.stride * normalised.size) if normalised else (0, 0)
    for axis in range(numbers.ndim):
        numbers = numbers if numbers.stride(axis) else numbers.narrow(axis, 0, 1)
    factors, varying = [], []
    for letter, size in _sizes(graph, index, position).items():
        line = (
            _along(numbers, operands[position].index(letter)) if letter in operands[position] else numbers.new_zeros(1)
        )
        varies = len(line) > 1
        runs = _runs(letter, line) if varies else [Factor(letter, 1, size, 0)]
        if batch is not None and batch[0] == letter:
            for cut in (batch[1], batch[1] * graph.batch_size):
                runs = [part for run in runs for part in _cut(run, cut, run.inner)]
        for cut in (low, high):
            runs = [part for run in runs for part in _cut(run, cut, run.link_stride)]
        stride = span_of(graph.nodes[index].shape, result.index(letter)).stride if letter in result else 0
        factors += [
            replace(
                run,
                sum_stride=stride * run.inner,
                is_batch=(letter, run.inner) == batch and run.size == graph.batch_size,
                normalised=low <= run.link_stride < high,
            )
            for run in runs
            if run.size > 1
        ]
        varying += runs if varies else []
    expected = numbers[(0,) * numbers.ndim]
    for run in varying:
        expected = expected.unsqueeze(-1) + torch.arange(run.size, dtype=torch.int32) * run.link_stride
    if not torch.equal(expected.reshape(numbers.shape), numbers):
        raise Unreadable("its values are rearranged irregularly before they are used")
    return factors


def _runs(letter: Hashable, numbers: Tensor) -> list[Factor]:
    """Split one axis into the nested arithmetic runs of its link numbers, outermost first."""
    runs, inner = [], 1
    while len(numbers) > 1:
        steps = numbers.diff()
        breaks = (steps != steps[0]).nonzero()
        size = int(breaks[0]) + 1 if len(breaks) else len(numbers)
        if len(numbers) % size or steps[0] < 0:
            raise Unreadable("its values are rearranged irregularly before they are used")
        runs.append(Factor(letter, inner, size, int(steps[0])))
        numbers, inner = numbers[::size], inner * size
    return runs[::-1]


def _cut(run: Factor, at: int, stride: int) -> list[Factor]:
    """Split a run where its `stride`, in one tensor or another, reaches `at`."""
    if not stride < at < stride * run.size:
        return [run]
    size = at // stride
    if at % stride or run.size % size:
        raise Unreadable("a reshape mixes its axes before it is used")
    return [Factor(run.letter, run.inner * size, run.size // size, run.link_stride * size), replace(run, size=size)]
