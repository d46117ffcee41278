"""Checks for a softmax or a squash that runs over the wrong axis."""

from collections.abc import Iterator
from math import prod

from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.gates import Gate
from routelens.capture.discover.graph import Span, place, span_of
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.shares import divisor_of, path_to
from routelens.capture.discover.source import Patch
from routelens.capture.discover.squashes import Squash
from routelens.capture.discover.steps import Step
from routelens.capture.discover.sums import sum_along
from routelens.capture.trace import normalised_over, sums_to_one
from routelens.checks.finding import Finding
from routelens.checks.patches import with_axis
from routelens.checks.prober import ProbedPass, Prober

MARK_FIX = "If the mark has the two axes the wrong way round, name them with its inputs= and outputs=. Otherwise: "
SOFTMAX_FIX = "Normalise over the axis of the outputs{}. The sums will change in size, so rescale the weights."


def softmax_axis(prober: Prober) -> Iterator[Finding]:
    for name, recorded in prober.plain.trace.items():
        layer, links = prober.plain.layers.get(name), recorded.links[-1]
        if gate := prober.plain.gates.get(name):
            if gate.over_tokens and gate.kind == "experts" and not gate.chooses_tokens:
                yield _over_tokens(gate, gate.over_tokens, links)
        elif layer and not layer.marked:
            wrong = next((step for step in layer.steps if step.normaliser and not step.is_sound), None)
            yield from [_wrong_axis(layer, wrong, links)] if wrong else ()
        elif layer and _sums_marked_outputs(layer) and sums_to_one(links, -1):
            fault = "The links are normalised over the inputs, which the mark calls the outputs."
            evidence = f"The weighted sum runs over the {links.shape[-1]} entries of the mark's outputs= axis."
            fix = "Swap the mark's inputs= and outputs=. " + SOFTMAX_FIX.format("")
            yield Finding("softmax-axis", name, prober.site(name), fault, evidence, fix)
        elif normalised_over(links, -2) and not (layer and _fills_slots(layer)):
            # No softmax was seen, so only the sums can tell.
            fault = "The links are normalised over the inputs, not the outputs."
            fix = MARK_FIX * bool(layer) + SOFTMAX_FIX.format("")
            yield Finding("softmax-axis", name, prober.site(name), fault, _sums(links), fix)
        elif layer and normalised_over(links.flatten(0, -2), 0):
            fault = "The links are normalised over the inputs of the whole batch, not the outputs."
            yield Finding("softmax-axis", name, prober.site(name), fault, _sums(links), SOFTMAX_FIX.format(""))


def _over_tokens(gate: Gate, index: int, links: Tensor) -> Finding:
    nodes = gate.graph.nodes
    node, call = nodes[index], divisor_of(nodes, nodes[index]) or nodes[index]
    # The experts stay on their axis when some of them are chosen.
    right = (
        len(node.shape) - 1 if gate.experts.stride == 1 and node.shape[:-1] == nodes[gate.scores].shape[:-1] else None
    )
    return Finding(
        "softmax-axis",
        gate.name,
        call.site,
        "The gate's weights are normalised over the tokens, not over each token's experts.",
        f"A token's weights depend on the other tokens, and sum to {links.sum(-1).mean():.4g} on average.",
        "Normalise over the axis of the experts" + ("." if right is None else f", dim={right}."),
        None if right is None else with_axis(call, right),
    )


def _sums_marked_outputs(layer: Layer) -> bool:
    """Whether the same votes are summed over the mark's outputs axis at each step, which no gate would do."""
    graph = layer.graph
    totals = [sum_along(graph, x.node, (graph.nodes[x.node].kwargs or {})["outputs"][-1]) for x in layer.steps[-2:]]
    votes = [graph.original(total.votes) for total in totals if total]
    return len(votes) == 2 and votes[0] == votes[1]


def _fills_slots(layer: Layer) -> bool:
    """Whether the layer is Soft MoE's mean of the tokens for each slot, known by a second softmax of its scores."""
    graph = layer.graph
    origins = (path_to(graph.nodes, index)[0] for index, node in enumerate(graph.nodes) if node.name in ops.SOFTMAXES)
    return len(layer.steps) == 1 and list(origins).count(path_to(graph.nodes, layer.start)[0]) > 1


def _wrong_axis(layer: Layer, step: Step, links: Tensor) -> Finding:
    assert step.roles is not None and step.normaliser is not None
    graph, node = layer.graph, layer.graph.nodes[step.normaliser]
    over = " and ".join(f"the {role}" for role in step.roles.normalised) or "a single value"
    if node.name in ops.SOFTMAXES:
        implied = " (no dim was given)" * (node.argument(1) is None and node.name != "gumbel_softmax")
        axis = f"axis {ops.axis_of(node, len(node.shape))} of {list(node.shape)}{implied}"
        fault, call = f"The softmax runs over {over}, {axis}, not the outputs alone.", node
    else:
        fault = f"The links are normalised over {over}, not the outputs alone."
        call = divisor_of(graph.nodes, node) or node
    outputs = [graph.traced_back(step.node, each.in_links, step.normaliser) for each in step.roles.outputs]
    right = _whole_axis(outputs, node.shape)
    fix = SOFTMAX_FIX.format("" if right is None else f", dim={right}")
    return Finding("softmax-axis", layer.name, call.site, fault, _sums(links), fix, _axis_patch(layer, call, right))


def _whole_axis(spans: list[Span | None], shape: tuple[int, ...]) -> int | None:
    """The axis of `shape` that holds the one span, and nothing else."""
    found = place(spans[0], shape) if len(spans) == 1 and spans[0] else None
    return found[0] if found and spans[0] and shape[found[0]] == spans[0].size else None


def _axis_patch(layer: Layer, call: ops.Node, axis: int | None) -> Patch | None:
    """The call with another axis. There is none if the same line also runs on tensors of another rank."""
    graph = layer.graph
    ranks = {len(graph.nodes[x.operands[0]].shape) for x in graph.nodes if (x.site, x.name) == (call.site, call.name)}
    return None if axis is None or len(ranks) > 1 else with_axis(call, axis)


def _sums(links: Tensor) -> str:
    """What each input's links sum to, in words. With as many inputs as outputs, only the range shows the fault."""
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
        if any(each.size > 1 and layer.graph.ends_in(squash.norm, {total.node: each.in_sum}) for each in factors)
    ]
    scalars = layer.graph.size(squash.norm) == layer.graph.size(squash.vectors)
    if set(over) - {"pose"} or (scalars and roles.pose):
        across = " and ".join(f"the {role}" for role in over) or "an axis of size 1"
        evidence = f"It measures {_measured(layer, squash)}, but a pose has {prod(x.size for x in roles.pose)} entries."
        if (lengths := run.trace[layer.name].activations) is not None:
            evidence += f" The longest output has length {lengths.max():.4g}."
        fault = f"The squash takes its norm over {across}, not over each pose."
        pose = [layer.graph.follow({total.node: x.in_sum}, squash.vectors).get(squash.vectors) for x in roles.pose]
        yield _squash_finding(
            layer, squash, fault, evidence, _whole_axis(pose, layer.graph.nodes[squash.vectors].shape)
        )


def _squash_finding(layer: Layer, squash: Squash, fault: str, evidence: str, axis: int | None) -> Finding:
    norm = layer.graph.nodes[squash.norm]
    fix = "Take the norm over the axis that holds each capsule's pose" + ("." if axis is None else f", dim={axis}.")
    return Finding("squash-axis", layer.name, norm.site, fault, evidence, fix, _axis_patch(layer, norm, axis))


def _input_squash(layer: Layer, run: ProbedPass) -> Iterator[Finding]:
    squash, graph = input_squash(layer, run), layer.graph
    total, roles = layer.weighted[0].total, layer.weighted[0].roles
    if squash is None or total is None or roles is None:
        return
    operands, result = graph.subscripts(squash.norm)
    shape = graph.nodes[squash.vectors].shape
    reduced = [span_of(shape, axis) for axis, letter in enumerate(operands[0]) if letter not in result]

    def becomes_inputs(span: Span) -> bool:
        found = graph.locate(total.node, graph.follow({squash.vectors: span}, total.node))
        return found is not None and any(factor.letter == found[0] for factor in roles.inputs)

    if any(span.size > 1 and becomes_inputs(span) for span in reduced):
        fault = "The squash of this layer's inputs takes its norm across capsules, not over each pose."
        evidence = f"It measures {_measured(layer, squash)}, along the axis that routing then sums over."
    elif graph.size(squash.norm) == graph.size(squash.vectors) > graph.batch_size * _input_count(layer):
        fault = "The squash of this layer's inputs takes its norm over an axis of size 1, not over each pose."
        evidence = f"It squashes each number of {list(shape)} on its own."
    else:
        return
    # The pose is the axis that the map to votes uses up.
    spans = [span_of(shape, axis) for axis in range(len(shape)) if shape[axis] > 1]
    pose = [x for x in spans if not graph.locate(total.node, graph.follow({squash.vectors: x}, total.node))]
    yield _squash_finding(layer, squash, fault, evidence, _whole_axis([*pose], shape))


def input_squash(layer: Layer, run: ProbedPass) -> Squash | None:
    """The squash of the layer's input capsules, if only the map to votes lies between it and the layer."""
    graph, total = layer.graph, layer.weighted[0].total
    if total is None:
        return None
    of_routing = {each.squash for each in run.search.layers}
    squashes = {squash.output: squash for squash in run.search.squashes}
    node: int | None = total.votes
    maps = int(_is_learned_map(layer, total.product))
    while node is not None and maps < 2:
        if node in squashes and maps:
            return None if squashes[node] in of_routing else squashes[node]
        maps += _is_learned_map(layer, node)
        node = max(filter(graph.is_data, graph.nodes[node].operands), key=graph.size, default=None)
    return None


def _is_learned_map(layer: Layer, index: int) -> bool:
    node = layer.graph.nodes[index]
    weights = [each for each in node.operands if layer.graph.is_learned(each)]
    is_prior = any(step.total and step.total.weights in weights for step in layer.steps)
    return node.name in ops.CONTRACTIONS | ops.PRODUCTS and len(weights) > is_prior


def _input_count(layer: Layer) -> int:
    return prod(layer.steps[-1].layout.shape[1:-1])


def _measured(layer: Layer, squash: Squash) -> str:
    size = layer.graph.size(squash.vectors) // layer.graph.size(squash.norm)
    return f"vectors of size {size} in {list(layer.graph.nodes[squash.vectors].shape)}"
