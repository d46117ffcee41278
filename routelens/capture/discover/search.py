"""Groups the steps of a recorded pass into layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, span_of
from routelens.capture.discover.layer import HOW_TO_MARK, Layer
from routelens.capture.discover.operations import Node, Site
from routelens.capture.discover.squashes import find_squashes, squash_of
from routelens.capture.discover.steps import Step, gate_step, has_weights_for_each_input, marked_layout, routing_step
from routelens.capture.discover.sums import Unreadable
from routelens.errors import InputError

# The lines where a module multiplies by its links, and the outputs' axis there.
Entries = dict[tuple[str | None, Site], int]


class LayerSearch:
    """The routed layers of one recorded pass. `entries` is added to, and serves the model's later passes."""

    def __init__(self, nodes: list[Node], entries: Entries, skipped: set[str]) -> None:
        self.flow = OpGraph(nodes)
        self.problems: list[str] = []
        self.left_out: list[int] = []  # softmaxes that do not route
        self.squashes = find_squashes(self.flow)
        marks = [index for index, node in enumerate(nodes) if node.name == "mark"]
        skipped = skipped | {nodes[index].owner or "" for index in marks}
        layers = self._marked(marks) + self._unmarked(entries, skipped)
        self.layers = sorted(layers, key=lambda layer: layer.steps[0].node)
        seen: Counter[str] = Counter()
        for layer in self.layers:
            name = layer.name or layer.owner or "layer"
            seen[name] += 1
            layer.name = name if seen[name] == 1 else f"{name}#{seen[name]}"
            if total := layer.steps[-1].total:
                layer.squash = squash_of(self.flow, self.squashes, total.node)
        if self.layers and not skipped:
            self._look_for_loops_without_softmax()

    def _unmarked(self, entries: Entries, skipped: set[str]) -> list[Layer]:
        flow, steps, layers = self.flow, [], []
        softmaxes = [i for i, node in enumerate(flow.nodes) if node.name in ops.SOFTMAXES and node.shape]
        for index in (each for each in softmaxes if flow.nodes[each].owner not in skipped and flow.size(each)):
            node = flow.nodes[index]
            try:
                step, is_gate = self._step(index)
            except Unreadable as reason:
                self._problem(index, reason)
                continue
            if step is None:
                self.left_out.append(index)
            elif is_gate:
                layers.append(Layer(flow, "gate", node.owner or "", [step]))
            else:
                steps.append(step)
                if step.total and step.total.entry[1] >= 0:
                    entries[node.owner, flow.nodes[step.total.entry[0]].site] = step.total.entry[1]
        steps += list(self._openings(entries, steps))
        layers += filter(self._routes, self._grouped(sorted(steps, key=lambda step: step.node)))
        self._look_for_lost_loops(layers)
        return layers

    def _openings(self, entries: Entries, steps: list[Step]) -> Iterator[Step]:
        """First links that no softmax made: a constant that enters where a softmax's links do, before any of them."""
        flow = self.flow
        for index, node in enumerate(flow.nodes):
            axis = entries.get((node.owner, node.site)) if node.name == "constant" else None
            if axis is None or axis >= len(node.shape):
                continue
            own = [step for step in steps if flow.nodes[step.node].owner == node.owner]
            later = next((step for step in own if step.node > index), None)
            begun = any(step.node < index and (later is None or self._same_votes(step, later)) for step in own)
            if not begun and (later is None or flow.is_data(later.node)):
                with suppress(Unreadable):
                    yield from filter(None, [routing_step(flow, index, span_of(node.shape, axis))])

    def _step(self, index: int) -> tuple[Step | None, bool]:
        node = self.flow.nodes[index]
        try:
            step = routing_step(self.flow, index, span_of(node.shape, ops.softmax_axis(node)))
        except Unreadable:
            if gate := gate_step(self.flow, index):
                return gate, True
            raise
        if step and step.roles and step.roles.normalised == ["outputs"] and step.roles.inputs:
            return step, False
        gate = gate_step(self.flow, index)
        return gate or step, gate is not None

    def _grouped(self, steps: list[Step]) -> list[Layer]:
        layers: list[Layer] = []
        for step in steps:
            layer = next((each for each in reversed(layers) if self._continues(each, step)), None)
            if layer is None:
                layers.append(layer := Layer(self.flow, "softmax", self.flow.nodes[step.node].owner or "", []))
            layer.steps.append(step)
        for layer in layers:
            positions = layer.steps[-1].layout.shape[1:-2]
            for step in layer.steps:
                if step.layout.shape[1:-2] != positions:
                    step.layout = step.layout.at_positions(positions)
        return layers

    def _continues(self, layer: Layer, step: Step) -> bool:
        """A next iteration is in the same module, has the same vote weights, and follows from the last one."""
        flow, last = self.flow, layer.steps[-1]
        assert last.total is not None and step.total is not None
        everywhere_alike = not any(span.stride for axis in last.layout.axes[1:-2] for span in axis)
        compared = slice(-2 if everywhere_alike else 0, None)
        return (
            layer.owner == flow.nodes[step.node].owner
            and last.layout.shape[compared] == step.layout.shape[compared]
            and (flow.depends(step.node, last.node) or self._same_votes(last, step))
            and flow.maker(last.total.product, last.total.weights) == flow.maker(step.total.product, step.total.weights)
        )

    def _same_votes(self, a: Step, b: Step) -> bool:
        """A loop that forgets to update its logits still iterates."""
        assert a.total is not None and b.total is not None
        return self.flow.original(a.total.votes) == self.flow.original(b.total.votes)

    def _routes(self, layer: Layer) -> bool:
        """One softmax over the inputs is attention pooling, unless it starts or weighs as capsules do."""
        first = layer.steps[0]
        assert first.roles is not None
        routes = (
            "outputs" in first.roles.normalised
            or len(layer.steps) > 1
            or not self.flow.is_data(first.node)
            or has_weights_for_each_input(self.flow, first)
        )
        self.left_out += [] if routes else [first.node]
        return routes

    def _look_for_lost_loops(self, layers: list[Layer]) -> None:
        """A softmax that starts from constants and then follows from itself routes, even if no sum was found."""
        flow = self.flow
        starts = [step.node for layer in layers for step in layer.steps[:1]] + self.left_out
        for index in self.left_out:
            mates = (each for each in starts if each != index and flow.nodes[each].owner == flow.nodes[index].owner)
            if any(
                not flow.is_data(each) and flow.depends(index, each) and flow.nodes[each].site == flow.nodes[index].site
                for each in mates
            ):
                self._problem(index, "it runs in a loop, but no sum weighted by it was recognised")

    def _look_for_loops_without_softmax(self) -> None:
        """A squash that follows from itself, with no new weights in between, is routing's loop."""
        flow = self.flow
        totals = [step.total for layer in self.layers for step in layer.steps if step.total]
        known = {squash_of(flow, self.squashes, total.node) for total in totals}
        for earlier, later in pairwise(self.squashes):
            site, maker = flow.nodes[later.norm].site, flow.maker(later.vectors)
            repeats = site == flow.nodes[earlier.norm].site and flow.depends(later.vectors, earlier.output)
            if repeats and known.isdisjoint([earlier, later]) and maker and maker == flow.maker(earlier.vectors):
                self.problems.append(f"the squash at {where(site)} runs in a loop that has no softmax; {HOW_TO_MARK}")
                return

    def _marked(self, marks: list[int]) -> list[Layer]:
        flow = self.flow
        groups: list[list[int]] = []
        for index in marks:
            group = next((each for each in reversed(groups) if self._mark_continues(each[-1], index)), None)
            if group is None:
                groups.append(group := [])
            group.append(index)
        layers = []
        for group in groups:
            first = flow.nodes[group[0]]
            full = tuple(map(max, zip(*(flow.nodes[index].shape for index in group), strict=True)))
            try:
                steps = [self._marked_step(index, full) for index in group]
            except Unreadable as reason:
                raise InputError(f"cannot use the mark at {where(first.site)}: {reason}") from None
            for step in steps:
                if step.layout.shape != steps[-1].layout.shape:
                    step.layout = step.layout.at_positions(steps[-1].layout.shape[1:-2])
            layers.append(Layer(flow, "mark", first.owner or "", steps, (first.kwargs or {})["name"] or ""))
        return layers

    def _marked_step(self, index: int, full: tuple[int, ...]) -> Step:
        node, layout = self.flow.nodes[index], marked_layout(self.flow, index, full)
        # The sum is a bonus: it gives the votes and activations.
        with suppress(Unreadable):
            found = routing_step(self.flow, index, span_of(node.shape, (node.kwargs or {})["outputs"][-1]))
            if found and found.layout.shape[-2:] == layout.shape[-2:]:
                return Step(index, layout, found.total, found.roles)
        return Step(index, layout)

    def _mark_continues(self, last: int, index: int) -> bool:
        a, b = self.flow.nodes[last], self.flow.nodes[index]
        fits = len(a.shape) == len(b.shape) and all(
            x == y or 1 in (x, y) for x, y in zip(a.shape, b.shape, strict=True)
        )
        named = bool((b.kwargs or {})["name"])
        return (
            fits and (a.owner, a.kwargs) == (b.owner, b.kwargs) and (named or self.flow.depends(index, a.operands[0]))
        )

    def _problem(self, index: int, reason: object) -> None:
        problem = (
            f"cannot tell the axes of the softmax at {where(self.flow.nodes[index].site)}: {reason}; {HOW_TO_MARK}"
        )
        if problem not in self.problems:
            self.problems.append(problem)


def where(site: Site) -> str:
    return f"{site[0]}:{site[1]}"
