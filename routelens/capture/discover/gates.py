"""The gate of a mixture of experts: a learned map scores the experts, and weights from that scale their outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from routelens.capture.discover import operations as ops, shares
from routelens.capture.discover.graph import OpGraph, Span, Unreadable, place, span_of, span_over
from routelens.capture.discover.layout import Layout
from routelens.capture.discover.numbering import Numbering
from routelens.capture.discover.operations import NORMALISED, SHARES
from routelens.capture.discover.source import Site
from routelens.capture.discover.sums import find_sum
from routelens.capture.trace import LayerTrace

Paths = dict[int, list[int]]  # for each weighed product, the nodes that its weights went through


@dataclass
class Gate:
    graph: OpGraph
    scores: int  # the node with a score for each token and expert
    experts: Span  # in that node
    paths: Paths  # of the products that scale the experts' outputs
    layout: Layout
    kind: str = "experts"
    name: str = ""

    @property
    def path(self) -> list[int]:
        return next(iter(self.paths.values()))

    @property
    def start(self) -> int:
        """The first node that makes weights of the scores."""
        return next(each for each in self.path if self.graph.nodes[each].flags & SHARES)

    @property
    def owner(self) -> str:
        """The name of the module that makes the weights, or of the enclosing module that picks among them."""
        nodes = [self.graph.nodes[each] for each in self.path]
        first = next((node.owner for node in nodes if node.owner is not None), "")
        picker = next((node.owner for node in nodes if node.name == "gather"), None)
        return picker if picker and first.startswith(f"{picker}.") else first

    @property
    def dense_weights(self) -> int | None:
        """If the gate uses no indices of experts, the last node with a weight for every token and expert."""
        graph, last = self.graph, max(self.paths)
        choices = (x for x in range(self.scores, last) if graph.nodes[x].name in ops.CHOICES and graph.nodes[x].is_mask)
        gathers = any(graph.nodes[each].name in ops.GATHERS | ops.CHOICES for each in self.path)
        if gathers or any(graph.users[x] and graph.depends(x, self.scores) and graph.depends(last, x) for x in choices):
            return None
        whole = [each for each in self.path if graph.size(each) == graph.size(self.scores) and each >= self.start]
        return whole[-1] if whole else None

    @property
    def over_tokens(self) -> int | None:
        """The node that normalises the weights over the tokens and not the experts. Sinkhorn's steps do both."""
        nodes = self.graph.nodes
        steps = [(x, earlier) for earlier, x in pairwise(self.path) if _normalises(nodes, x)]
        counted = (each for each in steps if nodes[each[0]].name in ops.SOFTMAXES or each == steps[-1])
        return next((x for x, earlier in counted if len(steps) < 3 and self._runs_over_tokens(x, earlier)), None)

    @property
    def chooses_tokens(self) -> bool:
        """Whether an expert picks among the tokens, as in expert choice or to fill a capacity."""
        graph = self.graph
        choices = (x for x in range(self.scores, max(self.paths)) if graph.nodes[x].name in ops.CHOICES - {"max"})
        used = (x for x in choices if graph.depends(max(self.paths), x))
        return any(self._runs_over_tokens(x, graph.nodes[x].operands[0]) for x in used)

    def _runs_over_tokens(self, index: int, operand: int) -> bool:
        if total := shares.divisor_of(self.graph.nodes, self.graph.nodes[index]):
            operand = total.operands[0]  # its axes may be in another order than those of the weights
        axis = _compared_along(self.graph, index, operand)
        span = axis and self.graph.traced_back(operand, axis, self.scores)
        return span is not None and span.size > 1 and not _overlap(span, self.experts)

    def read(self, values: Mapping[int, Tensor]) -> LayerTrace:
        weights = [weights_node(self.graph.nodes, path) for path in self.paths.values()]
        numbering = Numbering(self.graph.nodes, values, self.scores, values[weights[0]].device)
        links = self.layout.read(applied_weights(numbering, weights).detach())
        return LayerTrace([links], probabilities=self._probabilities(numbering), kind=self.kind)

    def _probabilities(self, numbering: Numbering) -> Tensor | None:
        """The scores as they were before any choice. If the softmax or sigmoid comes later, it is applied to all."""
        nodes, values = self.graph.nodes, numbering.values
        cut = next((n for n, each in enumerate(self.path) if n and picks(nodes, each)), len(self.path))
        before = self.path[:cut]
        made = [each for each in before if nodes[each].flags & NORMALISED or nodes[each].name in ops.SIGMOIDS]
        index = next((each for each in (*made[:1], *before[::-1]) if each in values), None)
        if index is None:
            return None
        whole = self.layout.read(_by_score(numbering, [index], -torch.inf).detach())
        later = [nodes[each].name for each in self.path[cut:] if not made]
        function = next((name for name in later if name in ops.SOFTMAXES | ops.SIGMOIDS | {"log_sigmoid"}), None)
        if function is None:
            return whole if whole.isfinite().all() else whole.nan_to_num(torch.nan, torch.inf, 0.0)
        return whole.softmax(-1) if function in ops.SOFTMAXES else whole.sigmoid()


def weights_node(nodes: shares.Nodes, path: list[int]) -> int:
    """The weights as they are applied, before any copies of them are made or several are added up."""
    for index, earlier in zip(path[::-1], path[-2::-1], strict=False):
        node = nodes[index]
        only_moved = node.name in ops.COPIES | ops.PERMUTES | {"unsqueeze", "view", "reshape", "contiguous", "sum"}
        widened = node.name == "getitem" and len(node.operands) == 1 and node.size == nodes[earlier].size
        if not (only_moved or widened) or not nodes[earlier].flags & SHARES:
            return index
    return path[0]


def applied_weights(numbering: Numbering, weights: list[int]) -> Tensor:
    """The weight that each score ended up as, in the shape of the scores. An expert that did not run gets 0."""
    by_line: dict[Site, list[int]] = defaultdict(list)
    for index in dict.fromkeys(weights):
        by_line[numbering.nodes[index].site].append(index)
    first, *others = (_by_score(numbering, each) for each in by_line.values())
    for other in others:  # a weight that two lines apply is still one weight
        first = torch.where(first != 0, first, other)
    return first


def _by_score(numbering: Numbering, indices: list[int], missing: float = 0.0) -> Tensor:
    scores = numbering.nodes[numbering.scores]
    values = torch.cat([numbering.values[each].flatten() for each in indices])
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    numbers = torch.cat([numbering.of(each).flatten() for each in indices])
    start = values.new_full((scores.size + 1,), missing)
    filled = start.scatter(0, numbers, values) if missing else start.index_add(0, numbers, values)
    return filled[1:].view(scores.shape)


def picks(nodes: shares.Nodes, index: int) -> bool:
    """Whether a node keeps some of the scores and not others."""
    node = nodes[index]
    masks = node.name in ops.PRODUCTS | {"einsum"} and any(nodes[each].is_mask for each in node.operands)
    indexed = node.name == "getitem" and len(node.operands) > 1
    return masks or indexed or node.name in ops.CHOICES | ops.GATHERS | ops.MASKINGS | ops.SCATTERS


def _normalises(nodes: shares.Nodes, index: int) -> bool:
    return nodes[index].name in ops.SOFTMAXES | {"log_softmax"} or bool(shares.divisor_of(nodes, nodes[index]))


def _overlap(a: Span, b: Span) -> bool:
    return a.stride < b.stride * b.size and b.stride < a.stride * a.size


def find_gate(graph: OpGraph, scores: int, paths: Paths) -> Gate | None:
    """The gate whose scores are the node `scores`, if there is one. All the `paths` start at that node."""
    shape = graph.nodes[scores].shape
    holders = [graph.sides_with_axis(scores, span_of(shape, x)) if shape[x] > 1 else None for x in range(len(shape))]
    axes = [axis for axis, sides in enumerate(holders) if sides in ({"weights"}, {"maps"})]
    if not graph.is_data(scores) or (learned := span_over(shape, axes)) is None:
        return None
    # All the products of one line of code are alike, so only the first is examined.
    first_at = {graph.nodes[product].site: product for product in reversed(paths)}
    along = {site: _experts_axis(graph, paths, product, learned) for site, product in first_at.items()}
    mixing = {product: path for product, path in paths.items() if along[graph.nodes[product].site]}
    broad = {product: path for product, path in mixing.items() if graph.size(product) > graph.size(path[-1])}
    experts = next(filter(None, along.values()), None)
    if experts is None:
        return None
    # Soft MoE also fills each slot with a mean of the tokens, by another softmax of the same scores.
    others = {x for product, path in paths.items() if product not in mixing for x in path}
    slots = any(graph.nodes[x].name in ops.SOFTMAXES for x in others.difference(*mixing.values()))
    layout = _layout(graph, scores, experts)
    return Gate(graph, scores, experts, broad or mixing, layout, "slots" if slots else "experts")


def _experts_axis(graph: OpGraph, paths: Paths, product: int, learned: Span) -> Span | None:
    """The experts' axis in the scores, if this product scales the output of experts."""
    nodes, path = graph.nodes, paths[product]
    scores = path[0]
    others = [each for each in nodes[product].operands if each != path[-1]]
    outputs = max(filter(graph.is_data, others), key=graph.size, default=None)
    if outputs is None:
        return None
    sparse = any(nodes[each].name in ops.CHOICES | ops.GATHERS for each in path[1:])
    # One einsum may both run the experts and mix them.
    made_by = graph.latest_parameters(product if any(map(graph.is_learned, others)) else outputs, path[-1])
    are_experts = made_by not in (graph.latest_parameters(scores), frozenset())
    pooled = graph.depends(scores, graph.original(outputs)) and not any(map(graph.is_learned, others))
    if not (sparse and graph.size(product) > graph.size(path[-1])) and (pooled or not are_experts):
        return None
    compared = [(x, earlier, axis) for earlier, x in pairwise(path) if (axis := _compared_along(graph, x, earlier))]
    spans = [graph.traced_back(earlier, axis, scores) for _, earlier, axis in compared]
    within = [x and x.size > 1 and learned.stride <= x.stride < learned.stride * learned.size for x in spans]
    if spans and sparse:  # each expert may also choose its tokens
        chooses = nodes[compared[0][0]].name == "topk" or any(within)  # a softmax before that may be on a wrong axis
        return spans[0] if within[0] else learned if spans[0] is None or chooses else None
    if spans:  # weights that end up normalised over the tokens make means of them, unless experts are added up
        last = max((place for place, span in enumerate(spans) if span and span.size > 1), default=0)
        return spans[last] if within[last] else learned if _adds_up_experts(graph, path, outputs, learned) else None
    # Nothing makes the experts compete, as under a sigmoid. Only their sum tells this gate from other scalings.
    in_a_loop = len(paths) > 1 and any(graph.size(each) * learned.size == graph.size(scores) for each in path)
    return learned if in_a_loop or _adds_up_experts(graph, path, outputs, learned) else None


def _compared_along(graph: OpGraph, index: int, operand: int) -> Span | None:
    """The axis along which a node normalises or chooses, in its operand."""
    node, shape = graph.nodes[index], graph.nodes[operand].shape
    if total := shares.divisor_of(graph.nodes, node):
        return span_over(shape, ops.reduced_axes(total, len(shape)))
    compares = node.name in ops.SOFTMAXES | ops.CHOICES | {"log_softmax", "gather", "take_along_dim"}
    axis = ops.axis_of(node, len(shape)) if compares else None
    return None if axis is None else span_of(shape, axis)


def _adds_up_experts(graph: OpGraph, path: list[int], outputs: int, learned: Span) -> bool:
    start = next(each for each in path if graph.nodes[each].flags & SHARES)
    axis = graph.follow({path[0]: learned}, start).get(start)
    stacked = graph.nodes[graph.original(outputs)].name in ("stack", "cat")
    with suppress(Unreadable):
        if axis and (stacked or graph.nodes[start].name in ops.SIGMOIDS) and (total := find_sum(graph, start, axis)):
            is_of_outputs = total.votes == outputs and total.votes_differ
            return is_of_outputs and any(each.normalised and not each.sum_stride for each in total.factors)
    return False


def _layout(graph: OpGraph, scores: int, experts: Span) -> Layout:
    """[batch, tokens, experts]. Tokens that the batch cannot be followed to count as one example."""
    batch = graph.batch.get(scores)
    if batch is None or not place(batch, graph.nodes[scores].shape) or batch.stride == experts.stride:
        batch = Span(1, 0)
    tokens, stride = [], 1
    for span in sorted([experts, *[batch] * bool(batch.stride), Span(1, graph.size(scores))], key=lambda x: x.stride):
        tokens.append(Span(span.stride // stride, stride))
        stride = span.stride * span.size
    return Layout.of(batch, [], tokens[::-1], [experts])
