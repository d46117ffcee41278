"""Faults of arithmetic: NaN or infinity, on the given images or at a capsule of length zero."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.layer import Layer
from routelens.checks.axes import input_squash
from routelens.checks.finding import Finding
from routelens.checks.prober import ProbedPass, Prober, changeable, vote_nodes

ZERO_FIX = "Take lengths with torch.linalg.vector_norm, or add an epsilon inside the square root and to each divisor."
OVERFLOW_FIX = "Stay in logarithms, and normalise with softmax or logsumexp."


class Breakdown(NamedTuple):
    site: ops.Site
    evidence: str
    fix: str = ZERO_FIX


def not_finite(prober: Prober) -> Iterator[Finding]:
    """Each line is named once, with the first layer that it breaks."""
    sites = set()
    for name in prober.plain.trace:
        for what, breakdown in _at_zero(prober, name):
            if breakdown and breakdown.site not in sites:
                sites.add(breakdown.site)
                fault = f"When {what} are zero, NaN or infinity comes out."
                yield Finding("nan-at-zero", name, breakdown.site, fault, breakdown.evidence, breakdown.fix)
    for name, recorded in prober.plain.trace.items():
        layer = prober.plain.layers.get(name)
        breakdown = _in_values(prober.plain, layer) if layer else _in_links(prober.site(name), recorded.links)
        if breakdown:
            if breakdown.site not in sites:
                fault = "The given images lead to NaN or infinity."
                yield Finding("not-finite", name, breakdown.site, fault, breakdown.evidence, breakdown.fix)
            return  # the later layers only inherit it


def _at_zero(prober: Prober, name: str) -> Iterator[tuple[str, Breakdown | None]]:
    if name in prober.own:
        yield "its votes", _in_router(prober, name)
        return
    layer = prober.plain.layers[name]
    if votes := vote_nodes(layer):
        run = prober.run(prober.inputs, dict.fromkeys(votes, _zeros), gradients=True)
        if zeroed := run.layers.get(name):
            yield "its votes", _in_values(run, zeroed) or _in_gradients(run, min(vote_nodes(zeroed)), _end(zeroed))
    if (squash := input_squash(layer, prober.plain)) and (vectors := changeable(layer, [squash.vectors])):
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


def _in_links(site: ops.Site, links: list[Tensor]) -> Breakdown | None:
    step = next((step for step, each in enumerate(links, 1) if not each.isfinite().all()), None)
    return None if step is None else Breakdown(site, f"The links of step {step} are the first that are not finite.")


def _end(layer: Layer) -> int:
    last = layer.steps[-1]
    return layer.squash.output if layer.squash else last.total.node if last.total else last.node


def _is_bad(run: ProbedPass, node: int) -> bool:
    return not run.values[node].isfinite().all()


def _in_values(run: ProbedPass, layer: Layer) -> Breakdown | None:
    """Only what reaches links or outputs counts: masks hold −inf for good reason."""
    for number, step in enumerate(layer.steps, 1):
        if _is_bad(run, step.node):
            culprit = _culprit(run, step.node)
            # A squash belongs to the step whose sum it takes; all else, to the step whose links it makes.
            squashing = any(each.vectors < culprit <= each.output for each in run.survey.squashes)
            return _blamed(run, step.node, f"In step {max(number - squashing, 1)}")
    return _blamed(run, _end(layer), f"In step {len(layer.steps)}") if _is_bad(run, _end(layer)) else None


def _culprit(run: ProbedPass, node: int) -> int:
    while bad := [each for each in run.survey.flow.nodes[node].operands if _is_bad(run, each)]:
        node = min(bad, key=lambda each: (not run.values[each].isnan().any(), each))
    return node


def _blamed(run: ProbedPass, bad: int, when: str) -> Breakdown:
    nodes = run.survey.flow.nodes
    culprit = _culprit(run, bad)
    node = nodes[culprit]
    if not node.operands:
        user = nodes[run.survey.flow.users[culprit][0]]
        return Breakdown(user.site, "A weight or stored tensor is not finite.", "Go back to an earlier checkpoint.")
    if node.name == "exp":
        largest = run.values[node.operands[0]].max()
        return Breakdown(node.site, f"{when}, exp overflows: its input reaches {largest:.4g}.", OVERFLOW_FIX)
    value = "NaN" if run.values[culprit].isnan().any() else "infinity"
    return Breakdown(node.site, f"{when}, `{node.name}` is the first operation to give {value}.")


def _in_gradients(run: ProbedPass, start: int, end: int) -> Breakdown | None:
    flow, values = run.survey.flow, run.values
    between = [
        i for i in range(start, end) if flow.depends(end, i) and flow.depends(i, start) and values[i].requires_grad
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

    users = [each for each in flow.users[bad[-1]] if each in gradients]
    culprit = flow.nodes[next(filter(spoils, users), end)]
    return Breakdown(culprit.site, f"The outputs are finite, but the gradient of `{culprit.name}` is not.")
