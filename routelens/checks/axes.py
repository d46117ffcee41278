"""Faults of axis: a softmax or a squash that runs the wrong way."""

from collections.abc import Iterator
from math import prod

from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import Span, span_of
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.squashes import Squash
from routelens.capture.discover.sums import locate
from routelens.capture.trace import normalised_over, sums_to_one
from routelens.checks.finding import Finding
from routelens.checks.prober import ProbedPass, Prober

SOFTMAX_FIX = (
    "ProbedPass the softmax over the axis of the output capsules. The sums will change in size, so rescale the weights."
)
MARK_FIX = "If the mark has the two axes the wrong way round, name them with its inputs= and outputs=. Otherwise:"
SQUASH_FIX = "Take the norm over the axis that holds each capsule's pose."


def softmax_axis(prober: Prober) -> Iterator[Finding]:
    for name, recorded in prober.plain.trace.items():
        layer, links = prober.plain.layers.get(name), recorded.links[-1]
        if layer is None or layer.kind == "mark":  # no softmax was seen, so only the sums can tell
            if normalised_over(links, -2):
                fault = "The links are normalised over the inputs, not the outputs."
                fix = SOFTMAX_FIX if layer is None else f"{MARK_FIX} {SOFTMAX_FIX}"
                yield Finding("softmax-axis", name, prober.site(name), fault, _sums(links), fix)
            continue
        for step in layer.steps:
            node = layer.flow.nodes[step.node]
            if node.name in ops.SOFTMAXES and step.roles and step.roles.normalised != ["outputs"]:
                over = " and ".join(f"the {role}" for role in step.roles.normalised) or "a single value"
                implied = " (no dim was given)" * (node.argument(1) is None)
                axis = f"axis {ops.softmax_axis(node)} of {list(node.shape)}{implied}"
                fault = f"The softmax runs over {over}, {axis}, not the outputs alone."
                yield Finding("softmax-axis", name, node.site, fault, _sums(links), SOFTMAX_FIX)
                break


def _sums(links: Tensor) -> str:
    """With as many inputs as outputs the sums average 1 on either axis, so only their range shows the fault."""
    sums, subject = links.sum(-1), f"An input's {links.shape[-1]} links sum to"
    if sums_to_one(links, -1):
        return f"{subject} 1 here, but only while the links are near uniform and the two axes are of one size."
    if abs(sums.mean() - 1) < 1e-3:
        return f"{subject} between {sums.min():.4g} and {sums.max():.4g}, where they should always sum to 1."
    return f"{subject} {sums.mean():.4g} on average, where they should sum to 1."


def squash_axis(prober: Prober) -> Iterator[Finding]:
    for layer in prober.plain.layers.values():
        yield from _input_squash(layer, prober.plain)
        yield from _output_squash(layer, prober.plain)


def _output_squash(layer: Layer, run: ProbedPass) -> Iterator[Finding]:
    total, roles, squash = layer.steps[-1].total, layer.steps[-1].roles, layer.squash
    if total is None or roles is None or squash is None:
        return
    axes = {"batch": [roles.batch], "positions": roles.positions, "outputs": roles.outputs, "pose": roles.pose}
    over = [
        role
        for role, factors in axes.items()
        if any(each.size > 1 and layer.flow.ends_in(squash.norm, {total.node: each.in_sum}) for each in factors)
    ]
    scalars = layer.flow.size(squash.norm) == layer.flow.size(squash.vectors)
    if set(over) - {"pose"} or (scalars and roles.pose):
        across = " and ".join(f"the {role}" for role in over) or "an axis of size 1"
        evidence = f"It measures {_measured(layer, squash)}, but a pose has {prod(x.size for x in roles.pose)} entries."
        if (lengths := run.trace[layer.name].activations) is not None:
            evidence += f" The longest output has length {lengths.max():.4g}."
        fault = f"The squash takes its norm over {across}, not over each pose."
        yield Finding("squash-axis", layer.name, layer.flow.nodes[squash.norm].site, fault, evidence, SQUASH_FIX)


def _input_squash(layer: Layer, run: ProbedPass) -> Iterator[Finding]:
    squash, flow = input_squash(layer, run), layer.flow
    total, roles = layer.steps[0].total, layer.steps[0].roles
    if squash is None or total is None or roles is None:
        return
    operands, result = flow.subscripts(squash.norm)
    shape = flow.nodes[squash.vectors].shape
    reduced = [span_of(shape, axis) for axis, letter in enumerate(operands[0]) if letter not in result]

    def becomes_inputs(span: Span) -> bool:
        found = locate(flow, total.node, flow.follow({squash.vectors: span}, total.node))
        return found is not None and any(factor.letter == found[0] for factor in roles.inputs)

    if any(span.size > 1 and becomes_inputs(span) for span in reduced):
        fault = "The squash of this layer's inputs takes its norm across capsules, not over each pose."
        evidence = f"It measures {_measured(layer, squash)}, along the axis that routing then sums over."
    elif flow.size(squash.norm) == flow.size(squash.vectors) > flow.batch_size * _input_count(layer):
        fault = "The squash of this layer's inputs takes its norm over an axis of size 1, not over each pose."
        evidence = f"It squashes each number of {list(shape)} on its own."
    else:
        return
    yield Finding("squash-axis", layer.name, flow.nodes[squash.norm].site, fault, evidence, SQUASH_FIX)


def input_squash(layer: Layer, run: ProbedPass) -> Squash | None:
    """The squash of primary capsules: nothing but the map to votes lies between it and the layer."""
    flow, total = layer.flow, layer.steps[0].total
    if total is None:
        return None
    of_routing = {each.squash for each in run.survey.layers}
    squashes = {squash.output: squash for squash in run.survey.squashes}
    node: int | None = total.votes
    maps = int(_is_learned_map(layer, total.product))
    while node is not None and maps < 2:
        if node in squashes and maps:
            return None if squashes[node] in of_routing else squashes[node]
        maps += _is_learned_map(layer, node)
        node = max(filter(flow.is_data, flow.nodes[node].operands), key=flow.size, default=None)
    return None


def _is_learned_map(layer: Layer, index: int) -> bool:
    node = layer.flow.nodes[index]
    weights = [each for each in node.operands if layer.flow.is_learned(each)]
    is_prior = any(step.total and step.total.weights in weights for step in layer.steps)
    return node.name in ops.CONTRACTIONS | ops.PRODUCTS and len(weights) > is_prior


def _input_count(layer: Layer) -> int:
    return prod(layer.steps[-1].layout.shape[1:-1])


def _measured(layer: Layer, squash: Squash) -> str:
    size = layer.flow.size(squash.vectors) // layer.flow.size(squash.norm)
    return f"vectors of size {size} in {list(layer.flow.nodes[squash.vectors].shape)}"
