"""The layers that a model names itself, with `mark`."""

from __future__ import annotations

from contextlib import suppress

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, Span, Unreadable, place, span_of
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.layout import Layout
from routelens.capture.discover.steps import Step, routing_step
from routelens.errors import InputError


def marked_layers(graph: OpGraph) -> list[Layer]:
    groups: list[list[int]] = []
    sums = {index: _step_from_sum(graph, index) for index, node in enumerate(graph.nodes) if node.name == "mark"}
    for index in sums:
        group = next((each for each in reversed(groups) if _continues(graph, each[-1], index, sums)), None)
        if group is None:
            groups.append(group := [])
        group.append(index)
    layers = []
    for group in groups:
        first = graph.nodes[group[0]]
        full = tuple(map(max, zip(*(graph.nodes[index].shape for index in group), strict=True)))
        try:
            steps = [_marked_step(graph, index, full, sums[index]) for index in group]
        except Unreadable as reason:
            raise InputError(f"cannot use the mark at {first.site}: {reason}") from None
        layers.append(Layer(graph, first.owner or "", steps, marked=True, name=(first.kwargs or {})["name"] or ""))
    return layers


def refuse_dropped_marks(layer: Layer) -> None:
    """Raise an error if the model ignores what `mark` returns, since replaced links would then have no effect."""
    graph = layer.graph
    uses = [i for i, x in enumerate(graph.nodes) if x.name in ops.PRODUCTS | ops.CONTRACTIONS or x.name == "escape"]
    for step in layer.weighted:
        # The links of the last step may be left unused, but then so is what they were before the mark.
        given = graph.original(graph.nodes[step.node].operands[0])
        if not any(graph.depends(x, step.node) for x in uses) and any(graph.depends(x, given) for x in uses):
            raise InputError(
                f"the replaced links of {layer.name!r} were never used: the model drops what the mark at "
                f"{graph.nodes[step.node].site} returns; write c = routelens.mark(c) before c is used"
            )


def _step_from_sum(graph: OpGraph, index: int) -> Step | None:
    """The step of the sum that marked links weigh. A mark works without one, but has no votes or activations then."""
    node = graph.nodes[index]
    with suppress(Unreadable):
        return routing_step(graph, index, span_of(node.shape, (node.kwargs or {})["outputs"][-1]))
    return None


def _continues(graph: OpGraph, last: int, index: int, sums: dict[int, Step | None]) -> bool:
    a, b = graph.nodes[last], graph.nodes[index]
    fits = len(a.shape) == len(b.shape) and all(x == y or 1 in (x, y) for x, y in zip(a.shape, b.shape, strict=True))
    if not fits or (a.owner, a.kwargs) != (b.owner, b.kwargs):
        return False
    if (b.kwargs or {})["name"] or graph.depends(index, a.operands[0]):
        return True
    # Links that pass through NumPy seem to come from nowhere. Their votes, or else their line, join them.
    before, after = sums[last], sums[index]
    if before and after and before.shares_votes_with(graph, after):
        return True
    return a.site == b.site and not graph.is_data(index) and not (before and after)


def _marked_step(graph: OpGraph, index: int, full: tuple[int, ...], found: Step | None) -> Step:
    layout = _marked_layout(graph, index, full, found.layout.shape[0] if found else graph.batch_size)
    if found and found.layout.shape[-2:] == layout.shape[-2:]:
        return Step(index, layout, found.total, found.roles)
    return Step(index, layout)


def _marked_layout(graph: OpGraph, node: int, full: tuple[int, ...], examples: int) -> Layout:
    """The layout that `mark` was given, for links that broadcast to the shape `full`."""
    shape, axes = graph.nodes[node].shape, graph.nodes[node].kwargs or {}
    spans = [span_of(shape, axis) if shape[axis] == size > 1 else Span(size, 0) for axis, size in enumerate(full)]
    inputs, outputs, batch_axis = axes["inputs"], axes["outputs"], axes["batch"]
    positions = [span for axis, span in enumerate(spans) if axis not in (*inputs, *outputs, batch_axis)]
    batch = Span(examples, 0)
    if batch_axis is not None and shape[batch_axis] > 1:
        size, stride = spans[batch_axis]
        batch = Span(graph.batch_size, 0)
        if size % batch.size:
            raise Unreadable(f"its batch axis has size {size}, but the model was given {batch.size} examples")
        # Positions may be folded into that axis, inside or outside the batch.
        batch = graph.batch.get(node) or Span(batch.size, stride * size // batch.size)
        if (place(batch, shape) or [None])[0] != batch_axis and batch.size > 1:
            raise Unreadable(f"the batch is not on its axis {batch_axis}")
        inner = batch.stride // stride
        positions = [Span(size // (inner * batch.size), batch.stride * batch.size), Span(inner, stride), *positions]
    positions = [span for span in positions if span.size > 1]
    return Layout.of(batch, positions, [spans[axis] for axis in inputs], [spans[axis] for axis in outputs])
