"""Checks for routing that does nothing: links that cannot move, ignored activations, and capsules that vanish."""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from routelens.analyses.measures import is_dead
from routelens.analyses.sums import Sums
from routelens.capture.discover import operations as ops
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.recorder import is_binary
from routelens.capture.discover.shares import divisor_of
from routelens.capture.discover.source import Site
from routelens.capture.state import preserved
from routelens.checks.finding import Finding
from routelens.checks.patches import without
from routelens.checks.prober import ProbedPass, Prober, original_nodes, random_like

UNIFORM = 1e-6  # the relative spread of links that rounding could explain
CANCELLED = 1e-4  # the relative change of a sum that an epsilon could explain
# Untrained capsules are short too, at 1e-4 or so. Far below that, the squash leaves no gradient to learn from.
VANISHED = 1e-6


def no_routing(prober: Prober) -> Iterator[Finding]:
    idle = [
        name for name, layer in prober.plain.trace.items() if is_uniform(layer.links) and name not in prober.plain.gates
    ]
    for size in (1.0, 1e3):
        if idle:
            with preserved(prober.model):
                _wake_zero_weights(prober)
                trace = prober.run_without_restoring(prober.noise, prober.louder(size)).trace
                routed = {name: prober.route(name, torch.randn)[1] for name in idle if name in prober.own}
            idle = [name for name in idle if is_uniform((routed.get(name) or trace[name]).links)]
    for name in idle:
        layer = prober.plain.trace[name]
        value = f"{layer.links[-1].mean():.4g}"
        if name in prober.own and prober.own[name].routing.links == "uniform":
            evidence, fix = f"It is set to uniform links, all {value}.", "Nothing, if this is meant as a baseline."
        elif layer.iterations == 1:
            evidence = f"With one iteration the links are never updated: all are {value}, at entropy 1."
            fix = "Use two or more iterations, unless this is meant as a baseline."
        else:
            evidence = f"They stay at {value} through {layer.iterations} iterations, even with long random votes."
            fix = "Add each vote's agreement with each output to the logits that the next softmax reads."
        fault = "The links always stay uniform, so no routing takes place."
        yield Finding("no-routing", name, prober.site(name), fault, evidence, fix)


def is_uniform(steps: list[Tensor]) -> bool:
    return all(x.shape[-1] > 1 and bool((x.amax(-1) - x.amin(-1) <= UNIFORM * x.amax(-1)).all()) for x in steps)


def _wake_zero_weights(prober: Prober) -> None:
    """Add noise to weights that start constant, as training would, so that they do not look like a fault."""
    for number, weight in enumerate(prober.model.parameters()):
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight.data.add_(0.4 * (random_like(weight, number) - 0.5))


def ignored_activations(prober: Prober) -> Iterator[Finding]:
    run = prober.plain
    for layer in run.layers.values():
        if layer.layout.shape[-2] == 1:  # a lone input's weight always cancels in a mean
            continue
        for number, step in enumerate(layer.steps):
            if step.total and (factors := [x for x in step.total.activations if not is_binary(run.values[x])]):
                yield from _cancelled(prober, layer, number, factors)
                break
        else:
            yield from _unused(run, layer)


def _cancelled(prober: Prober, layer: Layer, number: int, factors: list[int]) -> Iterator[Finding]:
    """Report input activations that cancel out. `factors` are those that multiply the links of step `number`."""
    if not (nodes := original_nodes(prober.plain, factors)):
        return
    weakened = dict.fromkeys(nodes, lambda values: values * (1 - 0.5 * random_like(values)))
    runs = [prober.run(prober.noise, changes) for changes in (None, weakened)]
    before, after = (run.values[total.node] for run in runs if (total := run.layers[layer.name].steps[number].total))
    if (change := (after - before).abs().max() / before.abs().max()) < CANCELLED:
        graph = layer.graph
        product = next(each for each in graph.users[factors[0]] if graph.depends(each, layer.steps[number].node))
        # It is the division after that product which cancels them.
        division = next((each for each in graph.nodes[product:] if divisor_of(graph.nodes, each)), None)
        yield Finding(
            "ignored-activations",
            layer.name,
            (division or graph.nodes[product]).site,
            "The input activations multiply the links, and then cancel.",
            f"Lowering each by up to a half moves the weighted sums by {change:.1g} of their size.",
            "After multiplying by the activations, do not normalise over the outputs again.",
            without(division) if division else None,
        )


def _unused(run: ProbedPass, layer: Layer) -> Iterator[Finding]:
    graph, first, count = layer.graph, layer.weighted[0], prod(layer.layout.shape[:-1])
    for index, node in enumerate(graph.nodes[: first.node]):
        if node.name not in ("input", "sigmoid") or not graph.is_data(index) or node.size != count:
            continue
        values = run.values[index]
        unread = all(x.name in ops.MOVES for n, x in enumerate(graph.nodes) if n > index and graph.depends(n, index))
        if unread and not is_binary(values) and 0 <= values.min() <= values.max() <= 1:
            site = graph.nodes[first.total.product if first.total else first.node].site
            evidence = f"A tensor {list(node.shape)} has a value from 0 to 1 for each input, and nothing reads it."
            fix = "Multiply the links by the input activations before the weighted sum."
            fault = "The input activations are never used."
            yield Finding("ignored-activations", layer.name, site, fault, evidence, fix)
            return


def dead_capsules(prober: Prober) -> Iterator[Finding]:
    """Find capsules whose activations vanish. If a whole layer's do, the dead layers before it are named too."""
    peaks = _peaks(prober, prober.plain)
    if not any((each < VANISHED).any() for each in peaks.values()):
        return
    with preserved(prober.model):  # the given images may be blank, and a batch norm may have no statistics yet
        untrained = [module for module in prober.model.modules() if getattr(module, "num_batches_tracked", None) == 0]
        on_noise = _peaks(prober, prober.run_without_restoring(prober.noise, training=untrained))
    vanished = {name: int((torch.maximum(peaks[name], on_noise[name]) < VANISHED).sum()) for name in peaks}
    fading = any(count == len(peaks[name]) for name, count in vanished.items())
    course = ", ".join(f"{each.max():.2g}" for each in peaks.values())
    for name, count in vanished.items():
        size = len(peaks[name])
        if fading and dead_count(prober.plain, name) >= size:
            fault = f"All {size} capsules are dead: their activations are vanishing."
            evidence = f"The largest here is {peaks[name].max():.2g}" + (
                f"; layer by layer, {course}." if len(peaks) > 1 else "."
            )
        elif count:
            fault = f"{count} of {size} capsules are dead: their activations are vanishing."
            evidence = f"They stay below {VANISHED:g}, on noise too, while others reach {peaks[name].max():.2g}."
        else:
            continue
        fix = "Start the vote weights larger, or normalise the votes: each squash squares a short length."
        yield Finding("dead-capsules", name, _votes_line(prober, name), fault, evidence, fix)


def _votes_line(prober: Prober, name: str) -> Site:
    """Where a layer's weights make its votes."""
    if (layer := prober.plain.layers.get(name)) and (total := layer.steps[-1].total):
        graph, index = layer.graph, total.votes
        while operands := graph.nodes[index].operands:
            if any(map(graph.is_learned, operands)):
                return graph.nodes[index].site
            index = max(operands, key=graph.size)
    return prober.site(name)


def _peaks(prober: Prober, run: ProbedPass) -> dict[str, Tensor]:
    """Each type of capsule's largest activation. An output that no input may link to is padding, and is left out."""
    in_use = {name: prober.plain.trace[name].links[0].flatten(0, -2).any(0) for name in run.trace}
    return {
        name: layer.activations.flatten(0, -2).amax(0)[in_use[name]]
        for name, layer in run.trace.items()
        if layer.activations is not None and in_use[name].any()
    }


def dead_count(run: ProbedPass, name: str) -> int:
    activations, sums = run.trace[name].activations, Sums()
    if activations is None:
        return 0
    sums.add_moments("activations", activations.flatten(0, -2))
    return int(is_dead(sums).sum())
