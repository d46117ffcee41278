"""Checks for NaN or infinity, on the given inputs or at a capsule of length zero."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.source import Patch, Site
from routelens.checks.axes import input_squash
from routelens.checks.finding import Finding
from routelens.checks.patches import with_epsilon
from routelens.checks.prober import ProbedPass, Prober, original_nodes, vote_nodes

ZERO_FIX = "Add a small number, such as 1e-8, inside each square root or logarithm and to each divisor."
OVERFLOW_FIX = "Stay in logarithms, and normalise with softmax or logsumexp."


class Breakdown(NamedTuple):
    site: Site
    evidence: str
    fix: str = ZERO_FIX
    patch: Patch | None = None


def not_finite(prober: Prober) -> Iterator[Finding]:
    """Find lines that give NaN or infinity. Each is named once, with the first layer that it breaks."""
    given = _first_breakdown(prober, prober.plain)
    # What also breaks on other inputs has nothing to do with zeros.
    always = given is not None and _first_breakdown(prober, prober.run(prober.noise)) is not None
    sites = set()
    for name in () if always else prober.plain.trace:
        for what, breakdown in _at_zero(prober, name):
            if breakdown and str(breakdown.site) not in sites:
                sites.add(str(breakdown.site))
                fault = f"When {what} are zero, NaN or infinity comes out."
                yield Finding("nan-at-zero", name, breakdown.site, fault, *breakdown[1:])
    if given and str(given[1].site) not in sites:
        fault = "The given inputs lead to NaN or infinity" + (", and so do random ones." if always else ".")
        yield Finding("not-finite", given[0], given[1].site, fault, *given[1][1:])


def _first_breakdown(prober: Prober, run: ProbedPass) -> tuple[str, Breakdown] | None:
    """The first layer that gives NaN or infinity, and why. Later layers only inherit it."""
    for name, recorded in run.trace.items():
        if layer := run.layers.get(name):
            breakdown = _in_values(run, layer)
        elif (gate := run.gates.get(name)) and not recorded.links[0].isfinite().all():
            bad = next(path[-1] for path in gate.paths.values() if _is_bad(run, path[-1]))
            breakdown = _blamed(run, bad, "On the way to the gate's weights")
        else:
            breakdown = _in_links(prober.site(name), recorded.links)
        if breakdown:
            return name, breakdown
    return None


def _at_zero(prober: Prober, name: str) -> Iterator[tuple[str, Breakdown | None]]:
    if name in prober.own:
        yield "its votes", _in_router(prober, name)
        return
    if (layer := prober.plain.layers.get(name)) is None:
        return
    if votes := vote_nodes(prober.plain, layer):
        run = prober.run(prober.inputs, dict.fromkeys(votes, _zeros), gradients=True)
        if zeroed := run.layers.get(name):
            yield "its votes", _in_values(run, zeroed) or _in_gradients(run, min(vote_nodes(run, zeroed)), _end(zeroed))
    if (squash := input_squash(layer, prober.plain)) and (vectors := original_nodes(prober.plain, [squash.vectors])):
        run = prober.run(prober.inputs, dict.fromkeys(vectors, _zeros), gradients=True)
        if name in run.layers and (squash := input_squash(run.layers[name], run)):
            broken = _blamed(run, squash.output, "Before step 1") if _is_bad(run, squash.output) else None
            yield "the capsules that it takes", broken or _in_gradients(run, squash.vectors, squash.output)


def _zeros(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, requires_grad=tensor.is_floating_point()).clone()


def _in_router(prober: Prober, name: str) -> Breakdown | None:
    votes, result = prober.route(name, torch.zeros)
    site = prober.site(name)
    if breakdown := _in_links(site, result.links):
        return breakdown
    if not result.outputs.isfinite().all():
        return Breakdown(site, "The outputs are not finite.")
    if result.outputs.requires_grad and not torch.autograd.grad(result.outputs.sum(), votes)[0].isfinite().all():
        return Breakdown(site, "The outputs are finite, but their gradient is not.")
    return None


def _in_links(site: Site, links: list[Tensor]) -> Breakdown | None:
    step = next((step for step, each in enumerate(links, 1) if not each.isfinite().all()), None)
    return None if step is None else Breakdown(site, f"The links of step {step} are the first that are not finite.")


def _end(layer: Layer) -> int:
    last = layer.steps[-1]
    return layer.squash.output if layer.squash else last.total.node if last.total else last.node


def _is_bad(run: ProbedPass, node: int) -> bool:
    return not run.values[node].isfinite().all()


def _has_nan(run: ProbedPass, node: int) -> bool:
    return bool(run.values[node].isnan().any())


def _in_values(run: ProbedPass, layer: Layer) -> Breakdown | None:
    """Where a layer's links or outputs first stop being finite. Other values do not count, as masks may hold −inf."""
    for number, step in enumerate(layer.steps, 1):
        if _is_bad(run, step.node):
            culprit = _culprit(run, step.node)
            # A squash belongs to the step whose sum it takes; all else, to the step whose links it makes.
            squashing = any(each.vectors < culprit <= each.output for each in run.search.squashes)
            return _blamed(run, step.node, f"In step {max(number - squashing, 1)}")
    return _blamed(run, _end(layer), f"In step {len(layer.steps)}") if _is_bad(run, _end(layer)) else None


def _culprit(run: ProbedPass, node: int) -> int:
    nodes = run.search.graph.nodes
    # A softmax is meant to get -inf from a mask, so NaN that starts in it is its own.
    while bad := [
        x for x in nodes[node].operands if (_is_bad(run, x) and nodes[x].name not in ops.MASKINGS) or _has_nan(run, x)
    ]:
        node = min(bad, key=lambda each: (not _has_nan(run, each), each))
    return node


def _blamed(run: ProbedPass, bad: int, when: str) -> Breakdown:
    nodes = run.search.graph.nodes
    culprit = _culprit(run, bad)
    node = nodes[culprit]
    if not node.operands:
        user = nodes[run.search.graph.users[culprit][0]]
        return Breakdown(user.site, "A weight or stored tensor is not finite.", "Go back to an earlier checkpoint.")
    if node.name == "exp":
        largest = run.values[node.operands[0]].max()
        return Breakdown(node.site, f"{when}, exp overflows: its input reaches {largest:.4g}.", OVERFLOW_FIX)
    value = "NaN" if run.values[culprit].isnan().any() else "infinity"
    evidence = f"{when}, `{node.name}` is the first operation to give {value}."
    return Breakdown(node.site, evidence, *_remedy(run, culprit))


def _remedy(run: ProbedPass, culprit: int) -> tuple[str, Patch | None]:
    """The fix for the operation `culprit`. Dividing by a root needs the epsilon inside it, for a finite gradient."""
    nodes, index = run.search.graph.nodes, culprit
    if nodes[culprit].name in ops.DIVISIONS | ops.RECIPROCALS:
        divisor = nodes[culprit].operands[-1]
        while not _is_root(nodes[divisor]) and nodes[divisor].name in ops.SCALINGS | ops.MOVES:
            zero = [each for each in nodes[divisor].operands if (run.values[each] == 0).any()]
            divisor = (zero or nodes[divisor].operands)[0]
        if not _is_root(nodes[divisor]):
            return "Add a small number to the divisor.", with_epsilon(nodes[culprit])
        index = divisor
    node = nodes[index]
    if (_is_root(node) or node.name == "log") and not (run.values[node.operands[0]] < 0).any():
        inside = "logarithm" if node.name == "log" else "square root"
        return f"Add a small number inside the {inside} at {node.site}.", with_epsilon(node)
    if _is_root(node) or node.name == "log":
        return f"Keep the input of `{node.name}` above 0, with clamp_min(1e-8) or softplus.", None
    if node.name in ops.SOFTMAXES:
        return "Leave at least one logit of each row finite: mask with a large negative number, not with -inf.", None
    return ZERO_FIX, None


def _is_root(node: ops.Node) -> bool:
    return node.name in ("sqrt", "rsqrt") or (node.name == "pow" and node.args[1:] == (0.5,))


def _in_gradients(run: ProbedPass, start: int, end: int) -> Breakdown | None:
    graph, values = run.search.graph, run.values
    between = [
        i for i in range(start, end) if graph.depends(end, i) and graph.depends(i, start) and values[i].requires_grad
    ]
    if not between or not values[end].requires_grad:
        return None
    try:
        found = torch.autograd.grad(
            values[end].sum(), [values[each] for each in (*between, end)], allow_unused=True, retain_graph=True
        )
    except RuntimeError:  # it changes tensors in place, and has no gradient at any input
        return None
    gradients = {i: each for i, each in zip((*between, end), found, strict=True) if each is not None}
    bad = [index for index, each in gradients.items() if not each.isfinite().all()]
    if between[0] not in bad:
        return None

    def spoils(user: int) -> bool:
        [part] = torch.autograd.grad(values[user], values[bad[-1]], gradients[user], True, materialize_grads=True)
        return not part.isfinite().all()

    users = [each for each in graph.users[bad[-1]] if each in gradients]
    culprit = next(filter(spoils, users), end)
    evidence = f"The outputs are finite, but the gradient of `{graph.nodes[culprit].name}` is not."
    return Breakdown(graph.nodes[culprit].site, evidence, *_remedy(run, culprit))
