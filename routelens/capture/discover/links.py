"""Picks the links among the tensors that some weights went through on their way to a sum.

The links are the last of them that was masked or normalised over the outputs. A bias, an input activation, a constant
factor or one normalisation over the inputs comes after the links.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, Span, Unreadable, span_of, span_over
from routelens.capture.discover.shares import EXPONENTIALS, divisor_of, origin_of, path_to
from routelens.capture.discover.steps import Step, routing_step


class Candidate(NamedTuple):
    node: int
    axis: Span | None  # along which it sums to 1
    normaliser: int | None = None
    masked: bool = False


def candidates(graph: OpGraph, path: list[int]) -> tuple[Candidate, ...]:
    """The tensors along `path` that may be the links, with the likeliest first."""
    origin = origin_of(graph.nodes, path)
    found: list[Candidate] = []
    unnormalised = [origin]
    for place in range(path.index(origin), len(path)):
        index = path[place]
        node = graph.nodes[index]
        others = [each for each in node.operands if each != path[place - 1]] if index != origin else []
        if axes := _normalised_along(graph, path[: place + 1]):
            found += [Candidate(index, axis, index) for axis in axes]
        elif index == origin or _is_neutral(graph, index, others):
            continue
        elif _masks(graph, index, others):
            kept = (Candidate(index, axis, x.normaliser, True) for x in found if (axis := _axis_at(graph, x, index)))
            found = list(kept)[:1] or _chosen_along(graph, path[:place], index)
            unnormalised.append(index)
        elif node.name in ops.SCALINGS and any(
            graph.size(x) == node.size and graph.nodes[x].flags & (ops.DATA | ops.NORMALISED) for x in others
        ):
            if node.size >= graph.size(origin):  # these links are the last ones, updated
                found, unnormalised = [], [index]
        elif all(graph.depends(x, origin) or graph.nodes[x].name in ops.RECIPROCALS for x in others):
            unnormalised.append(index)
        elif found or graph.nodes[origin].name == "constant":
            break
    if not found:
        return (Candidate(max(unnormalised[::-1], key=graph.size), None),)
    last, masked = found[-1].node, any(each.masked for each in found)
    axes = list(dict.fromkeys(filter(None, (_axis_at(graph, each, last) for each in found[::-1]))))
    if len(found) > 2 and len(axes) > 1:  # Sinkhorn's steps: either axis may be the outputs
        return tuple(Candidate(last, axis, None, masked) for axis in axes)
    return tuple(each._replace(masked=masked) for each in found[::-1])


def step_of(graph: OpGraph, options: tuple[Candidate, ...]) -> Step | None:
    """The step of the first candidate that is normalised over the outputs, or else of the last, which may be faulty."""
    for each in options:
        try:
            step = routing_step(graph, each.node, each.axis)
        except Unreadable:
            if each is options[-1]:
                raise
            continue
        if step and (each is options[-1] or step.is_sound):
            # A constant that is divided by its sum has no axis that could be wrong.
            computed = graph.is_data(each.node) or any(
                graph.nodes[x].name in EXPONENTIALS for x in path_to(graph.nodes, each.node)
            )
            return replace(step, normaliser=each.normaliser if computed else None, masked=each.masked)
    return None


def _normalised_along(graph: OpGraph, path: list[int]) -> list[Span]:
    """The axes along which the last node of a path was made to sum to 1, in the order in which that was done."""
    node = graph.nodes[path[-1]]
    if node.name in ops.SOFTMAXES and node.shape:
        return [span_of(node.shape, ops.axis_of(node, len(node.shape)) or 0)]
    if total := divisor_of(graph.nodes, node):
        return list(filter(None, [_reduced(graph, total)]))
    axes: list[Span] = []
    for index in path[-2::-1] if node.name == "exp" else ():  # it may have been normalised in logarithms
        earlier = graph.nodes[index]
        subtracted = graph.nodes[graph.original(earlier.operands[-1])] if earlier.name == "sub" else earlier
        if earlier.name == "log_softmax":
            axes.append(span_of(earlier.shape, ops.axis_of(earlier, len(earlier.shape)) or 0))
        elif subtracted.name == "logsumexp" and (axis := _reduced(graph, subtracted)):
            axes.append(axis)
        elif earlier.name not in ops.RESHAPES and not (
            axes and earlier.name in ops.ADDITIONS and not earlier.operands[1:]
        ):
            break
    return axes[::-1]


def _chosen_along(graph: OpGraph, path: list[int], index: int) -> list[Candidate]:
    """For weights that nothing normalises, take the axis of the top-k choice that masks them as the outputs."""
    for each, user in ((x, user) for x in path for user in graph.users[x]):
        choice, shape = graph.nodes[user], graph.nodes[each].shape
        axis = ops.axis_of(choice, len(shape)) if choice.name in ops.CHOICES and graph.depends(index, user) else None
        if axis is not None and shape == graph.nodes[index].shape:
            return [Candidate(index, span_of(shape, axis), None, True)]
    return []


def _reduced(graph: OpGraph, reduction: ops.Node) -> Span | None:
    shape = graph.nodes[reduction.operands[0]].shape
    return span_over(shape, ops.reduced_axes(reduction, len(shape)))


def _axis_at(graph: OpGraph, candidate: Candidate, index: int) -> Span | None:
    if candidate.axis and graph.nodes[index].name in ops.SCATTERS:  # the top k go back to where they came from
        return candidate.axis if graph.nodes[index].shape == graph.nodes[candidate.node].shape else None
    return candidate.axis and graph.follow({candidate.node: candidate.axis}, index).get(index)


def _is_neutral(graph: OpGraph, index: int, others: list[int]) -> bool:
    """Whether a node only moves the weights, picks among them, or changes them all by one number."""
    name = graph.nodes[index].name
    if name not in ops.ELEMENTWISE | ops.SCATTERS:
        return name not in ops.JOINS or not any(graph.nodes[each].flags & ops.NORMALISED for each in others)
    return name in ops.SCALINGS | ops.ADDITIONS | {"dropout", "nan_to_num"} and not others


def _masks(graph: OpGraph, index: int, others: list[int]) -> bool:
    """Whether a node drops some weights, joins them to others, or puts a hard choice in their place."""
    name = graph.nodes[index].name
    if name in ops.PRODUCTS:
        factor = graph.nodes[others[0]]
        return factor.is_mask or (not factor.flags and factor.size > 1)  # or one that was built from Python's numbers
    return name in ops.MASKINGS | ops.SCATTERS | ops.JOINS or _adds_choice(graph, index)


def _adds_choice(graph: OpGraph, index: int) -> bool:
    """Whether a node is a straight-through choice, hard - soft.detach() + soft, however that is bracketed."""
    node = graph.nodes[index]
    terms = [graph.original(each) for each in node.operands] if node.name in ops.ADDITIONS | {"sub"} else []
    return any(graph.size(x) == node.size and (graph.nodes[x].is_mask or _adds_choice(graph, x)) for x in terms)
