"""Checks for a gate that cannot learn, or that sends every token to the same experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.gates import Gate, weights_node
from routelens.capture.discover.recorder import is_binary
from routelens.capture.discover.shares import divisor_of
from routelens.checks.finding import Finding
from routelens.checks.patches import without
from routelens.checks.prober import Prober, random_like

FEWEST_TOKENS = 16  # with fewer, a sound gate could choose alike by chance
COLLAPSED = 0.95  # the share of the load on the experts that one token takes
ROUNDING = 10  # w / w leaves a gradient of up to this many rounding errors.


def cannot_learn(prober: Prober) -> Iterator[Finding]:
    for name, gate in prober.plain.gates.items():
        if not _gets_no_gradient(prober, gate):
            continue
        fault = "The gate cannot learn: no gradient reaches its scores from the weights that it applies."
        probabilities = prober.plain.trace[name].probabilities
        if cause := _cause(gate):
            node, evidence, fix = cause
            patch = None if node.name in ops.SOFTMAXES else without(node)
            yield Finding("gate-cannot-learn", name, node.site, fault, evidence, fix, patch)
        # Scores far apart leave no gradient either, but that is the fault of the weights and not of the code.
        elif probabilities is None or (probabilities.amax(-1) <= 0.999).any():
            evidence = "The weights do not change with the scores."
            fix = "Compute the weights outside torch.no_grad, from the scores of more than one expert."
            yield Finding("gate-cannot-learn", name, prober.site(name), fault, evidence, fix)


def _gets_no_gradient(prober: Prober, gate: Gate) -> bool:
    nodes = {weights_node(gate.graph.nodes, path) for path in gate.paths.values()}
    scores = prober.gate_values.get(gate.scores)
    weights = [prober.gate_values[each] for each in sorted(nodes) if each in prober.gate_values]
    if scores is None or not weights or not scores.isfinite().all():
        return False
    weights_with_gradient = [each for each in weights if each.requires_grad]
    if not weights_with_gradient:
        return True
    # The weights of a token may sum to 1, so they are pushed by unequal amounts.
    pushes = [random_like(each, number) for number, each in enumerate(weights_with_gradient)]
    try:
        [gradient] = torch.autograd.grad(weights_with_gradient, scores, pushes, True, materialize_grads=True)
    except RuntimeError:  # it changes tensors in place, or needs some that were too large to keep
        return False
    rounding = max(torch.finfo(each.dtype).eps for each in (scores, *weights))
    largest = max(float(each.detach().abs().max()) for each in weights)
    constant = all(bool(((each - largest).abs() * each.abs() <= rounding * largest**2).all()) for each in weights)
    return not gradient.any() or (constant and float(gradient.abs().max()) <= ROUNDING * rounding * largest)


def _cause(gate: Gate) -> tuple[ops.Node, str, str] | None:
    nodes = gate.graph.nodes
    for node in (nodes[index] for index in gate.path[1:]):
        if node.name in ("detach", "data"):
            return node, "The weights are detached from the scores.", f"Leave out this `{node.name}`."
        if node.name in ops.SOFTMAXES and node.shape[ops.axis_of(node, len(node.shape)) or 0] == 1:
            fix = "Take the softmax over all the experts, and then choose one and keep its probability."
            return node, "A softmax over one chosen score is always 1.", fix
    for node in (nodes[index] for index in reversed(gate.path)):
        sums = [nodes[each] for each in node.operands[1:] if node.name in ops.DIVISIONS]
        if divisor_of(nodes, node) or any(gate.graph.depends(x.operands[0], gate.start) for x in sums if x.operands):
            fix = "With one expert for each token, do not renormalise: keep its probability as its weight."
            return node, "One chosen weight divided by itself is always 1.", fix
    return None


def collapsed(prober: Prober) -> Iterator[Finding]:
    for name, gate in prober.plain.gates.items():
        runs = (prober.plain, prober.in_other_batch)
        links = torch.cat([_real_tokens(prober, run.trace[name].links[0]) for run in runs if name in run.trace])
        links = links[links.any(-1)].abs()
        if len(links) < FEWEST_TOKENS or not links.isfinite().all():
            continue
        experts, chosen = links.shape[-1], int(links.count_nonzero(-1).max())
        # Where every expert runs, their weights are the load.
        load, chosen = ((links != 0).sum(0), chosen) if chosen < experts else (links.sum(0), 1)
        top = load.topk(chosen)
        if (share := float(top.values.sum() / load.sum())) >= COLLAPSED and chosen <= COLLAPSED**3 * experts:
            which = f"Expert{'s' * (chosen > 1)} {', '.join(map(str, sorted(top.indices.tolist())))}"
            yield Finding(
                "gate-collapsed",
                name,
                gate.graph.nodes[gate.scores].site,
                f"The gate has collapsed: it sends nearly every token to the same {chosen} of {experts} experts.",
                f"{which} take{'s' * (chosen == 1)} {share:.0%} of the load, on the given inputs and on others.",
                "Start the gate again from small weights and no bias, on inputs with a mean of 0, and train it "
                "with a loss that balances the load.",
            )


def _real_tokens(prober: Prober, links: Tensor) -> Tensor:
    """[tokens, experts], without those that a mask among the inputs marks as padding."""
    masks = [x for x in prober.inputs[1:] if x.shape == links.shape[:2] and is_binary(x) and x.any()]
    return links[masks[0].bool()] if masks else links.flatten(0, 1)
