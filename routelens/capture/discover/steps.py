"""One step of routing: which axis of its weighted sum is which."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, Span, Unreadable, span_of
from routelens.capture.discover.layout import Layout
from routelens.capture.discover.sums import Factor, WeightedSum, find_sum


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

    node: int = field(compare=False)
    layout: Layout
    total: WeightedSum | None = field(default=None, compare=False)
    roles: Roles | None = field(default=None, compare=False)
    normaliser: int | None = field(default=None, compare=False)  # the node that makes them sum to 1 along one axis
    masked: bool = False
    unweighted: bool = False  # a plain sum of the votes: `node` is that sum, and `layout` is that of the votes

    @property
    def is_sound(self) -> bool:
        """Whether its links are normalised over the outputs, and over nothing else."""
        return self.roles is not None and self.roles.normalised == ["outputs"]

    @property
    def is_normalised(self) -> bool:
        return self.normaliser is not None or bool(self.roles and self.roles.normalised)

    def shares_votes_with(self, graph: OpGraph, other: Step) -> bool:
        return bool(
            self.total and other.total and graph.original(self.total.votes) == graph.original(other.total.votes)
        )


def routing_step(graph: OpGraph, node: int, normalised: Span | None) -> Step | None:
    """The step whose links are `node`, if they weigh a sum. `normalised` is the axis along which they sum to 1."""
    total = find_sum(graph, node, normalised)
    roles = None if total is None else _roles(graph, node, total, normalised)
    if total is None or roles is None:
        return None
    groups = ([factor.in_links for factor in group] for group in (roles.positions, roles.inputs, roles.outputs))
    repeats = tuple(factor.in_links for factor in roles.pose if factor.link_stride)
    layout = replace(Layout.of(roles.batch.in_links, *groups), repeats=repeats, offset=total.offset)
    return Step(node, layout, total, roles)


def _roles(graph: OpGraph, node: int, total: WeightedSum, normalised: Span | None) -> Roles | None:
    batch = next((factor for factor in total.factors if factor.is_batch and factor.sum_stride), None)
    others = [factor for factor in total.factors if factor is not batch]
    summed = [factor for factor in others if not factor.sum_stride]
    inputs = [factor for factor in summed if factor.link_stride]
    if graph.nodes[node].name == "constant" or not (inputs or graph.is_data(node)):  # these may lack axes
        inputs = summed
    kept = [factor for factor in others if factor.link_stride and factor.sum_stride]
    pose = [factor for factor in others if not factor.link_stride and factor.sum_stride]

    if not pose and len(kept) > 1:  # the links may be repeated along the pose
        pose = [factor for factor in kept if _is_pose(graph, total, factor)]
        sound = any(factor.normalised for factor in pose)  # scalar votes, reduced over the outputs
        pose = [] if sound or len(pose) == len(kept) else pose
    elif not graph.is_data(node):  # links that start the same everywhere lack the positions too
        pose = [factor for factor in pose if _is_pose(graph, total, factor)] or pose
    rest = [factor for factor in others if factor.sum_stride and factor not in pose]

    outputs = [factor for factor in rest if factor.normalised]
    if normalised and normalised.size == 1 and inputs and total.votes_differ and len(rest) != 1:
        outputs = [] if has_own_weights(graph, total, rest) else [Factor(None, 1, 1, 0, normalised=True)]  # just one
    if not outputs:  # attention, or routing with its softmax on the wrong axis
        outputs = [factor for factor in rest if factor.link_stride]
        if not outputs or (graph.is_data(node) and not total.votes_differ):
            return None
        if len(outputs) > 1:
            outputs = [each for each in outputs if has_own_weights(graph, total, [each])] or outputs
        if len(outputs) > 1:
            if graph.is_data(node):
                return None
            raise Unreadable("it does not run over the outputs, and several axes could be the outputs")
    positions = [factor for factor in rest if factor not in outputs]
    return Roles(batch or Factor(None, 1, 1, 0), positions, inputs, outputs, pose)


def _is_pose(graph: OpGraph, total: WeightedSum, factor: Factor) -> bool:
    """Whether the next reduction, a squash's norm or an agreement, runs over this axis."""
    later = range(total.node + 1, len(graph.nodes))
    reductions = (each for each in later if graph.nodes[each].reduces or graph.nodes[each].name in ops.DOTS)
    reduction = next((each for each in reductions if graph.depends(each, total.node)), None)
    return reduction is not None and graph.ends_in(reduction, {total.node: factor.in_sum})


def _in_operands(graph: OpGraph, total: WeightedSum, factor: Factor) -> Iterator[tuple[int, Span]]:
    """The operands of the sum that have this axis, and where."""
    node, (operands, _) = graph.nodes[total.node], graph.subscripts(total.node)
    for operand, letters in zip(node.operands, operands, strict=True):
        if factor.letter in letters:
            size, stride = span_of(graph.nodes[operand].shape, letters.index(factor.letter))
            if size > 1:
                yield operand, Span(factor.size, stride * factor.inner)


def has_own_weights(graph: OpGraph, total: WeightedSum, factors: list[Factor]) -> bool:
    """Whether the map that made the votes has other weights for each entry along one of these axes."""
    places = (each for factor in factors for each in _in_operands(graph, total, factor))
    return any(
        graph.is_learned(operand) or "weights" in graph.sides_with_axis(operand, span) for operand, span in places
    )


def unweighted_step(graph: OpGraph, after: Step) -> Step | None:
    """A first step that is a plain sum of the votes, such as votes.mean(1), from which the step `after` follows."""
    total, roles = after.total, after.roles
    if total is None or roles is None or not roles.inputs or not total.votes_differ:
        return None
    same = {votes := graph.original(total.votes)}
    for index in graph.reached(same):
        node = graph.nodes[index]
        if index >= after.node:
            break
        if graph.rearranges(index) or (node.name in ops.SCALINGS and len(node.operands) == 1):
            same.add(index)
        elif node.name in ops.SUMS and node.size * after.layout.shape[-2] == graph.size(votes):
            groups = ([roles.batch], roles.positions, roles.inputs, roles.outputs, roles.pose)
            spans = [[_in_votes(graph, total, each, node.operands[0]) for each in group] for group in groups]
            batch, positions, inputs, outputs, pose = ([each for each in group if each] for group in spans)
            known = graph.depends(after.node, index) and not any(None in group for group in spans)
            if known and all(graph.ends_in(index, {node.operands[0]: each}) for each in inputs):
                layout = replace(Layout.of(batch[0], positions, inputs, outputs), repeats=tuple(pose))
                return Step(index, layout, unweighted=True)
    return None


def _in_votes(graph: OpGraph, total: WeightedSum, factor: Factor, node: int) -> Span | None:
    """Where an axis of the sum is in a node that holds its votes."""
    votes = graph.original(total.votes)
    spans = (graph.traced_back(*each, votes) for each in _in_operands(graph, total, factor))
    span = next(filter(None, spans), None)
    return Span(1, 0) if factor.size == 1 else span and graph.follow({votes: span}, node).get(node)
