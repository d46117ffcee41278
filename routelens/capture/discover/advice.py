"""What to tell the user about routing that was not found or could not be read."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, place
from routelens.capture.discover.operations import SHARES, Site, where
from routelens.capture.discover.search import LayerSearch
from routelens.errors import InputError
from routelens.models.wrapping import unwrapped


def nothing_found(model: nn.Module, search: LayerSearch) -> InputError:
    graph, name = search.graph, type(unwrapped(model)).__name__
    if problem := next(problems(search), None):
        return InputError(problem)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return InputError(f"no routing was found in {name}: TorchScript cannot be watched, so give the plain module")
    choices = [index for index, node in enumerate(graph.nodes) if node.name in ("topk", "argmax", "multinomial")]
    if softmaxes := search.left_out:
        lines = ", ".join(dict.fromkeys(where(graph.nodes[index].site) for index in softmaxes[:3]))
        seen, likely = f"its softmax ({lines}) is attention or a read-out", softmaxes[0]
    elif (weights := _likely_links(graph)) is not None:
        node = graph.nodes[weights]
        seen, likely = f"it weighs a sum by `{node.name}` ({where(node.site)}), which was not taken for links", weights
    else:
        chooses = f"; it chooses at {where(graph.nodes[choices[0]].site)}, but applies no weight" if choices else ""
        return InputError(
            f"no routing was found in {name}: it calls no softmax, and no sum is weighted by shares{chooses}. "
            "If it does route, name its links [batch, inputs, outputs] before they are used: c = routelens.mark(c)"
        )
    return InputError(f"no routing was found in {name}: {seen}. If it does route, {how_to_mark(graph, likely)}")


def problems(search: LayerSearch) -> Iterator[str]:
    graph = search.graph
    by_line = {graph.nodes[index].site: (index, reason) for index, reason in search.problems.items()}
    for index, reason in by_line.values():
        yield unreadable(graph, index, reason)


def unreadable(graph: OpGraph, index: int, reason: object) -> str:
    if not graph.nodes[index].flags & SHARES:  # the links themselves were not seen
        links = _likely_links(graph, graph.nodes[index].site)
        advice = "name them with c = routelens.mark(c)" if links is None else how_to_mark(graph, links)
    else:
        advice = how_to_mark(graph, index)
    return f"cannot tell the axes of the links at {where(graph.nodes[index].site)}: {reason}; {advice}"


def how_to_mark(graph: OpGraph, index: int) -> str:
    """A line to paste for the links in this node, with its own variable and axes."""
    node = graph.nodes[index]
    shape, rank = node.shape, len(node.shape)
    batch = found[0] if index in graph.batch and (found := place(graph.batch[index], shape)) else None
    if batch is None and shape[:1] == (graph.batch_size,):
        batch = 0
    axes = [axis for axis in range(rank) if axis != batch]
    axes = [axis for axis in axes if shape[axis] > 1] or axes or [0]
    outputs = ops.axis_of(node, rank) if node.name in ops.SOFTMAXES else None
    outputs = outputs if outputs in axes else axes[-1]
    inputs = tuple(axis for axis in axes if axis != outputs)
    variable = _assigned(node.site)
    marked = f"{variable or 'c'}, batch={batch}, inputs={inputs[0] if len(inputs) == 1 else inputs}, outputs={outputs}"
    at = f"after {where(node.site)}" if variable else f"where the links {list(shape)} are made"
    return f"add this line {at}: {variable or 'c'} = routelens.mark({marked})"


def _likely_links(graph: OpGraph, near: Site | None = None) -> int | None:
    """The smaller factor of a product that is then summed, as it was made. It must vary along two axes."""
    for node in reversed(graph.nodes):
        product = graph.nodes[node.operands[0]] if node.name == "sum" else node
        if node.name in ("sum", "einsum", "matmul", "bmm") and near in (None, node.site) and len(product.operands) == 2:
            weights, votes = sorted(map(graph.original, product.operands), key=graph.size)
            weighs = product.name in ops.PRODUCTS | ops.CONTRACTIONS and graph.size(weights) < graph.size(votes)
            # An agreement is such a product too, but it sums over the last axis.
            over_poses = node.name == "sum" and len(product.shape) - 1 in ops.reduced_axes(node, len(product.shape))
            if weighs and not over_poses and graph.is_data(votes) and not graph.is_learned(weights):
                return weights
    return None


def _assigned(site: Site) -> str | None:
    """The variable that a line assigns to."""
    with suppress(SyntaxError):
        match ast.parse(linecache.getline(*site).strip()).body:
            case [ast.Assign(targets=[ast.Name() | ast.Attribute() as target])]:
                return ast.unparse(target)
    return None
