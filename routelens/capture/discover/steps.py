"""Decides whether one softmax makes links, and which of its axes is which."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, Span, place, span_of
from routelens.capture.discover.layout import Layout
from routelens.capture.discover.sums import Factor, Unreadable, WeightedSum, find_sum


@dataclass
class Roles:
    """The axes of a weighted sum."""

    batch: Factor
    positions: list[Factor]
    inputs: list[Factor]
    outputs: list[Factor]
    pose: list[Factor]

    @property
    def normalised(self) -> list[str]:
        """The roles that the softmax ran over."""
        roles = {"batch": [self.batch], "inputs": self.inputs, "outputs": self.outputs, "pose": self.pose}
        return [name for name, factors in roles.items() if any(factor.normalised for factor in factors)]


@dataclass
class Step:
    """One iteration's links."""

    node: int
    layout: Layout
    total: WeightedSum | None = field(default=None, compare=False)
    roles: Roles | None = field(default=None, compare=False)
    chosen: int | None = None  # for a softmax over the top k scores: the node of their indices


def routing_step(flow: OpGraph, node: int, normalised: Span) -> Step | None:
    """The step of links that are normalised along `normalised`, if they weigh a sum."""
    total = find_sum(flow, node, normalised)
    roles = None if total is None else _roles(flow, node, total)
    if total is None or roles is None:
        return None
    groups = ([factor.in_links for factor in group] for group in (roles.positions, roles.inputs, roles.outputs))
    repeats = tuple(factor.in_links for factor in roles.pose if factor.link_stride)
    layout = replace(Layout.of(roles.batch.in_links, *groups), repeats=repeats, offset=total.offset)
    return Step(node, layout, total, roles)


def _roles(flow: OpGraph, node: int, total: WeightedSum) -> Roles | None:
    batch = next((factor for factor in total.factors if factor.is_batch), None)
    others = [factor for factor in total.factors if factor is not batch]
    inputs = [factor for factor in others if factor.link_stride and not factor.sum_stride]
    kept = [factor for factor in others if factor.link_stride and factor.sum_stride]
    pose = [factor for factor in others if not factor.link_stride and factor.sum_stride]

    if not pose and len(kept) > 1:  # the links may be repeated along the pose
        pose = [factor for factor in kept if _is_pose(flow, total, factor)]
        sound = any(factor.normalised for factor in pose)  # scalar votes, reduced over the outputs
        pose = [] if sound or len(pose) == len(kept) else pose
    elif not flow.is_data(node):  # links that start the same everywhere lack the positions too
        pose = [factor for factor in pose if _is_pose(flow, total, factor)] or pose
    rest = [factor for factor in others if factor.sum_stride and factor not in pose]

    outputs = [factor for factor in rest if factor.normalised]
    if not outputs:  # attention, or routing with its softmax on the wrong axis
        outputs = [factor for factor in rest if factor.link_stride]
        if not outputs or (flow.is_data(node) and not total.votes_differ):
            return None
        if len(outputs) > 1:
            outputs = [each for each in outputs if "weights" in _holders(flow, total, each)] or outputs
        if len(outputs) > 1:
            if flow.is_data(node):
                return None
            raise Unreadable("it does not run over the outputs, and several axes could be the outputs")
    if flow.batch_size > 1 and (batch is None or not batch.sum_stride):
        raise Unreadable("the first axis of the model's input, taken as the batch, does not reach its weighted sum")
    positions = [factor for factor in rest if factor not in outputs]
    return Roles(batch or Factor(None, 1, 1, 0), positions, inputs, outputs, pose)


def _is_pose(flow: OpGraph, total: WeightedSum, factor: Factor) -> bool:
    """Whether the next reduction, a squash's norm or an agreement, runs over this axis."""
    later = range(total.node + 1, len(flow.nodes))
    reduction = next((each for each in later if flow.nodes[each].reduces and flow.depends(each, total.node)), None)
    return reduction is not None and flow.ends_in(reduction, {total.node: factor.in_sum})


def _holders(flow: OpGraph, total: WeightedSum, factor: Factor) -> set[str]:
    """Which side of the map that made the votes has this axis."""
    node, (operands, _) = flow.nodes[total.node], flow.subscripts(total.node)
    sides: set[str] = set()
    for operand, letters in zip(node.operands, operands, strict=True):
        if factor.letter in letters:
            size, stride = span_of(flow.nodes[operand].shape, letters.index(factor.letter))
            if size > 1 and flow.is_learned(operand):
                sides.add("weights")
            elif size > 1:
                sides |= flow.holders(operand, Span(factor.size, stride * factor.inner))
    return sides


def has_weights_for_each_input(flow: OpGraph, step: Step) -> bool:
    assert step.total is not None and step.roles is not None
    return any("weights" in _holders(flow, step.total, factor) for factor in step.roles.inputs)


def gate_step(flow: OpGraph, node: int) -> Step | None:
    """A mixture's gate: a linear map scores the experts, and the softmax of that scales what other weights made."""
    logits, axis, chosen = flow.nodes[node].operands[0], ops.softmax_axis(flow.nodes[node]), None
    if flow.nodes[logits].name == "topk":
        logits, chosen = flow.nodes[logits].operands[0], logits + 1
    shape = flow.nodes[logits].shape
    experts = span_of(shape, axis)
    if experts.size < 2 or flow.holders(logits, experts) != {"weights"} or not _scales_experts(flow, node):
        return None
    batch = flow.batch.get(logits, Span(1, 0))
    found = place(batch, shape) if batch.stride else None
    if flow.batch_size > 1 and (found is None or found[0] == axis):
        raise Unreadable("the first axis of the model's input, taken as the batch, does not reach it")
    tokens = []
    for each in range(len(shape)):
        size, stride = span_of(shape, each)
        if found is not None and each == found[0]:
            tokens += [Span(size // (found[1] * batch.size), batch.stride * batch.size), Span(found[1], stride)]
        elif each != axis:
            tokens.append(Span(size, stride))
    return Step(node, Layout.of(batch, [], tokens, [experts]), chosen=chosen)


def _scales_experts(flow: OpGraph, gate: int) -> bool:
    shares, scorer = {gate}, flow.maker(gate)
    for index in range(gate + 1, len(flow.nodes)):
        node = flow.nodes[index]
        if not shares.intersection(node.operands):
            continue
        if node.name in ops.PRODUCTS | ops.CONTRACTIONS:
            others = [each for each in node.operands if each not in shares]
            # A share scales a whole output. An expert's own softmax is the wider factor, and is no gate.
            width = min(flow.size(each) for each in node.operands if each in shares)
            experts = [each for each in others if flow.is_data(each) and flow.size(each) >= width]
            if any(map(flow.is_data, others)) and any(map(flow.is_learned, others)):
                experts.append(index)  # one einsum runs the experts and mixes them
            if any(flow.maker(each) not in (scorer, frozenset()) for each in experts):
                return True
        picks = node.name in ("topk", "sort", "max") and node.part == 0
        passes_on = node.name in ops.MOVES | {"gather", "index_select", "masked_select"} and node.operands[0] in shares
        if picks or passes_on or node.name in ops.ELEMENTWISE | {"scatter", "setitem"}:
            shares.add(index)
    return False


def marked_layout(flow: OpGraph, node: int, full: tuple[int, ...]) -> Layout:
    """The layout that `mark` was given, for links that broadcast to the shape `full`."""
    shape, axes = flow.nodes[node].shape, flow.nodes[node].kwargs or {}
    spans = [span_of(shape, axis) if shape[axis] == size > 1 else Span(size, 0) for axis, size in enumerate(full)]
    inputs, outputs, batch_axis = axes["inputs"], axes["outputs"], axes["batch"]
    positions = [span for axis, span in enumerate(spans) if axis not in (*inputs, *outputs, batch_axis)]
    batch = Span(flow.batch_size, 0)
    if batch_axis is not None and shape[batch_axis] > 1:
        size, stride = spans[batch_axis]
        if size % batch.size:
            raise Unreadable(f"its batch axis has size {size}, but the model was given {batch.size} images")
        # Positions may be folded into that axis, inside or outside the batch.
        batch = flow.batch.get(node) or Span(batch.size, stride * size // batch.size)
        if (place(batch, shape) or [None])[0] != batch_axis and batch.size > 1:
            raise Unreadable(f"the batch is not on its axis {batch_axis}")
        inner = batch.stride // stride
        positions = [Span(size // (inner * batch.size), batch.stride * batch.size), Span(inner, stride), *positions]
    positions = [span for span in positions if span.size > 1]
    return Layout.of(batch, positions, [spans[axis] for axis in inputs], [spans[axis] for axis in outputs])
