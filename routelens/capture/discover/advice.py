"""What to tell the user about routing that was not found or could not be read."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch
from torch import nn

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, place
from routelens.capture.discover.search import ONE_BY_ONE, SQUASHED, LayerSearch
from routelens.capture.discover.sums import sum_along
from routelens.errors import InputError
from routelens.models.wrapping import unwrapped

MARK_THEM = "name its links [batch, inputs, outputs] before they are used: c = routelens.mark(c)"


def nothing_found(model: nn.Module, search: LayerSearch) -> InputError:
    graph, start = search.graph, f"no routing was found in {type(unwrapped(model)).__name__}"
    if problem := next(problems(search), None):
        return InputError(problem)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return InputError(f"{start}: TorchScript cannot be watched, so give the plain module")
    # Of several softmaxes, one that weighs something is a better guess than a read-out.
    softmaxes = sorted(search.left_out, key=lambda index: not _is_applied(graph, index))
    choices = [x for x, node in enumerate(graph.nodes) if node.name in ops.CHOICES and graph.users[x] and node.is_mask]
    weights = _likely_links(graph)
    if softmaxes and (weights is None or _is_applied(graph, softmaxes[0])):
        lines = ", ".join(dict.fromkeys(str(graph.nodes[index].site) for index in softmaxes[:3]))
        seen, weights = f"its softmax ({lines}) is attention or a read-out", softmaxes[0]
        if _attends(graph, weights):
            seen += ", since it runs over the inputs of its sum; in routing or Slot Attention that is the wrong axis"
    elif weights is not None:
        node = graph.nodes[weights]
        seen = f"it weighs a sum by `{node.name}` ({node.site}), which was not taken for links"
    else:
        seen = "it calls no softmax, and weighs no sum"
    if choices and (weights is None or not _is_applied(graph, weights)):
        seen += f"; it chooses at {graph.nodes[choices[0]].site}, but applies no weight to what it chose"
    return InputError(f"{start}: {seen}. If it does route, {_how_to_mark(graph, weights)}")


def problems(search: LayerSearch) -> Iterator[str]:
    by_line: dict[object, tuple[int, str]] = {}
    for index, reason in search.problems.items():
        by_line.setdefault(search.graph.nodes[index].site, (index, reason))
    return (unreadable(search.graph, *each) for each in by_line.values())


def unreadable(graph: OpGraph, index: int, reason: object) -> str:
    node = graph.nodes[index]
    links = _likely_links(graph, index) if reason == SQUASHED else index
    advice = "give it batches of one example" if reason == ONE_BY_ONE else _how_to_mark(graph, links)
    return f"cannot tell the axes of the links at {node.site}: {reason}; {advice}"


def _how_to_mark(graph: OpGraph, index: int | None) -> str:
    """The line that makes these links, with a mark around them."""
    if index is None:
        return MARK_THEM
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
    if inputs and _attends(graph, index):
        inputs, outputs = (outputs,), inputs[-1]
    options = f"batch={batch}, inputs={inputs[0] if len(inputs) == 1 else inputs}, outputs={outputs}"
    made = node.site.expression()
    whole = made if isinstance(made, ast.expr) and node.part is None else None
    if patch := node.site.patched(whole, lambda text: f"routelens.mark({text}, {options})"):
        return f"import routelens, and write {patch.site} as: {patch.code}"
    return f"import routelens, and mark the links {list(shape)} of {node.site}: c = routelens.mark(c, {options})"


def _attends(graph: OpGraph, index: int) -> bool:
    """Whether it is a softmax over the inputs of a sum whose outputs all take the same values."""
    node = graph.nodes[index]
    axis = ops.axis_of(node, len(node.shape)) if node.name in ops.SOFTMAXES else None
    total = None if axis is None else sum_along(graph, index, axis)
    return total is not None and not total.votes_differ


def _is_applied(graph: OpGraph, index: int) -> bool:
    """Whether a node's values weigh a product while they are still shares."""
    shares = {index}
    for each in graph.reached(shares):
        if graph.nodes[each].flags & ops.WEIGHED or graph.nodes[each].name in ops.CONTRACTIONS:
            return True
        shares |= {each} if graph.nodes[each].flags & ops.SHARES else set()
    return not graph.nodes[index].flags & ops.SHARES


def _likely_links(graph: OpGraph, last: int | None = None) -> int | None:
    """A guess at the links: the smaller factor of the last summed product up to the node `last`."""
    for node in reversed(graph.nodes[: last and last + 1]):
        product = graph.nodes[node.operands[0]] if node.name in ops.SUMS else node
        if node.name in ops.SUMS | ops.MATMULS | {"einsum"} and len(product.operands) == 2:
            weights, votes = sorted(map(graph.original, product.operands), key=graph.size)
            weighs = product.name in ops.PRODUCTS | ops.CONTRACTIONS and graph.size(weights) < graph.size(votes)
            # An agreement is such a product too, but it sums over the last axis.
            over_poses = node.reduces and len(product.shape) - 1 in ops.reduced_axes(node, len(product.shape))
            if weighs and not over_poses and graph.nodes[weights].site.file and not graph.is_learned(weights):
                return weights
    return None
